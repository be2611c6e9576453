"""`pcgmlm prepare`. The oracle is the run that does both steps at once."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_close, launcher, make_tokenizer, run_python
from safetensors.torch import load_file

SHAPE = "--config_overrides hidden_size=16,num_attention_heads=2,intermediate_size=16"


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def prepare_and_move(cli, *flags):
    """Nothing is left but a copy of the prepared folder."""
    cli.text("prepare", *flags, "--cache_dir", "cache", "--output_dir", "made")
    shutil.copytree("made", "prepared")
    for folder in ("made", "cache"):
        shutil.rmtree(folder)
    for file in Path().glob("*.txt"):
        file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preparing", "training"),
    [
        ("", SHAPE),
        ("--tokenizer_type bpe --vocab_size 300 --packing documents", f"--budget 1m {SHAPE}"),
        ("--budget 1m", f"--budget 1m {SHAPE}"),
        ("--objective electra --validation_file a.txt b.txt", SHAPE),
        ("--train_file a.txt --train_weights 3 1 --tokenizer_name model", SHAPE),
        ("--model_name_or_path model", ""),
        ("--model_name_or_path model --add_tokens words.txt", ""),
    ],
)
def test_a_prepared_folder_alone_gives_the_one_step_runs_model(cli, corpus, model_dir, preparing, training):
    for name, text in {"a.txt": "w7 w8 w9 " * 40, "b.txt": "w9 w8 w6 " * 40, "words.txt": "w7w8\n"}.items():
        Path(name).write_text(text)
    text, run = (
        ["--train_file", corpus.name, "--max_seq_length", 16, *preparing.split()],
        ["--max_steps", 3, *training.split()],
    )
    expected = cli.json("train", *text, *run, "--output_dir", "whole")
    prepare_and_move(cli, *text)
    found = cli.json("train", "--train_file", "prepared", *run)
    assert_close(weights("ckpt"), weights("whole"), 0)
    assert all(found[name] == expected[name] for name in ("eval_loss", "by_file", "plan", "fingerprint"))
    assert "corpus.txt" in Path("ckpt/README.md").read_text()
    cli.text("train", "--resume_from_checkpoint", "true", "--max_steps", 4)


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.extended
def test_two_processes_train_from_a_prepared_folder(cli, corpus):
    flags = [*SHAPE.split(), "--max_steps", 3, "--optim", "sgd", "--per_device_train_batch_size"]
    cli.text("train", "--train_file", corpus, *flags, 8, "--output_dir", "one")
    prepare_and_move(cli, "--train_file", corpus)
    run_python(*launcher(), "-m", "hf_pcgmlm", "train", "--train_file", "prepared", *flags, 4)
    torch.testing.assert_close(weights("ckpt"), weights("one"), atol=1e-6, rtol=0)


def test_what_contradicts_or_damages_a_prepared_folder_is_refused(cli, corpus, model_dir):
    cli.text("prepare", "--train_file", corpus, "--output_dir", "prepared")
    train = ["train", "--train_file", "prepared"]
    for flags, cause in {
        "--max_seq_length 64": "prepared with --max_seq_length 128",
        "--vocab_size 50": "prepared with --vocab_size 1000",
        "--validation_file corpus.txt": "prepared with no --validation_file",
        "--streaming": "--streaming",
        "--model_name_or_path model": "a tokenizer of its own",
        "--train_file corpus.txt": "the only train_file",
    }.items():
        assert cause in cli.error(*train, *flags.split())
    assert cli.json(*train, "--max_seq_length", 128, "--dry_run")["options"]["vocab_size"]["origin"] == "prepared"
    assert "not an empty folder" in cli.error("prepare", "--train_file", corpus, "--output_dir", "prepared")

    other = make_tokenizer()
    type(other)(vocab={token.replace("w", "v"): i for token, i in other.get_vocab().items()}).save_pretrained("other")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(model_dir / name, "other")
    cli.text("prepare", "--train_file", corpus, "--model_name_or_path", "model", "--output_dir", "adapting")
    assert "another tokenizer" in cli.error("train", "--train_file", "adapting", "--model_name_or_path", "other")

    Path("prepared/train.arrow").write_bytes(Path("prepared/train.arrow").read_bytes()[:-9])
    assert "train.arrow is missing or incomplete" in cli.error(*train)
    Path("prepared/pcgmlm_prepared.json").write_text(json.dumps({"pcgmlm_format": 2}))
    assert "upgrade hf-pcgmlm" in cli.error(*train)
