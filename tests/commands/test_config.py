import dataclasses
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers
from helpers import assert_close, labelled_texts
from runs import Signal
from safetensors.torch import load_file

import hf_pcgmlm as pcg
from hf_pcgmlm.data.corpus import prepare as preparation
from hf_pcgmlm.options import defaults
from hf_pcgmlm.options.pretraining import PretrainOptions
from hf_pcgmlm.pretraining import recipe
from hf_pcgmlm.pretraining.config import InitialCheckpoints
from hf_pcgmlm.training.base import BaseTrainer
from hf_pcgmlm.training.schedule import Schedule

RESUME = ["--resume_from_checkpoint", "true"]


def stop_early(cli, monkeypatch, *command, step=2):
    train = BaseTrainer.train
    with monkeypatch.context() as patch:
        stop = Signal(signal.SIGINT, step)
        patch.setattr(BaseTrainer, "train", lambda self, *a: self.add_callback(stop) or train(self, *a))
        cli._run(command, 130)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mlm_probability 15", "mlm_probability"),
        ("--span_mask --exact_count", "span_mask"),
        ("--static --final_mlm_probability 0.1", "static"),
        ("--random_from some", "random_from"),
        ("--objective t5 --whole_word_mask", "whole_word_mask"),
        ("--objective electra --model_type roberta", "needs a BERT"),
        ("--objective electra --label_smoothing_factor 0.1", "label smoothing"),
        ("--objective electra --config_overrides generator_size=2", "generator_size"),
        ("--model_type bort", "bort"),
        ("--config_overrides depth=3", "depth"),
        ("--config_overrides hidden_size=131", "131"),
        ("--config_overrides hidden_size=1000000", "limit"),
        ("--config_overrides max_position_embeddings=8", "only 8 positions"),
        ("--dataloader_in_order false", "dataloader_in_order"),
        ("--optim adamant", "adamant"),
        ("--decay_share 2", "decay_share"),
        ("--decay_share 0.5 --lr_scheduler_type cosine", "decay_share"),
    ],
)
def test_a_bad_flag_is_refused_before_the_text_is_read(cli, quick, monkeypatch, flags, cause):
    monkeypatch.setattr(preparation, "_cache_key", lambda *_: pytest.fail("the text was read"))
    assert cause in cli.error(*quick, *flags.split())


def test_options_cannot_be_changed_and_the_schedule_follows_the_dataset_size(cli, corpus):
    given = PretrainOptions.of({"train_file": corpus, "gradient_accumulation_steps": 2})
    options = recipe.with_defaults(given, InitialCheckpoints())
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.seed = 1
    assert (given.seed, options.seed, options.gradient_accumulation_steps) == (None, 42, 2)
    found = [
        Schedule.of(options.fill(recipe.epochs_default(options, SimpleNamespace(examples=examples), 1)), examples, 1)
        for examples in (65, 6400, 64_000)
    ]
    assert [schedule.total for schedule in found] == [40 * 2, 20 * 100, 3 * 1000]
    assert found[1].trainer_arguments()["lr_scheduler_kwargs"] == {"num_decay_steps": 1200}


def test_a_dry_run_shows_where_each_value_comes_from(cli, corpus, monkeypatch):
    command = ["train", "--train_file", corpus, "--budget", "1m", "--max_steps", 4, "--max_seq_length", 16]
    options = cli.json(*command, "--dry_run")["options"]
    origins = {name: options[name]["origin"] for name in ("adam_beta1", "size", "max_steps")}
    assert origins == {"adam_beta1": "default", "size": "budget", "max_steps": "user"}
    stop_early(cli, monkeypatch, *command)
    lines = cli.text("train", *RESUME, "--logging_steps", 3, "--dry_run").splitlines()
    assert {'record   --optim "muon"', "record   --adam_beta1 0.9", "user     --logging_steps 3.0"} <= set(lines)


def test_validation_files_with_one_base_name_are_both_reported(cli, quick, tmp_path, monkeypatch):
    files = [tmp_path / folder / "dev.txt" for folder in ("news", "web")]
    for number, file in enumerate(files):
        file.parent.mkdir()
        file.write_text(f"w{7 + number} w9 w10 w11 " * 30)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert list(cli.json(*quick, "--validation_file", *files)["by_file"]) == list(map(str, files))
    card, plot = Path("ckpt/README.md").read_text(), Path("ckpt/loss.svg").read_text()
    assert all(f"| {name} | loss" in card and name in plot for name in ("news/dev.txt", "web/dev.txt"))
    assert "--validation_file news/dev.txt web/dev.txt" in card and str(tmp_path) not in card


def test_the_dry_run_the_run_the_card_and_the_record_tell_one_plan(cli, corpus, monkeypatch):
    built, post_init = [], transformers.TrainingArguments.__post_init__
    monkeypatch.setattr(
        transformers.TrainingArguments,
        "__post_init__",
        lambda args: post_init(args) or built.append((args, args.to_dict())),
    )
    flags = ["train", "--train_file", corpus, "--num_train_epochs", 2, "--max_seq_length", 32]
    foreseen, result = cli.json(*flags, "--dry_run")["plan"], cli.json(*flags)
    assert all(args.to_dict() == at_first for args, at_first in built)
    assert foreseen == result["plan"] and f"{foreseen['parameters']:,}" in cli.err
    steps, rows = json.loads(Path("ckpt/trainer_state.json").read_text())["global_step"], result["train_rows"]
    tokens = 2 * (result["train_tokens"] + 2 * rows)
    assert (foreseen["steps"], foreseen["tokens_to_read"]) == (steps, tokens) == (2 * -(-rows // 32), tokens)
    assert result["train_tokens_per_second"] * result["train_runtime"] == pytest.approx(tokens, rel=1e-3)
    assert foreseen["parameters"] == sum(tensor.numel() for tensor in load_file("ckpt/model.safetensors").values())
    assert f"| steps | {steps} |" in Path("ckpt/README.md").read_text()
    record = json.loads(Path(f"ckpt/checkpoint-{steps}/pcgmlm_run.json").read_text())
    assert record["pcgmlm_format"] == 4 and record["plan"]["options"]["learning_rate"] == foreseen["learning_rate"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["--size mini --span_mask --seed 3", "--objective electra", "--model_type modernbert"]
)
def test_a_resume_needs_no_flags_and_heeds_neither_new_defaults_nor_the_folder(cli, corpus, monkeypatch, flags):
    command = ["train", "--train_file", corpus.name, "--max_train_samples", 2, *flags.split()]
    cli.text(*command, "--output_dir", "whole")
    stop_early(cli, monkeypatch, *command)
    for name, size in defaults.SIZES.items():
        rates = dict.fromkeys(size.learning_rates, 0.5)
        monkeypatch.setitem(defaults.SIZES, name, dataclasses.replace(size, vocab_size=20, learning_rates=rates))
    monkeypatch.setattr(recipe, "SEQUENCE_LENGTH", 8)
    monkeypatch.setattr(recipe, "FROM_SCRATCH", {"decay_share": 1, "whole_word_mask": True, "max_predictions": 1})
    monkeypatch.setitem(defaults.COMMON, "max_grad_norm", 1e-3)
    monkeypatch.setattr(recipe, "MAX_EPOCHS", 5)
    monkeypatch.chdir("whole")
    cli.text("train", "--output_dir", "../ckpt", *RESUME)
    assert_close(load_file("../ckpt/model.safetensors"), load_file("model.safetensors"), 0)
    assert flags.split()[1] in Path("../ckpt/README.md").read_text().split("## Reproduce")[1]


def test_finetune_resumes_without_flags_too(cli, model_dir, monkeypatch):
    Path("a.txt").write_text("".join(f"{label} {text}\n" for label, text in labelled_texts()))
    command = ["finetune", model_dir, "--train_file", "a.txt", "--learning_rate", 0.01, "--num_train_epochs", 1]
    cli.text(*command, "--output_dir", "whole")
    stop_early(cli, monkeypatch, *command)
    assert "pcgmlm finetune" in cli.error("train", "--output_dir", "finetuned", *RESUME)
    cli.text("finetune", model_dir, *RESUME)
    assert_close(load_file("finetuned/model.safetensors"), load_file("whole/model.safetensors"), 0)


def test_on_a_resume_a_changed_flag_is_refused_by_name_or_takes_effect(cli, quick, monkeypatch):
    stop_early(cli, monkeypatch, *quick, "--max_steps", 6)
    for change in ("learning_rate 0.1", "weight_decay 0", "optim sgd", "size mini", "init normal", "mlm_probability 1"):
        assert f"{change.split()[0]} was" in cli.error("train", *RESUME, *f"--{change}".split())
    cli.text("train", *RESUME, "--max_steps", 9, "--logging_steps", 4)
    history = json.loads(Path("ckpt/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "loss" in entry] == [1, 2, 3, 4, 8]
    assert "| steps | 9 |" in Path("ckpt/README.md").read_text()


def test_mask_has_a_library_call_that_takes_texts_and_files(cli, tok, model_dir, corpus):
    expected = cli.json("mask", model_dir, "w5 w6", corpus, "--seed", 1)
    for tokenizer in (tok, model_dir):
        found = pcg.preview_masks(tokenizer, ["w5 w6", corpus], seed=1)
        assert (found["rows"], found["row_count"]) == (expected["rows"], 201)
