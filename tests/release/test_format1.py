"""What commit b93967f wrote, offered and answered. `write_fixtures.py` made the folder `format1` with it."""

import importlib
import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
from helpers import assert_close
from write_fixtures import outputs, settings_at_the_start

import hf_pcgmlm
from hf_pcgmlm.cli.flags import Parser

STORED = Path(__file__).with_name("format1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def stored(cli, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_same_outputs(folder, name, tolerance):
    found, expected = outputs(folder), EXPECTED["outputs"][name]
    assert found["ids"] == expected["ids"]
    assert_close(torch.tensor(found["logits"]), torch.tensor(expected["logits"]), tolerance)


@pytest.mark.parametrize("name", EXPECTED["commands"])
def test_a_released_model_gives_the_same_outputs(name):
    assert_same_outputs(STORED / name, name, 1e-5)


def test_the_commands_open_released_models(cli, stored):
    assert len(cli.json("fill", "mlm", "Zoë [MASK]")["masks"]) == 1
    assert "eval_discriminator_auc" in cli.json("eval", "electra", "text.txt")
    assert cli.json("export", "classifier", "stock")["architecture"] == "BertForSequenceClassification"
    assert cli.json("finetune", "electra", "--train_file", "labels.tsv", "--max_steps", 1)["labels"] == [
        "salé",
        "sucré",
    ]


@pytest.mark.parametrize(("name", "command"), EXPECTED["commands"].items())
def test_an_unfinished_run_ends_as_the_release_would_have_ended_it(cli, stored, name, command):
    folder = Path(f"unfinished-{name}")
    cli.text(*command, "--output_dir", folder, "--resume_from_checkpoint", "true")
    assert_same_outputs(folder, name, 1e-3)  # another processor rounds differently
    results = json.loads((folder / "eval_results.json").read_text())
    for key, value in EXPECTED["results"][name].items():
        assert key.endswith(("runtime", "per_second")) or results[key] == pytest.approx(value, rel=1e-3)
    assert {path.name for path in folder.iterdir()} >= {path.name for path in Path(name).iterdir()}
    config, released = (json.loads(Path(where, "config.json").read_text()) for where in (folder, name))
    assert config.keys() == released.keys() and config["model_type"] == released["model_type"]


@pytest.mark.parametrize(("flags", "expected"), EXPECTED["defaults"].items(), ids=list(EXPECTED["defaults"]))
def test_a_resume_keeps_the_defaults_that_the_run_began_with(stored, flags, expected):
    checkpoint = next(Path("unfinished-mlm").iterdir())
    (checkpoint / "pcgmlm_run.json").write_text('{"pcgmlm_format": 1, "settings": {}}')
    (checkpoint / "config.json").write_text(json.dumps(expected["config"]))
    resume = ["--output_dir", "unfinished-mlm", "--resume_from_checkpoint", "true"]
    found = json.loads(json.dumps(settings_at_the_start(["train", *flags.split(), *resume])))
    shared = found["config"].keys() & expected["config"].keys()  # stock's fields come and go with its version
    found["config"], config = ({name: each["config"][name] for name in shared} for each in (found, expected))
    assert found == {**expected, "config": config}


@pytest.mark.parametrize(("name", "released"), EXPECTED["calls"].items(), ids=list(EXPECTED["calls"]))
def test_every_released_call_is_still_accepted(name, released):
    value = reduce(getattr, name.split("."), hf_pcgmlm)
    assert name.split(".")[0] in hf_pcgmlm.__all__
    if released is not None:
        signature = inspect.signature(value)
        in_order = [argument for argument, kind, _ in released if kind == "POSITIONAL_OR_KEYWORD"]
        assert list(signature.parameters)[: len(in_order)] == in_order
        named = {argument: required for argument, kind, required in released if not kind.startswith("VAR_")}
        signature.bind(**dict.fromkeys(named))
        signature.bind(**{argument: None for argument, required in named.items() if required})
        kinds = {parameter.kind.name for parameter in signature.parameters.values()}
        assert {kind for _, kind, _ in released if kind.startswith("VAR_")} <= kinds


@pytest.mark.parametrize(("command", "flags"), EXPECTED["flags"].items(), ids=list(EXPECTED["flags"]))
def test_every_released_flag_is_still_accepted(command, flags):
    def parse(*words):
        parser = Parser()
        importlib.import_module(f"hf_pcgmlm.cli.{command}").configure(parser)
        return {name: value for name, value in parser.options(words).items() if name != "started"}

    positionals = ["x"] * (2 if command not in ("train", "finetune") else command == "finetune")
    bare = parse(*positionals)
    for flag, value in flags.items():
        assert parse(*positionals, flag, *value) != bare
