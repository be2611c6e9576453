"""What `finetune` does with no flags. The oracles are transformers' own pipeline, scikit-learn and SciPy."""

import json
import random
import re
import tracemalloc
from pathlib import Path

import pytest
import torch
import transformers
from helpers import SMALL, make_tokenizer, modern_config
from safetensors.torch import load_file
from scipy.stats import pearsonr
from sklearn.metrics import f1_score

import hf_pcgmlm as pcg
from hf_pcgmlm.finetuning.recipe import default_epochs, default_learning_rate


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    """A checkpoint of transformers' own BERT, so that plain transformers opens what is made of it."""
    monkeypatch.chdir(tmp_path)
    transformers.set_seed(0)
    config = transformers.BertConfig(**{**SMALL, "num_hidden_layers": 1}, initializer_range=0.06)
    transformers.BertModel(config).save_pretrained("base")
    make_tokenizer().save_pretrained("base")


def records(kinds, label, seed=0):
    """A record for each kind, which its first word gives away."""
    rng = random.Random(seed)
    texts = (" ".join([f"w{5 + kind}", *(f"w{rng.randrange(20, 40)}" for _ in range(5))]) for kind in kinds)
    return [{"text": text, "label": label(kind)} for kind, text in zip(kinds, texts, strict=True)]


def noisy(count, seed):
    """A third of the labels are random, so that a long run overfits."""
    rng = random.Random(seed)
    kinds = [rng.randrange(3) for _ in range(count)]
    return records(kinds, lambda kind: "abc"[kind if rng.random() < 0.67 else rng.randrange(3)], seed)


def plain_logits(folder, examples):
    model = transformers.BertForSequenceClassification.from_pretrained(folder)
    batch = make_tokenizer()([each["text"] for each in examples], return_tensors="pt")
    return model(**batch).logits.detach()


class Interrupt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            raise InterruptedError


def test_few_examples_get_many_epochs_and_many_examples_few():
    epochs = [default_epochs(transformers.BertConfig(), count) for count in (30, 300, 3000, 30_000, 3_000_000)]
    assert epochs == sorted(epochs, reverse=True) and epochs[1] >= 15 and epochs[-1] == 1
    assert default_epochs(modern_config(), 300) > 2 * epochs[1]


def test_the_learning_rate_follows_width_depth_and_origin():
    base, cut = (transformers.XLMRobertaConfig(num_hidden_layers=layers) for layers in (12, 3))
    assert default_learning_rate(base) == pytest.approx(5e-5, rel=0.1)
    assert default_learning_rate(cut) == pytest.approx(1.2e-4, rel=0.1)
    public, ours = (modern_config(hidden_size=128, initializer_range=deviation) for deviation in (0.02, 0.06))
    assert default_learning_rate(ours) > default_learning_rate(public) > default_learning_rate(cut)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "offset"), [(1e-4, 0.0), (250.5, 1e4), (1e9 + 0.5, -5e9)])
def test_a_regression_gives_values_in_the_users_units_in_plain_transformers(unit, offset):
    train, test = (records([i % 4 for i in range(n)], lambda kind: offset + unit * kind, n) for n in (100, 40))
    result = pcg.finetune("base", train_dataset=train, test_dataset=test, save_steps=100)
    true = torch.tensor([each["label"] for each in test]).double()
    for folder in ("finetuned", max(Path("finetuned").glob("checkpoint-*"))):
        found = plain_logits(folder, test)[:, 0].double()
        assert (found - true).abs().mean() < 0.25 * unit
    assert result["test_pearson"] == pytest.approx(pearsonr(found, true).statistic, abs=1e-4)
    assert result["test_mse"] == pytest.approx(float((found - true).square().mean()), rel=0.01)
    assert [each["score"] for each in pcg.predict(result, test)] == pytest.approx(found.tolist(), abs=0.01 * unit)


@pytest.mark.slow
@pytest.mark.parametrize(
    "label", [lambda kind: "yes" if kind else "no", lambda kind: ["common", "yes"][: kind + 1]], ids=["one", "several"]
)
def test_ten_positives_among_300_examples_are_learnt(label):
    test = records([0] * 58 + [1] * 2, label, seed=1)
    result = pcg.finetune("base", train_dataset=records([0] * 290 + [1] * 10, label), eval_dataset=test)
    assert result["by_label"]["yes"]["f1"] == 1 and result["learning_warnings"] == []
    answers = pcg.predict("finetuned", test, all_scores=True)
    expected = transformers.pipeline("text-classification", "finetuned", top_k=None)([each["text"] for each in test])
    for answer, scores in zip(answers, expected, strict=True):
        assert answer["scores"] == pytest.approx({each["label"]: each["score"] for each in scores}, abs=1e-5)


@pytest.mark.slow
def test_the_best_step_by_the_tasks_metric_is_saved_and_named_and_the_run_stops_early(cli):
    validation = noisy(150, 1)
    for name, rows in {"train.jsonl": noisy(120, 0), "dev.jsonl": validation}.items():
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    out = cli.text("finetune", "base", "--train_file", "train.jsonl", "--validation_file", "dev.jsonl")
    history = json.loads(Path("finetuned/trainer_state.json").read_text())["log_history"]
    scores = {entry["step"]: entry["eval_macro_f1"] for entry in history[:-1] if "eval_macro_f1" in entry}
    best = max(scores, key=scores.get)
    found = ["abc"[i] for i in plain_logits("finetuned", validation).argmax(-1)]
    assert f1_score([each["label"] for each in validation], found, average="macro") == pytest.approx(scores[best])
    assert re.search(rf"step {best} of \d+, the best by macro F1; the run stopped early, at step {max(scores)}", out)
    card = Path("finetuned/README.md").read_text()
    assert best < max(scores) and "eval_macro_f1" in cli.err and f"step {best} of" in card


def test_a_small_validation_set_chooses_nothing_and_its_score_has_an_interval(cli):
    Path("train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in noisy(300, 0)))
    out = cli.text("finetune", "base", "--train_file", "train.jsonl", "--max_steps", 20, "--do_eval")
    assert re.search(r"macro f1 +\d\.\d\d \(95% interval: \d\.\d\d to \d\.\d\d, on 15 examples\)", out)
    assert "the last step, 20" in out and not re.search(r"\d\.\d{3}", out.partition("The saved model")[0])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classes", "regression", "tags"])
def test_a_resumed_run_ends_at_the_same_step_with_the_same_weights(task):
    train, validation = noisy(64, 0), noisy(100, 1)
    for row in train + validation:
        if task == "regression":
            row["label"] = 100.5 * "abc".index(row["label"]) + 1000
        elif task == "tags":
            row.update(text=row["text"].split(), label=[f"B-{row['label']}", f"I-{row['label']}", *"OOOO"])
    options = {"train_dataset": train, "eval_dataset": validation}
    whole = pcg.finetune("base", **options, output_dir="whole")
    with pytest.raises(InterruptedError):
        pcg.finetune("base", **options, callbacks=[Interrupt(35)])
    resumed = pcg.finetune("base", **options, resume_from_checkpoint=True)
    assert all(resumed[key] == whole[key] for key in ("chosen_step", "trained_steps", "eval_loss"))
    weights = (load_file(f"{folder}/model.safetensors") for folder in ("finetuned", "whole"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_tagger_answers_only_with_legal_tags():
    rows = [{"tokens": [f"w{i}", "w6", "w7"], "tags": ["B-x", "I-x", "O"]} for i in range(10, 40)]
    pcg.finetune("base", train_dataset=rows, max_steps=1)
    model = transformers.BertForTokenClassification.from_pretrained("finetuned")
    model.classifier.weight.data.zero_()
    model.classifier.bias.data[:] = torch.tensor([-1.0, 0.5, 0.0])  # B-x, I-x, O
    model.save_pretrained("finetuned")
    short, long = pcg.predict("finetuned", ["w8 w9", "w8 w9 w8 w9 w8"])  # B I scores -0.5, and B I I I I scores 1
    assert short["entities"] == [] and [each["text"] for each in long["entities"]] == ["w8 w9 w8 w9 w8"]


def test_token_dropout_masks_its_share_of_the_words_in_training_alone():
    rows = [{"tokens": [f"w{i}"] * 20, "tags": ["B-x", "O"] * 10} for i in range(10, 90)]
    seen = {True: [], False: []}

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            embeddings = model.get_input_embeddings()
            embeddings.register_forward_pre_hook(lambda _, ids: seen[model.training].extend(ids[0].flatten().tolist()))

    pcg.finetune("base", train_dataset=rows, max_steps=6, token_dropout=0.2, callbacks=[Watch()])
    words = [i for i in seen[True] if i > 3]
    assert words.count(4) / len(words) == pytest.approx(0.2, abs=0.02) and len(words) == 20 * seen[True].count(2)
    assert seen[False] and 4 not in seen[False]


@pytest.mark.parametrize("several", [False, True])
def test_a_label_that_only_the_validation_set_has_is_a_counted_miss(several):
    def label(kind):
        return ["abc"[kind]] if several else "abc"[kind]

    options = {"train_dataset": records([0, 1] * 30, label), "eval_dataset": records([0, 1, 2] * 4, label, 1)}
    options["problem_type"] = "multi_label_classification" if several else None
    result = pcg.finetune("base", **options, max_steps=40, learning_rate=0.01)
    assert result["labels"] == ["a", "b"] and result["eval_accuracy"] == pytest.approx(2 / 3)
    assert result["by_label"]["c"] == {"precision": 0, "recall": 0, "f1": 0, "support": 4}
    assert any("4 examples have a label that the model lacks" in each for each in result["warnings"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metric_for_best_model": "f1"}, "measures only loss, accuracy, macro_f1"),
        ({"standardize_labels": True}, "needs a regression"),
        ({"class_balance": 2}, "0 to 1"),
        ({"early_stopping_patience": 2}, "needs load_best_model_at_end"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_before_training(options, cause):
    with pytest.raises(pcg.UsageError, match=cause):
        pcg.finetune("base", train_dataset=noisy(40, 0), callbacks=[Interrupt(0)], **options)


def test_the_help_shows_dropout_and_the_sequence_length(cli):
    with pytest.raises(SystemExit):
        cli.text("finetune", "--help")
    assert {"--dropout", "--max_seq_length"} <= set(cli.capture.readouterr().out.split())


def test_examples_hold_no_place_for_each_label_and_labels_have_a_limit():
    rows = [{"text": f"w5 {i}", "label": [f"l{i}", "l0"]} for i in range(10_001)]
    with pytest.raises(pcg.UsageError, match="10,001 labels, and the limit is 10,000"):
        pcg.finetune("base", train_dataset=rows, dry_run=True)
    tracemalloc.start()
    pcg.finetune("base", train_dataset=rows[:4000], dry_run=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 * 4
