"""`pcgmlm compare`. The oracle for a score is `finetune` itself, and for the control it is `train`."""

import json
import random
import shutil
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import transformers
from filelock import FileLock
from helpers import SMALL, make_tokenizer, modern_config, small_model, started
from safetensors.torch import load_file
from scipy import stats

import hf_pcgmlm as pcg
from hf_pcgmlm.commands.compare import runs
from hf_pcgmlm.commands.compare.command import best_trial
from hf_pcgmlm.commands.compare.runs import Candidate, Trial, untrained_control
from hf_pcgmlm.model.checkpoint import Checkpoint
from hf_pcgmlm.reports.comparison import conclusion

QUICK = {"train_file": "train.jsonl", "validation_file": "dev.jsonl", "max_steps": 6, "learning_rate": 0.01}
TIMED = ("train_seconds", "texts_per_second")


def flags(options):
    return [word for name, value in options.items() for word in (f"--{name}", value)]


def example(rng, task):
    """The first word mostly decides, so that a short run scores neither 0 nor 1."""
    words = [f"w{rng.randrange(5, 8)}", *(f"w{rng.randrange(8, 60)}" for _ in range(rng.randint(3, 12)))]
    kind = int(words[0][1:]) - 5 if rng.random() < 0.8 else rng.randrange(3)
    return {
        "single": {"text": " ".join(words), "label": "abc"[kind]},
        "several": {"text": " ".join(words), "labels": ["a", "b", "c"][kind:]},
        "number": {"text": " ".join(words), "label": kind + rng.random()},
        "entities": {"tokens": words, "tags": ["B-X" if int(word[1:]) % 2 else "O" for word in words]},
        "tags": {"tokens": words, "tags": ["ODD" if int(word[1:]) % 2 else "EVEN" for word in words]},
    }[task]


def write_data(folder, task="single"):
    rng = random.Random(0)
    for name, count in (("train", 120), ("dev", 60), ("test", 70)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(example(rng, task)) + "\n" for _ in range(count)))


def save(model, folder):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data(tmp_path)
    save(small_model(num_hidden_layers=1, initializer_range=0.1), "a")
    save(small_model(num_hidden_layers=1, initializer_range=0.05, hidden_size=256, init_seed=1), "b")


@pytest.fixture
def trained(monkeypatch):
    """The model and the seed of each fine-tuning run that takes place."""
    calls, real = [], runs.fine_tune_and_measure

    def spy(source, options, shows_data):
        calls.append((str(source).rpartition("/")[2], options["seed"]))
        return real(source, options, shows_data)

    monkeypatch.setattr(runs, "fine_tune_and_measure", spy)
    return calls


def finetune(model, **options):
    return pcg.finetune(model, **options, output_dir="alone", overwrite_output_dir=True)


def without_times(result):
    return [{name: value for name, value in model.items() if name not in TIMED} for model in result["models"]]


@pytest.mark.slow
def test_each_score_is_that_of_the_matching_finetune_run_at_the_models_own_learning_rate(cli, tmp_path):
    options = {"train_file": "train.jsonl", "validation_split_percentage": 40, "max_steps": 8}
    result = cli.json("compare", "a", "b", "--seeds", 2, *flags(options))
    assert "Runs left: 5, in about" in cli.err and cli.err.count("label counts") == 1
    assert [model["name"] for model in result["models"]] == ["a", "b", "untrained control"]
    for model in result["models"][:2]:
        alone = [finetune(model["name"], **options, seed=seed) for seed in (0, 1)]
        assert model["scores"] == [each["eval_macro_f1"] for each in alone]
        assert model["learning_rate"] == alone[0]["plan"]["learning_rate"]
        assert model["parameters"] == sum(x.numel() for x in load_file("alone/model.safetensors").values())
        assert model["size_bytes"] == (tmp_path / "alone/model.safetensors").stat().st_size
        assert model["interval"][0] < model["mean"] == sum(model["scores"]) / 2 < model["interval"][1]
        assert model["train_seconds"] > 0 and model["texts_per_second"] > 0
    a, b, control = result["models"]
    assert a["learning_rate"] != b["learning_rate"] and a["difference"] is None
    assert b["difference"]["mean"] == pytest.approx(b["mean"] - a["mean"])
    assert result["examples"] == alone[0]["validation_rows"]
    untrained = untrained_control(Checkpoint("a"), 1)
    for part in (untrained.held, untrained.tokenizer):
        part.save_pretrained("control")
    assert control["scores"][1] == finetune("control", **options, seed=1)["eval_macro_f1"]
    assert json.loads((tmp_path / "comparison/comparison.json").read_text()) == result


@pytest.mark.slow
@pytest.mark.parametrize(
    "task, metric", [("several", "macro_f1"), ("number", "pearson"), ("entities", "entity_f1"), ("tags", "accuracy")]
)
def test_every_task_is_scored_by_its_own_metric(task, metric, tmp_path):
    write_data(tmp_path, task)
    options = QUICK | {"test_file": "test.jsonl"} | ({"max_seq_length": 8} if task in ("entities", "tags") else {})
    result = pcg.compare("a", **options, seeds=1, control=False)
    (model,) = result["models"]
    assert (result["metric"], result["scored_on"], result["examples"]) == (metric, "test", 70)
    assert model["scores"] == [finetune("a", **options, seed=0)[f"test_{metric}"]]
    assert model["interval"][0] < model["mean"] < model["interval"][1]


def test_the_interval_comes_from_the_kept_models_answers_on_each_example(tmp_path):
    result = pcg.compare("a", **QUICK, seeds=1, control=False, metric_for_best_model="accuracy")
    labels = [json.loads(line)["label"] for line in (tmp_path / "dev.jsonl").read_text().splitlines()]
    (tmp_path / "texts.txt").write_text(
        "".join(json.loads(line)["text"] + "\n" for line in (tmp_path / "dev.jsonl").read_text().splitlines())
    )
    answers = pcg.predict(result["best"]["directory"], "texts.txt")
    right = [float(answer["label"] == label) for answer, label in zip(answers, labels, strict=True)]
    assert result["models"][0]["interval"] == pytest.approx(stats.ttest_1samp(right, 0).confidence_interval())
    assert any("one seed" in note for note in result["notes"])


@pytest.mark.parametrize("kind, init", [("bert", "neighbours"), ("modernbert", "neighbours"), ("roberta", "normal")])
def test_the_control_has_the_weights_that_train_starts_from(kind, init, corpus, tmp_path):
    if kind == "modernbert":
        save(pcg.PCGModernBertForMaskedLM(modern_config(attention_bias=True)), "first")
    elif kind == "roberta":
        save(transformers.RobertaForMaskedLM(transformers.RobertaConfig(**SMALL, pad_token_id=0)), "first")
    else:
        save(small_model(init_seed=None), "first")
    options = {"max_steps": 1, "learning_rate": 0.0, "max_seq_length": 64 - (kind == "roberta"), "do_eval": False}
    pcg.pretrain(train_file=corpus, config_name="first", tokenizer_name="first", init=init, seed=1, **options)
    untrained_control(Checkpoint("first"), 1).held.save_pretrained(tmp_path / "control")
    expected, found = load_file("ckpt/model.safetensors"), load_file("control/model.safetensors")
    if kind == "modernbert":  # train counts this from the corpus, and no classifier reads it
        del expected["decoder.bias"], found["decoder.bias"]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_control_is_drawn_for_each_seed_even_where_the_config_has_a_seed(tmp_path):
    assert not torch.equal(
        *(untrained_control(Checkpoint("a"), seed).held.get_input_embeddings().weight for seed in (0, 1))
    )


@pytest.mark.slow
def test_the_learning_rate_is_chosen_on_the_validation_set_and_scored_on_the_test_set(tmp_path):
    rates, options = [1e-7, 0.01], QUICK | {"max_steps": 25, "test_file": "test.jsonl"}
    records = [json.loads(line) for line in (tmp_path / "test.jsonl").read_text().splitlines()]
    wrong = [record | {"label": "bca"["abc".index(record["label"])]} for record in records]
    (tmp_path / "test.jsonl").write_text("".join(json.dumps(record) + "\n" for record in wrong))
    alone = [finetune("a", **options | {"learning_rate": rate}, seed=0) for rate in rates]
    assert (
        alone[1]["eval_macro_f1"] > alone[0]["eval_macro_f1"] and alone[1]["test_macro_f1"] < alone[0]["test_macro_f1"]
    )
    options |= {"learning_rate": rates, "seeds": 1, "control": False}
    result = pcg.compare("a", **options)
    (model,) = result["models"]
    assert (model["learning_rate"], model["scores"]) == (0.01, [alone[1]["test_macro_f1"]])
    assert [each["validation_mean"] for each in model["learning_rates_tried"]] == [x["eval_macro_f1"] for x in alone]
    torch.testing.assert_close(load_file("comparison/best/model.safetensors"), load_file("alone/model.safetensors"))
    assert not any("optimistic" in note for note in result["notes"])
    assert any("optimistic" in note for note in pcg.compare("a", **options | {"test_file": None})["notes"])


@pytest.mark.slow
def test_train_samples_gives_a_table_for_each_size_and_their_curves(cli, tmp_path, trained):
    arguments = ["compare", "a", *flags(QUICK), "--seeds", 1, "--train_samples", 30, "all", 500]
    result = cli.json(*arguments)
    few, most = result["by_train_samples"]
    assert (few["train_samples"], most["train_samples"], len(trained)) == (30, 120, 4)  # 500 would repeat all
    assert most["models"] == result["models"]
    assert few["models"][0]["scores"] == [finetune("a", **QUICK, seed=0, max_train_samples=30)["eval_macro_f1"]]
    texts = ElementTree.parse(tmp_path / "comparison/comparison.svg").findall(".//{*}text")
    assert {"30", "120", "training examples", *(model["name"] for model in few["models"])} <= {t.text for t in texts}
    lines = cli.text(*arguments).splitlines()
    assert "With 30 training examples:" in lines and lines[-1] == result["conclusion"]


@pytest.mark.slow
def test_max_train_samples_draws_by_the_seed_and_keeps_every_label_and_the_validation_set():
    whole, *drawn = (
        finetune("a", **QUICK | {"max_steps": 1}, seed=seed, max_train_samples=count)
        for seed, count in [(0, None), (0, 2), (0, 2), (1, 2), (0, 999)]
    )
    assert [(each["train_rows"], each["validation_rows"]) for each in drawn] == [(2, 60)] * 3 + [(120, 60)]
    assert drawn[0]["fingerprint"] == drawn[1]["fingerprint"] != drawn[2]["fingerprint"]
    assert drawn[3]["fingerprint"] == whole["fingerprint"] and drawn[0]["labels"] == ["a", "b", "c"]


@pytest.mark.slow
def test_a_killed_comparison_goes_on_to_the_same_table_and_repeats_no_finished_run(tmp_path, trained):
    def finished():
        return len([path for path in tmp_path.glob("killed/finished-runs/*/run.json") if "partial" not in str(path)])

    with started("-m", "hf_pcgmlm", "compare", "a", *flags(QUICK), "--output_dir", "killed", cwd=tmp_path) as process:
        deadline = time.monotonic() + 300
        while finished() < 2 and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        process.kill()
    kept = finished()
    assert 2 <= kept < 6
    resumed = pcg.compare("a", **QUICK, output_dir="killed")
    assert trained == [(name, seed) for name in ("a", "untrained-control") for seed in range(3)][kept:]
    whole = pcg.compare("a", **QUICK, output_dir="whole")
    assert without_times(resumed) == without_times(whole) and resumed["conclusion"] == whole["conclusion"]
    torch.testing.assert_close(*(load_file(f"{name}/best/model.safetensors") for name in ("killed", "whole")))
    assert not list(tmp_path.glob("killed/**/.pcgmlm-partial-*"))


@pytest.mark.slow
def test_a_run_is_reused_exactly_when_its_data_model_and_options_are_the_same(tmp_path, trained):
    def newly_trained(models, **changes):
        trained.clear()
        pcg.compare(models, **QUICK | {"seeds": 1, "control": False, "max_steps": 1} | changes)
        return list(trained)

    assert newly_trained("a") == [("a", 0)]
    assert newly_trained(["a", "b"]) == [("b", 0)]
    assert newly_trained("a", seeds=2) == [("a", 1)]
    shutil.copytree("a", "moved")
    (tmp_path / "moved/README.md").write_text("A note.")
    assert newly_trained("moved", train_file=shutil.copy("train.jsonl", "moved.jsonl"), seeds=2) == []
    assert newly_trained("a", weight_decay=0.5) == [("a", 0)]
    save(small_model(num_hidden_layers=1, initializer_range=0.1, init_seed=0).to(torch.bfloat16).float(), "b")
    assert newly_trained("b") == [("b", 0)]
    make_tokenizer(padding_side="left").save_pretrained("b")
    assert newly_trained("b") == [("b", 0)]
    (tmp_path / "dev.jsonl").write_text((tmp_path / "dev.jsonl").read_text().replace('"a"', '"b"', 1))
    assert newly_trained("b") == [("b", 0)]
    assert newly_trained("b", overwrite_output_dir=True) == [("b", 0)]


@pytest.mark.slow
def test_the_best_model_is_trained_again_if_its_weights_were_not_kept(tmp_path):
    options = QUICK | {"seeds": 1, "control": False}
    pcg.compare("a", **options, train_samples=[20, "all"])
    assert len(list(tmp_path.glob("comparison/finished-runs/*/model"))) == 1
    pcg.compare("a", **options, train_samples=20)
    finetune("a", **QUICK, seed=0, max_train_samples=20)
    torch.testing.assert_close(load_file("comparison/best/model.safetensors"), load_file("alone/model.safetensors"))


@pytest.mark.slow
def test_models_and_data_in_memory_reuse_their_runs_by_content(tmp_path, trained):
    records = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    options = QUICK | {"train_file": None, "seeds": 1, "control": False, "tokenizer": make_tokenizer()}
    models = [pcg.PCGBertForMaskedLM.from_pretrained(name) for name in "ab"]
    first, again = (pcg.compare(models, train_dataset=records, **options) for _ in range(2))
    assert first == again and len(trained) == 2
    assert [model["name"] for model in first["models"]] == ["<PCGBertForMaskedLM> 1", "<PCGBertForMaskedLM> 2"]
    assert first["models"][0]["scores"] == [finetune("a", **QUICK, seed=0)["eval_macro_f1"]]
    with pytest.raises(pcg.UsageError, match="not from a comparison on this data"):
        pcg.compare(models[0], train_dataset=records[1:], **options)


def test_a_model_that_fails_is_reported_and_the_others_are_compared(cli, tmp_path):
    shutil.copytree("a", "cut")
    (tmp_path / "cut/model.safetensors").write_bytes(b"cut off")
    result = cli.json("compare", "./missing", "cut", "a", *flags(QUICK), "--seeds", 1)
    assert [model["name"] for model in result["models"]] == ["a", "untrained control"]
    assert [failure["name"] for failure in result["failures"]] == ["./missing", "cut"]
    assert "model.safetensors" in result["failures"][1]["error"]
    assert any("differences are from a" in note for note in result["notes"])
    assert "cut failed" in (tmp_path / "comparison/comparison.md").read_text()
    assert "model.safetensors" in cli.error("compare", "cut", *flags(QUICK), "--no_control")


def test_a_models_name_stays_text_in_every_report(cli, tmp_path):
    name = "<b>|[x](y)\x1b[31m&"
    shutil.copytree("a", name)
    assert "\x1b" not in cli.text("compare", name, *flags(QUICK), "--seeds", 1, "--no_control")
    page = (tmp_path / "comparison/comparison.md").read_text()
    assert not any(text in page for text in ("<b>", "[x]", "\x1b"))
    texts = ElementTree.parse(tmp_path / "comparison/comparison.svg").findall(".//{*}text")
    assert "<b>|[x](y)\\x1b[31m&" in [text.text for text in texts]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["a"], "a is given twice"),
        (["--seeds", 0], "at least 1"),
        (["--seed", 1], "--seeds"),
        (["--learning_rate", "fast"], "'fast'"),
        (["--train_samples", "0"], "train_samples"),
        (["--push_to_hub"], "push_to_hub"),
        (["--metric_for_best_model", "loss"], "not by loss"),
        (["--metric_for_best_model", "f1"], "measures only loss, accuracy, macro_f1"),
        (["--do_eval", "false"], "do_eval"),
        (["--validation_split_percentage", 0], "no validation set to score"),
        (["--validation_split_percentage", 0, "--test_file", "test.jsonl", "--learning_rate", 1, 2], "to choose"),
        (["--label_column", "sentiment"], "sentiment"),
        (["--output_dir", "train.jsonl"], "cannot write"),
    ],
)
def test_mistakes_are_named(cli, arguments, cause):
    assert cause in cli.error("compare", "a", *arguments, "--train_file", "train.jsonl")


def test_it_replaces_no_folder_that_is_not_its_own_and_shares_none(cli, tmp_path):
    shutil.copytree("a", "comparison/best")
    assert "not from a comparison" in cli.error("compare", "a", *flags(QUICK))
    assert "would replace the model" in cli.error("compare", "comparison/best", *flags(QUICK))
    with FileLock(tmp_path / "busy/finished-runs/.lock"):
        assert "another comparison" in cli.error("compare", "a", *flags(QUICK), "--output_dir", "busy")


def test_the_conclusion_claims_only_what_the_intervals_show():
    def sentence(**intervals):
        others = [
            {"name": name, "control": False, "difference": {"mean": (low + high) / 2, "interval": [low, high]}}
            for name, (low, high) in intervals.items()
        ]
        return conclusion([{"name": "A", "control": False, "difference": None}, *others])

    assert sentence(B=(-0.01, 0.09)) == "Between A and B there is no difference that this data can show."
    assert sentence(B=(-0.05, -0.03), C=(0.01, 0.04)) == "A is 4.0 points better than B and 2.5 points worse than C."
    assert sentence(B=(-0.05, -0.03), C=(0, 0)) == (
        "A is 4.0 points better than B; between it and C there is no difference that this data can show."
    )


def test_a_lucky_validation_set_chooses_the_learning_rate_and_not_the_model():
    def runs(validation, test):
        return [SimpleNamespace(selection_score=validation, score=test)]

    good, lucky = (Candidate(name, name, name, 1) for name in ("good", "lucky"))
    finished = {Trial(good, None, 1.0): runs(0.5, 0.7), Trial(good, None, 2.0): runs(0.6, 0.65)}
    finished[Trial(lucky, None, 1.0)] = runs(0.9, 0.4)
    assert best_trial(SimpleNamespace(finished=finished)) == Trial(good, None, 2.0)
