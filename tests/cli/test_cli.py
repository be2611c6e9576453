import dataclasses
import sys
from pathlib import Path

import pytest
import transformers
from helpers import run_python, started

from hf_pcgmlm.cli.main import COMMANDS, command_parser, main
from hf_pcgmlm.options import training


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("--help", 0),
        ("--version", 0),
        *((f"{command} --help", 0) for command in COMMANDS),
        ("trian", 2),
        ("train --seed 1 --bf16 --max_stepz 1", 2),
        ("train --seed 1 --train_file nowhere.txt", 2),
        ("train corpus.txt", 2),
        ("finetune ./nowhere", 2),
        ("eval . nowhere/*.txt", 2),
        ("score . nowhere.txt", 2),
    ],
)
def test_help_and_slips_are_answered_without_a_slow_import(tmp_path, words, status):
    script = Path(sys.executable).with_name("pcgmlm")
    for start in (["-m", "hf_pcgmlm"], [script])[: 1 + script.exists()]:
        with started("-X", "importtime", *start, *words.split(), cwd=tmp_path) as process:
            _, imports = process.communicate(timeout=60)
        loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
        assert process.returncode == status and "hf_pcgmlm" in loaded
        assert not loaded & {"torch", "transformers", "numpy", "numba", "datasets", "pyarrow"}


@pytest.mark.slow
def test_any_other_program_gets_the_auto_classes_from_the_import(model_dir, tmp_path):
    (tmp_path / "pcgmlm.py").write_text(
        "import hf_pcgmlm, transformers as t\nprint(type(t.AutoModelForMaskedLM.from_pretrained('model')).__name__)"
    )
    assert run_python("-m", "pcgmlm", "hf_pcgmlm", cwd=tmp_path).strip() == "PCGBertForMaskedLM"


def test_every_flag_of_training_arguments_is_parsed_as_transformers_parses_it():
    fields = [field.name for field in dataclasses.fields(transformers.TrainingArguments)]
    assert training.trainer_option_names() == fields
    theirs, ours = (
        transformers.HfArgumentParser(transformers.TrainingArguments, add_help=False),
        command_parser("train"),
    )
    words = []
    untyped = (
        action.dest for action in theirs._actions if action.type not in (str, int, float, None) and not action.const
    )
    fields = sorted(set(fields) - set(untyped))  # such as a dict, which transformers cannot read from a flag
    for action in (action for action in theirs._actions if action.dest in fields):
        value = [str(next(iter(action.choices or ["1"])))]
        words += [action.option_strings[-1], *{0: [], "+": value * 2}.get(action.nargs, value)]
    found = ours.convert_trainer_flags(ours.parse(words))
    assert {name: found[name] for name in fields} == {name: getattr(theirs.parse_args(words), name) for name in fields}
    with pytest.raises(ValueError, match="--no_seed"):
        ours.convert_trainer_flags(ours.parse(["--no_seed"]))


def test_a_flag_of_another_version_of_transformers_is_accepted(monkeypatch):
    monkeypatch.setattr(training, "LISTED_VERSION", "4.0")
    monkeypatch.setattr(training, "_LISTED", "seed")
    parser = command_parser("train")
    assert parser.convert_trainer_flags(parser.parse(["--adam_beta1", "0.5"]))["adam_beta1"] == 0.5


def test_only_a_users_mistake_loses_its_traceback(cli, quick, monkeypatch):
    assert "adamant" in cli.error(*quick, "--optim", "adamant")
    assert "round multiple" in cli.error(*quick, "--load_best_model_at_end", "--eval_steps", 2, "--save_steps", 3)
    assert "wandb" in cli.error(*quick, "--report_to", "wandb")
    assert "bitsandbytes" in cli.error(*quick, "--optim", "adamw_8bit")
    assert "lr_scheduler_kwargs" in cli.error(*quick, "--lr_scheduler_type", "cosine_with_min_lr")
    monkeypatch.setattr("hf_pcgmlm.training.run.plan_of", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        main(list(map(str, quick)))


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_the_short_help_fits_a_screen_and_its_examples_parse(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "120")
    pages = []
    for flag in ("--help", "--help-all"):
        with pytest.raises(SystemExit):
            main([command, flag])
        pages.append(capsys.readouterr().out)
    short, whole = pages
    examples = [line.split()[2:] for line in short.splitlines() if line.startswith("  pcgmlm")]
    assert len(short.splitlines()) <= 35 and len(examples) == 3
    assert all(command_parser(command).parse(example) for example in examples)
    assert "--adam_epsilon" in whole and "--adam_epsilon" not in short
    assert all(line.split()[0] in whole for line in short.splitlines() if line.startswith("  --"))


@pytest.mark.parametrize(
    ("flag", "meant"),
    [("--lerning-rate", "--learning_rate"), ("--max_seq", "--max_seq_length"), ("--more_tokens", None), ("--lr", None)],
)
def test_a_flag_is_suggested_only_when_it_is_close(cli, flag, meant):
    message = cli.error("train", flag, 1)
    assert f"did you mean {meant}?" in message if meant else "did you mean" not in message


def test_a_redirected_run_logs_its_plan_and_plain_lines_and_ends_with_a_command_that_works(cli, quick):
    out = cli.text(*quick)
    assert "\r" not in cli.err and "%|" not in cli.err and "grad_norm" not in cli.err
    before, after = cli.err.split(" left: loss")
    assert all(word in before for word in ("cpu", "float32", "parameters", "batch size       32", "3, over about"))
    assert "tokens per second" in out.splitlines()[-2]
    assert cli.err.splitlines()[-1] == "Next, try: pcgmlm fill ckpt 'This is a [MASK] of text.'"
    assert "mask 1" in cli.text("fill", "ckpt", "This is a [MASK] of text.")
