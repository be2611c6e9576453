import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, started, twins
from mock_hub import mock_hub
from runs import make_trainer
from sentence_transformers import SentenceTransformer

READ, WRITE = "hf_ReadReadRead", "hf_WriteWriteWrite"


def everything_in(folder):
    return [path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()]


MODEL = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
MODULES = {"modules.json", "sentence_bert_config.json", "1_Pooling/config.json"}
DENSE = {"2_Dense/config.json", "2_Dense/model.safetensors"}
PRIVATE = {"train.csv": "my data", "notes/todo.txt": "my notes", ".env": "my key", "training_args.bin": "my pickle"}
DISTILL = ["--unlabelled_file", "texts.txt", "--budget", "40s"]
PUSHES = {  # each command, and the files of the model that it saves
    "train": (
        ["train", "--train_file", "texts.txt", "--model_name_or_path", "user/base", "--token", READ],
        {"modeling_pcg_bert.py"},
    ),
    "train-embedder": (
        ["train", "--train_file", "texts.txt", "--model_name_or_path", "embedder"],
        MODULES | {"config_sentence_transformers.json"},
    ),
    "finetune": (["finetune", "model", "--train_file", "labels.txt"], {"modeling_pcg_bert.py"}),
    "distill": (["distill", "model", *DISTILL, "--train_file", "labels.txt", "--num_layers", 1], set()),
    "distill-embedder": (["distill", "embedder", *DISTILL], MODULES | DENSE | {"config_sentence_transformers.json"}),
}


@pytest.fixture
def folder(tmp_path, model_dir, tok, monkeypatch):
    """A working directory with texts and models, whose `out` already holds other files."""
    monkeypatch.chdir(tmp_path)
    Path("labels.txt").write_text("".join(f"{i % 2} w{i}\n" for i in range(5, 45)))
    Path("texts.txt").write_text("".join(f"w{5 + i % 20} w6 w7 w8 w9 w10 w{30 + i // 20}\n" for i in range(300)))
    for name, kind in {"tagger": "BertForTokenClassification", "encoder": "BertModel"}.items():
        twins(kind, torch.float32)[1].save_pretrained(name)
        tok.save_pretrained(name)
    SentenceTransformer("encoder").save("embedder")
    for name, content in PRIVATE.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(content)
    return tmp_path


def run_against_a_mock(folder, *arguments):
    """Return the mock and the process's output."""
    with mock_hub({path.name: path.read_bytes() for path in (folder / "model").iterdir()}) as hub:
        env = {**hub.env, "HF_HOME": str(folder / "home"), "HF_HUB_CACHE": str(folder / "home" / "hub")}
        with started(*arguments, cwd=folder, env=env) as process:
            logs = process.communicate(timeout=300)
    assert process.returncode == 0, logs[1][-4000:]
    assert {
        name: Path("out", name).read_text() for name in PRIVATE if name != "training_args.bin"
    }.items() <= PRIVATE.items()
    assert not [secret for secret in PRIVATE.values() if any(secret.encode() in each for each in hub.received)]
    return hub, logs


@pytest.mark.slow
@pytest.mark.parametrize("name", PUSHES)
def test_each_pushed_revision_is_a_model_that_opens_and_holds_no_token_and_no_other_file(folder, name):
    (flags, own), with_checkpoints = PUSHES[name], name in ("train", "finetune")
    flags = [
        *flags,
        "--output_dir",
        "out",
        "--max_steps",
        4,
        "--save_steps",
        2,
        "--log_level",
        "debug",
        "--push_to_hub",
    ]
    flags += ["--hub_token", WRITE, "--hub_always_push", *["--hub_strategy", "all_checkpoints"] * with_checkpoints]
    hub, logs = run_against_a_mock(folder, "-m", "hf_pcgmlm", *flags)
    assert {f"Bearer {token}" for token in (READ, WRITE) if token in flags} <= hub.credentials
    for content in [*everything_in(folder), *hub.received, *map(str.encode, logs)]:
        assert READ.encode() not in content and WRITE.encode() not in content
    assert Path("out/training_args.bin").read_text() == "my pickle"
    assert Path("out/teacher").exists() == (name == "distill")

    assert len(hub.revisions) >= 3 and ("checkpoint-2/optimizer.pt" in hub.revisions[-1]) == with_checkpoints
    for number, revision in enumerate(hub.revisions, 1):
        files = {name for name in revision if not (with_checkpoints and name.startswith("checkpoint-"))}
        assert files == MODEL | own | ({"README.md", "loss.svg"} if number == len(hub.revisions) else set())
        for file in files:
            (path := Path(f"revision-{number}", file)).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(revision[file])
        tokenizer = transformers.AutoTokenizer.from_pretrained(f"revision-{number}")
        assert transformers.AutoModel.from_pretrained(f"revision-{number}").config.vocab_size == len(tokenizer)
        if "modules.json" in own:
            assert SentenceTransformer(f"revision-{number}").encode("w5").shape == (32,)


SCRIPT = """
import sys
sys.path.insert(0, sys.argv[1])
from runs import make_trainer
trainer = make_trainer("out", push_to_hub=True, hub_token="hf_x", save_strategy="steps", save_steps=1, max_steps=1)
trainer.train()
trainer.push_to_hub(blocking=False).result()
"""


@pytest.mark.slow
def test_a_scripts_push_holds_only_what_the_trainer_saves(folder):
    hub, _ = run_against_a_mock(folder, "-c", SCRIPT, ROOT / "tests")
    saved = MODEL | {"modeling_pcg_bert.py"}
    assert list(map(set, hub.revisions)) == [saved, saved | {"README.md", "training_args.bin"}]
    assert saved <= {path.name for path in Path("out").iterdir()}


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
