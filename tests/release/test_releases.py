"""What each release stored. format1 is from commit b93967f, format2 from d8a5fe8, format3 from fd1f40c and format4
from 318952e."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_close
from safetensors.torch import load_file
from write_fixtures import DISTILL, NEW_TEXTS, outputs, settings_at_the_start
from write_pickles import answer

import hf_pcgmlm
from hf_pcgmlm.commands.compare.runs import RunStore
from hf_pcgmlm.model.ops import choice

FOLDERS = {name: Path(__file__).with_name(name) for name in ("format1", "format2", "format3", "format4")}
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


@pytest.mark.parametrize("release", ["format1", "format2"])
def test_the_commands_open_released_models(cli, stored):
    assert len(cli.json("fill", "mlm", "Zoë [MASK]")["masks"]) == 1
    assert "eval_discriminator_auc" in cli.json("eval", "electra", "text.txt")
    assert cli.json("export", "classifier", "stock")["architecture"] == "BertForSequenceClassification"
    labels = cli.json("finetune", "electra", "--train_file", "labels.tsv", "--max_steps", 1)["labels"]
    assert labels == ["salé", "sucré"]


@pytest.mark.slow
@each("commands")
def test_an_unfinished_run_ends_as_the_release_would_have_ended_it(cli, stored, monkeypatch, release, name, expected):
    monkeypatch.setattr(choice, "kernels_work", lambda: False)  # only torch's operations draw a release's dropout
    folder = Path(f"unfinished-{name}")
    cli.text(*expected, "--output_dir", folder, "--resume_from_checkpoint", "true")
    assert_same_outputs(folder, EXPECTED[release]["outputs"][name], 1e-3)  # another processor rounds differently
    results = json.loads((folder / "eval_results.json").read_text())
    for key, value in EXPECTED[release]["results"][name].items():
        assert key.endswith(("runtime", "per_second", "by_file")) or results[key] == pytest.approx(value, rel=1e-3)
    assert {path.name for path in folder.iterdir()} >= {
        path.name for path in Path(name).iterdir() if path.suffix != ".py"
    }
    config, released = (json.loads(Path(where, "config.json").read_text()) for where in (folder, name))
    if expected[:2] == ["finetune", "mlm"] or "--model_name_or_path" in expected:  # it leaves as it came in
        released = json.loads(Path("mlm/config.json").read_text()) if release >= "format3" else released
    assert config["model_type"] == released["model_type"] and config["vocab_size"] == released["vocab_size"]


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


since_format_3 = pytest.mark.parametrize("release", ["format3", "format4"])


@since_format_3
@pytest.mark.parametrize("folder", ["tagger", "onnx"])
def test_a_tagger_splits_words_by_its_stored_rules(stored, release, folder):
    assert "pcgmlm_words" in json.loads(Path(folder, "config.json").read_text())
    for found, expected in zip(
        hf_pcgmlm.predict(folder, NEW_TEXTS), EXPECTED[release]["predictions"][folder], strict=True
    ):
        assert found["entities"] == [
            {**each, "score": pytest.approx(each["score"], abs=1e-4)} for each in expected["entities"]
        ]
    assert hf_pcgmlm.predict(folder, NEW_TEXTS)[0]["entities"][0]["text"] == "Jean-Luc"


@since_format_3
def test_a_prepared_folder_starts_a_new_run_on_its_own_tokens(cli, stored):
    summary = json.loads(Path("prepared/summary.json").read_text())
    assert cli.json("train", "--train_file", "prepared", "--max_steps", 1)["fingerprint"] == summary["fingerprint"]


@since_format_3
def test_a_comparison_opens_and_a_result_unpickles(cli, stored):
    released = json.loads(Path("comparison/comparison.json").read_text())
    assert cli.json("eval", "comparison/best", "tags.conll")["eval_entity_f1"] > 0
    store = RunStore(Path("comparison"))
    scores = [store.record(path.name).score for path in store.folder.iterdir() if path.is_dir()]
    assert sorted(scores) == sorted(score for model in released["models"] for score in model["scores"])
    assert pickle.loads(Path("result.pickle").read_bytes())["labels"] == ["salé", "sucré"]


@pytest.mark.parametrize("release", ["format4"])
def test_an_unfinished_distillation_learns_again_from_its_student_and_its_labels(cli, stored, release, monkeypatch):
    for library in (torch, transformers):  # that release's hash of the command covers these
        monkeypatch.setattr(
            library, "__version__", type(library.__version__)(EXPECTED[release]["versions"][library.__name__])
        )
    cached, command = sorted(Path("cache").rglob("*")), [*DISTILL, "--output_dir", "unfinished-distilled"]
    assert "holds an unfinished run" in cli.error(*command, "--seed", 1)
    taught = json.loads(Path("unfinished-distilled/.pcgmlm_distill.json").read_text())["taught_texts"]
    assert cli.json(*command)["taught_texts"] == taught
    ours, released = (load_file(f"{folder}/model.safetensors") for folder in ("unfinished-distilled", "distilled"))
    torch.testing.assert_close(ours, released, rtol=0, atol=0.05)  # a few steps from the same start
    assert sorted(Path("cache").rglob("*")) == cached
