"""What each release wrote, offered and answered: `format1` is from commit b93967f, and `format2` from d8a5fe8."""

import importlib
import inspect
import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import torch
from helpers import assert_close
from write_fixtures import json_keys, outputs, settings_at_the_start
from write_pickles import answer

import hf_pcgmlm
from hf_pcgmlm.cli.parser import Parser

FOLDERS = {name: Path(__file__).with_name(name) for name in ("format1", "format2")}
EXPECTED = {name: json.loads((folder / "expected.json").read_text()) for name, folder in FOLDERS.items()}
each_release = pytest.mark.parametrize("release", FOLDERS)


def each(section):
    """A case for each entry of this section of each release's `expected.json`."""
    cases = [(release, *item) for release, found in EXPECTED.items() for item in found.get(section, {}).items()]
    return pytest.mark.parametrize(("release", "name", "expected"), cases, ids=[f"{c[0]}-{c[1]}" for c in cases])


@pytest.fixture
def stored(cli, tmp_path, release):
    shutil.copytree(FOLDERS[release], tmp_path, dirs_exist_ok=True)


def assert_same_outputs(folder, expected, tolerance):
    found = outputs(folder)
    assert found["ids"] == expected["ids"]
    assert_close(torch.tensor(found["logits"]), torch.tensor(expected["logits"]), tolerance)


@each("outputs")
def test_a_released_model_gives_the_same_outputs(release, name, expected):
    assert_same_outputs(FOLDERS[release] / name, expected, 1e-5)


@each_release
def test_pickled_models_and_collators_load_and_give_the_same_outputs(release):
    for thing, expected in torch.load(FOLDERS[release] / "pickles.pt", weights_only=False).values():
        assert_close(answer(thing), expected, 1e-5)


@each_release
def test_the_commands_open_released_models(cli, stored):
    assert len(cli.json("fill", "mlm", "Zoë [MASK]")["masks"]) == 1
    assert "eval_discriminator_auc" in cli.json("eval", "electra", "text.txt")
    assert cli.json("export", "classifier", "stock")["architecture"] == "BertForSequenceClassification"
    labels = cli.json("finetune", "electra", "--train_file", "labels.tsv", "--max_steps", 1)["labels"]
    assert labels == ["salé", "sucré"]


@pytest.mark.slow
@each("commands")
def test_an_unfinished_run_ends_as_the_release_would_have_ended_it(cli, stored, release, name, expected):
    folder = Path(f"unfinished-{name}")
    cli.text(*expected, "--output_dir", folder, "--resume_from_checkpoint", "true")
    assert_same_outputs(folder, EXPECTED[release]["outputs"][name], 1e-3)  # another processor rounds differently
    results = json.loads((folder / "eval_results.json").read_text())
    for key, value in EXPECTED[release]["results"][name].items():
        assert key.endswith(("runtime", "per_second")) or results[key] == pytest.approx(value, rel=1e-3)
    assert {path.name for path in folder.iterdir()} >= {path.name for path in Path(name).iterdir()}
    config, released = (json.loads(Path(where, "config.json").read_text()) for where in (folder, name))
    assert config.keys() == released.keys() and config["model_type"] == released["model_type"]


@pytest.mark.slow
@each("keys")
def test_every_released_json_key_is_still_written(stored, name, expected):
    assert set(expected) - set(json_keys(name)) == set()


@pytest.mark.parametrize("release", ["format1"])
@pytest.mark.parametrize(("flags", "expected"), EXPECTED["format1"]["defaults"].items())
def test_a_resume_keeps_the_defaults_that_the_run_began_with(stored, flags, expected):
    """Format 1 does not record a run's options. Later formats do."""
    checkpoint = next(Path("unfinished-mlm").iterdir())
    (checkpoint / "pcgmlm_run.json").write_text('{"pcgmlm_format": 1, "settings": {}}')
    (checkpoint / "config.json").write_text(json.dumps(expected["config"]))
    resume = ["--output_dir", "unfinished-mlm", "--resume_from_checkpoint", "true"]
    found = json.loads(json.dumps(settings_at_the_start(["train", *flags.split(), *resume])))
    shared = found["config"].keys() & expected["config"].keys()  # stock's fields come and go with its version
    found["config"], config = ({name: each["config"][name] for name in shared} for each in (found, expected))
    assert found == {**expected, "config": config}


@each("calls")
def test_every_released_call_is_still_accepted(release, name, expected):
    value = reduce(getattr, name.split("."), hf_pcgmlm)
    assert name.split(".")[0] in hf_pcgmlm.__all__
    if expected is not None:
        signature = inspect.signature(value)
        in_order = [argument for argument, kind, _ in expected if kind == "POSITIONAL_OR_KEYWORD"]
        assert list(signature.parameters)[: len(in_order)] == in_order
        named = {argument: required for argument, kind, required in expected if not kind.startswith("VAR_")}
        signature.bind(**dict.fromkeys(named))
        signature.bind(**{argument: None for argument, required in named.items() if required})
        kinds = {parameter.kind.name for parameter in signature.parameters.values()}
        assert {kind for _, kind, _ in expected if kind.startswith("VAR_")} <= kinds


@each("flags")
def test_every_released_flag_is_still_accepted(release, name, expected):
    command, flags = name, expected

    def parse(*words):
        parser = Parser()
        importlib.import_module(f"hf_pcgmlm.cli.subcommands.{command}").configure(parser)
        return {
            name: value
            for name, value in parser.convert_trainer_flags(parser.parse(words)).items()
            if name != "started"
        }

    positionals = ["x"] * (2 if command not in ("train", "finetune") else command == "finetune")
    bare = parse(*positionals)
    for flag, value in flags.items():
        if flag.startswith("--help"):
            with pytest.raises(SystemExit, match="0"):
                parse(flag)
        else:
            assert parse(*positionals, flag, *value) != bare
