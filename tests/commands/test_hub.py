import copy
import pickle
from pathlib import Path

import pytest
import transformers
from helpers import started
from mock_hub import mock_hub
from runs import make_trainer

READ, WRITE = "hf_ReadReadRead", "hf_WriteWriteWrite"


def everything_in(folder):
    return [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train", "finetune"])
def test_no_token_is_written_logged_or_uploaded_and_every_pushed_revision_opens(tmp_path, corpus, model_dir, command):
    (tmp_path / "labels.txt").write_text("".join(f"{i % 2} w{i}\n" for i in range(5, 45)))
    flags = {
        "train": ["--train_file", corpus, "--model_name_or_path", "user/base", "--token", READ],
        "finetune": [model_dir, "--train_file", "labels.txt"],
    }[command]
    flags += ["--output_dir", "out", "--max_steps", 4, "--save_steps", 2, "--log_level", "debug", "--push_to_hub"]
    flags += ["--hub_token", WRITE, "--hub_strategy", "all_checkpoints", "--hub_always_push"]
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "training_args.bin").write_text(WRITE)  # as a push by the first release left it
    with mock_hub({path.name: path.read_bytes() for path in model_dir.iterdir()}) as hub:
        env = {**hub.env, "HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home" / "hub")}
        with started("-m", "hf_pcgmlm", command, *flags, cwd=tmp_path, env=env) as process:
            logs = process.communicate(timeout=300)
    assert process.returncode == 0, logs[1][-4000:]
    assert {f"Bearer {token}" for token in (READ, WRITE) if token in flags} <= hub.credentials
    assert {"checkpoint-2/training_args.bin", "README.md"} <= hub.revisions[-1].keys()
    for content in [*everything_in(tmp_path), *hub.received, *map(str.encode, logs)]:
        assert READ.encode() not in content and WRITE.encode() not in content

    assert len(hub.revisions) >= 3
    for number, revision in enumerate(hub.revisions):
        (folder := tmp_path / f"revision-{number}").mkdir()
        for name in [name for name in revision if "/" not in name]:
            (folder / name).write_bytes(revision[name])
        assert "modeling_pcg_bert.py" in revision and not [
            n for n in revision if n == "optimizer.pt" or n.endswith("lock")
        ]
        assert transformers.AutoModel.from_pretrained(folder).config.vocab_size == len(
            transformers.AutoTokenizer.from_pretrained(folder)
        )


def test_a_scripts_token_stays_usable_and_is_never_saved(tmp_path):
    trainer = make_trainer(tmp_path, hub_token=WRITE, save_strategy="steps", max_steps=1)
    trainer.train()
    trainer.save_model()
    assert trainer.args.hub_token == copy.deepcopy(trainer.args).hub_token == WRITE
    assert pickle.loads(pickle.dumps(trainer.args)).hub_token is None and WRITE not in repr(vars(trainer.args))
    assert (tmp_path / "training_args.bin").exists()
    assert not [content for content in everything_in(tmp_path) if WRITE.encode() in content]


def test_a_damaged_file_of_options_is_not_quoted(cli):
    Path("run.yaml").write_text(f"max_steps: 1\nhub_token: {WRITE}: x\n")
    assert "line 2" in (message := cli.error("train", "run.yaml")) and WRITE[3:] not in message
