"""A classifier from a few labels, from the classes' names, or from probabilities."""

import json
import math
import random
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from helpers import make_tokenizer, small_model
from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegression
from test_distill import in_its_own_folder, models, records, texts  # noqa: F401

import hf_pcgmlm
from hf_pcgmlm import UsageError, distill, finetune, predict
from hf_pcgmlm.commands.distill import command as stages
from hf_pcgmlm.commands.distill.fitting import frozen_teacher, self_train
from hf_pcgmlm.finetuning.probe import Probe, head_inputs, use_mean_pooling
from hf_pcgmlm.model.checkpoint import Checkpoint
from hf_pcgmlm.options.classifiers import DistillOptions
from hf_pcgmlm.readers.labelled.labels import read_class_names
from hf_pcgmlm.tasks.losses import CrossEntropy

TOPICS = {"w10": range(10, 20), "w20": range(20, 30), "w30": range(30, 40)}  # a class's name is one of its words
QUICK = {"num_layers": 1, "max_steps": 30, "budget": "2m"}


def about_topics(count, seed):
    rng = random.Random(seed)
    names = [list(TOPICS)[i % 3] for i in range(count)]
    words = ([*rng.sample(TOPICS[name], 3), *rng.sample(range(40, 60), 3)] for name in names)
    return [{"text": " ".join(f"w{i}" for i in each), "label": name} for each, name in zip(words, names, strict=True)]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Each topic's words have like embeddings. Its first token knows nothing of the others."""
    folder, encoder = tmp_path_factory.mktemp("embedder"), small_model(hf_pcgmlm.PCGBertModel)
    embeddings = encoder.get_input_embeddings().weight.data
    for ids in TOPICS.values():
        embeddings[list(ids)] = embeddings[ids[0]] + 0.5 * embeddings[list(ids)]
    for layer in encoder.encoder.layer:
        layer.attention.output.dense.weight.data.zero_()
    encoder.save_pretrained(folder / "encoder")
    make_tokenizer().save_pretrained(folder / "encoder")
    SentenceTransformer(str(folder / "encoder")).save(str(folder / "model"))
    return folder / "model"


def test_the_probe_is_scikit_learns_logistic_regression():
    vectors = torch.randn(90, 5, generator=torch.Generator().manual_seed(0))
    labels = (vectors[:, :3] + vectors[:, 2:]).argmax(1)
    probe = Probe(CrossEntropy(), vectors, 1.0).fit(vectors, torch.eye(3)[labels])
    scaled = ((vectors - probe.mean) / probe.scale).numpy()
    expected = LogisticRegression(tol=1e-8).fit(scaled, labels).predict_proba(scaled)
    np.testing.assert_allclose(probe.logits(vectors).softmax(1), expected, atol=2e-3)


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert"])
def test_a_head_with_mean_pooling_reads_the_mean_of_the_tokens(kind):
    torch.manual_seed(0)
    tok, shape = make_tokenizer(), {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tok), pad_token_id=0, intermediate_size=8, **shape)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    sequences = [tok(each["text"] + " w5" * i) for i, each in enumerate(about_topics(3, 0))]
    with torch.no_grad():
        means = torch.cat([model.base_model(torch.tensor([x["input_ids"]]))[0].mean(1) for x in sequences])
        expected = (
            model.head(means) if kind == "modernbert" else (torch.nn.functional.layer_norm(means, [32]) / 4).tanh()
        )
    use_mean_pooling(model)
    torch.testing.assert_close(head_inputs(model, tok, sequences), expected, atol=0.03, rtol=0)


def test_finetune_starts_as_a_probe_on_an_embedders_own_pooling_and_transformers_agrees(embedder):
    data = {"train_dataset": about_topics(15, 0), "test_dataset": about_topics(60, 1)}
    options = {**data, "max_steps": 1, "learning_rate": 1e-9}
    result = finetune(embedder, **options)
    assert result["test_accuracy"] > 0.95 and result["train_examples"] == 15 and "eval_accuracy" not in result
    assert finetune(embedder, **options, linear_probe=False, output_dir="other")["test_accuracy"] < 0.6
    new = [each["text"] for each in about_topics(6, 2)]
    plain = transformers.pipeline("text-classification", "finetuned")(new)
    assert [x["score"] for x in predict("finetuned", new)] == pytest.approx([x["score"] for x in plain], abs=1e-4)


@pytest.mark.parametrize(("examples", "epochs"), [(30, 50), (300, 18), (20_000, 5)])
def test_an_embedder_gets_a_gentler_run_only_where_a_usual_one_is_long(embedder, examples, epochs):
    def plan(**options):
        data = {"train_dataset": about_topics(examples, 0), "validation_split_percentage": 0}
        return finetune(embedder, **data, **options, dry_run=True)["plan"]

    own, usual = plan(), plan(linear_probe=False)
    assert own["steps"] == epochs * math.ceil(examples / 32)
    share = own["steps"] / usual["steps"]
    assert own["learning_rate"] == pytest.approx(usual["learning_rate"] * math.sqrt(share), rel=0.05)
    assert plan(num_train_epochs=40)["learning_rate"] == plan(max_steps=99)["learning_rate"] == usual["learning_rate"]


@pytest.mark.parametrize("texts_of_no_class", [0, 1000])
def test_self_training_finds_the_clusters_that_one_example_each_misses(texts_of_no_class):
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([0] * 400 + [1] * 100 + [2] * 40)
    points = torch.eye(3, 20)[labels] + 0.3 * torch.randn(len(labels), 20, generator=generator)
    seeds, targets = points[[0, 400, 500]], torch.eye(3)
    probe = Probe(CrossEntropy(), seeds).fit(seeds, targets)
    before = (probe.logits(points).argmax(1) == labels).float().mean()
    others = 0.4 * torch.randn(texts_of_no_class, 20, generator=generator) * (torch.arange(20) >= 3)
    self_train(probe, seeds, targets, torch.cat([points, others]))
    assert (probe.logits(points).argmax(1) == labels).float().mean() > before + 0.03


def test_a_handful_of_texts_for_each_class_leaves_the_head_as_it_is():
    seeds, targets = torch.eye(3, 20), torch.eye(3)
    probe = Probe(CrossEntropy(), seeds).fit(seeds, targets)
    before = probe.logits(seeds)
    self_train(probe, seeds, targets, torch.randn(9, 20, generator=torch.Generator().manual_seed(0)))
    assert torch.equal(probe.logits(seeds), before)


@pytest.mark.parametrize(
    ("count", "is_about_topics", "labels", "stays_frozen"),
    [(30, True, None, True), (30, False, None, False), (9, False, None, True), (30, False, "a,b,c,d", True)],
)
def test_an_embedder_is_finetuned_if_it_does_not_group_enough_examples_by_class(
    embedder, count, is_about_topics, labels, stays_frozen
):
    examples = about_topics(count, 0)
    if not is_about_topics:
        examples = [{"text": each["text"], "label": "abc"[i // 3 % 3]} for i, each in enumerate(examples)]
    Path("few.jsonl").write_text("\n".join(map(json.dumps, examples)))
    options = DistillOptions.of({"train_file": ["few.jsonl"], "labels": labels, "seed": 0})
    assert (frozen_teacher(Checkpoint(str(embedder)), options) is not None) == stays_frozen


@pytest.mark.parametrize("given", ["names", "examples"])
def test_an_embedder_teaches_from_names_or_a_few_examples_and_serves_a_second_student(embedder, given):
    options = {"unlabelled_dataset": [x["text"] for x in about_topics(300, 1)], "test_dataset": about_topics(60, 2)}
    own = {"labels": "w10,w20,w30"} if given == "names" else {"train_dataset": about_topics(6, 0)}
    result = distill(embedder, **options, **own, **QUICK)
    assert result["test_accuracy"] > 0.9 and result["teacher"]["directory"] == "distilled/teacher"
    assert ("TF-IDF" in Path("distilled/README.md").read_text()) == (given == "examples")
    second = distill("distilled/teacher", **options, **QUICK, output_dir="second")
    assert second["teacher"]["scores"] == result["teacher"]["scores"]


@pytest.mark.slow
def test_an_encoder_is_finetuned_first_and_that_continues_after_ctrl_c(models, monkeypatch, caplog):  # noqa: F811
    scored = records("tags", 30, 2)
    options = {"train_dataset": records("tags", 300, 0) + scored, "test_dataset": scored, **QUICK}
    steps = []

    def interrupt(self, args, state, *_, **__):
        steps.append(state.global_step)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(stages.Progress, "on_step_begin", interrupt)
    with pytest.raises(KeyboardInterrupt):
        distill(models("base"), **options)
    assert "Run the same command again" in caplog.text
    result = distill(models("base"), **options)  # without unlabelled text
    assert steps[:6] == [0, 1, 2, 3, 4, 5] and result["test_entity_f1"] > 0.9
    card = Path("distilled/teacher/README.md").read_text()
    assert "30 also in the test data" in card and "scores_test" not in card
    assert not list(Path("distilled").rglob("checkpoint-*"))


def test_an_nli_model_teaches_classes_by_their_descriptions(models):  # noqa: F811
    def pair(text, word):
        return {"text": text, "text_pair": f"{word} .", "label": "entailment" if word == text[:2] else "neutral"}

    pairs = [pair(text, word) for text in texts(90, 0) for word in ("w5", "w6", "w7")]
    nli = finetune(models("base"), train_dataset=pairs, max_steps=300, learning_rate=0.003, output_dir="nli")
    Path("classes.txt").write_text("a: w5 .\nb: w6 .\nc: w7 .\n")
    options = {"unlabelled_dataset": texts(300, 1), "test_dataset": records("classes", 30, 2), **QUICK}
    assert distill(nli, labels="classes.txt", **options)["test_accuracy"] > 0.9
    with pytest.raises(UsageError, match="cannot teach others"):
        distill(models("classes"), labels="x,y", output_dir="other", **options)


def test_classes_come_from_names_or_a_file_with_descriptions():
    assert read_class_names(["card_lost, TopUp"], None) == {"card_lost": "card lost", "TopUp": "Top Up"}
    Path("a.txt").write_bytes("\ufeffbill: Invoices, and so on\r\n\r\nYes, often\tA habit\r\nlogin\r\n".encode())
    assert read_class_names(["a.txt"], None) == {
        "bill": "Invoices, and so on",
        "Yes, often": "A habit",
        "login": "login",
    }
    for bad, message in [("missing.txt", "two or more names, or a file"), ("a,b,a", "'a' twice")]:
        with pytest.raises(UsageError, match=message):
            read_class_names([bad], None)


SOFT = {"w5": [0.7, 0.3, 0.0], "w6": [0.1, 0.6, 0.3], "w7": [0, 1, 0]}  # no text's likeliest class is c
FORMS = {
    "object": lambda values: {"label": dict(zip("abc", values, strict=True))},
    "list": lambda values: {"label": values},
    "columns": lambda values: dict(zip("abc", values, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_probabilities_are_learnt_as_they_are(models, form):  # noqa: F811
    train = [{"text": text, **FORMS[form](SOFT[text[:2]])} for text in texts(90, 0)]
    options = {"max_steps": 60, "learning_rate": 0.003, "class_balance": 0.0, "dropout": 0.0}
    finetune(models("base"), train_dataset=train, labels="a,b,c" if form == "list" else None, **options)
    for answer in predict("finetuned", texts(3, 1), all_scores=True):
        assert [answer["scores"][name] for name in "abc"] == pytest.approx(SOFT[answer["text"][:2]], abs=0.08)


def test_probabilities_that_add_up_to_more_than_one_are_several_labels(models):  # noqa: F811
    train = [{"text": text, "label": {"a": 0.9, "b": 0.8 if text < "w6" else 0.1}} for text in texts(30, 0)]
    result = finetune(models("base"), train_dataset=train, dry_run=True)
    assert (result["problem_type"], result["label_counts"]) == ("multi_label_classification", {"a": 30, "b": 10})


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ([0.2, 0.8], {}, "item 0: a list of probabilities names no class; give their names with --labels"),
        ([0.2, 0.8], {"labels": "a,b,c"}, "there are 2 probabilities for the 3 classes"),
        ({"a": 0.2, "b": 0.1}, {}, "add up to 0.3; if a text may have no label or several"),
        ({"a": 20, "b": 80}, {}, "the probability of 'a' must be 0 to 1"),
    ],
)
def test_probabilities_that_are_ambiguous_are_refused(models, label, options, message):  # noqa: F811
    with pytest.raises(UsageError, match=message):
        finetune(models("base"), train_dataset=[{"text": x, "label": label} for x in texts(9, 0)], **options)


def test_a_model_that_loses_to_tf_idf_is_told_so_and_the_test_set_comes_first(cli, models):  # noqa: F811
    rng = random.Random(0)
    for name, count in {"train": 60, "dev": 30, "test": 90}.items():
        rows = records("classes", count, rng.random())  # the model knows none of the words that tell c from b
        rows = [{**x, "text": x["text"].replace("w6", "apple").replace("w7", "lemon")} for x in rows]
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = ["--train_file", "train.jsonl", "--validation_file", "dev.jsonl", "--test_file", "test.jsonl"]
    out = cli.text("finetune", models("classes"), *files, "--max_steps", 20, "--learning_rate", 0.002)
    assert out.startswith("test accuracy") and "does not beat TF-IDF with logistic regression" in out
    for text in out, Path("finetuned/README.md").read_text():
        assert "on the same examples" in text and "accuracy on the test set 1.00," in text
    table = cli.text("compare", models("classes"), *files, "--max_steps", 1, "--seeds", 1, "--no_control")
    assert any(line.startswith("TF-IDF") and line.split()[-1] == "100.0" for line in table.splitlines())


def test_a_bad_cell_among_probabilities_is_named_and_its_class_is_not_dropped(models):  # noqa: F811
    Path("a.csv").write_text("text,a,b,rare\n" + "w5 w6,0.9,0.09,0.01\nw7 w8,0.2,0.79,0.01\n" * 5 + "w9,0.5,0.49,n/a\n")
    with pytest.raises(UsageError, match="line 12: expected 0, 1 or a probability"):
        finetune(models("base"), train_file="a.csv", dry_run=True)
    with pytest.raises(UsageError, match="the probability of 'c' must be 0 to 1, not None"):
        finetune(models("base"), train_dataset=[{"text": "w5", "label": {"a": 0.5, "b": 0.5, "c": None}}])
