import warnings
from itertools import combinations

import numpy as np
import pytest
import torch
from annotations import SCHEMES, scheme_tags
from helpers import shared_data
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import pearsonr, spearmanr
from seqeval.metrics import classification_report
from seqeval.scheme import BILOU, IOB1, IOB2, IOBES, Entities
from sklearn.metrics import accuracy_score, f1_score, precision_recall_fscore_support

from hf_pcgmlm.readers.labelled.tags import describe_scheme, followed_scheme
from hf_pcgmlm.tasks import task_named
from hf_pcgmlm.tasks.token_classification import TokenClassification
from pcgmlm_runtime.decoding import TagDecoder
from pcgmlm_runtime.tags import entities, marks_entities

TAGS = ["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("x", "y-z"))]


def outcomes_of(task, found, true, names):
    """What a model that answers `found` scores. A tagger's or a single label's answers are ids, and others are rows."""
    if task.name == "regression":
        logits, labels = torch.tensor(found).double(), list(true)
    elif task.name == "multi_label_classification":
        logits, labels = torch.tensor(found) - 0.5, [np.flatnonzero(row).tolist() for row in true]
    else:
        logits, labels = [torch.eye(len(names))[each] for each in found], list(true)
    return task.outcomes(logits, [{"labels": each} for each in labels], names)


def assert_scored_as_seqeval_does(found, true, names):
    logits = [torch.eye(len(names))[[0, *map(names.index, tags)]] for tags in found]
    sequences = [{"labels": [-100, *map(names.index, tags)]} for tags in true]
    task = TokenClassification(names)
    outcomes = task.outcomes(logits, sequences, names)
    metrics, table = task.metrics(outcomes), task.by_label(outcomes, names)
    with warnings.catch_warnings(action="ignore"):
        expected = classification_report(true, found, output_dict=True, zero_division=0)
    assert list(metrics)[:3] == ["entity_precision", "entity_recall", "entity_f1"]
    assert list(metrics.values())[:3] == pytest.approx(list(expected["micro avg"].values())[:3])
    assert {kind: list(row.values()) for kind, row in table.items()} == {
        kind: pytest.approx(list(row.values())) for kind, row in expected.items() if " avg" not in kind
    }


@given(st.lists(st.lists(st.tuples(*[st.sampled_from(TAGS)] * 2), min_size=1, max_size=9), max_size=5))
def test_ill_formed_tags_are_scored_as_seqeval_does(sentences):
    found, true = ([["B-x"], *([pair[side] for pair in sentence] for sentence in sentences)] for side in (0, 1))
    assert_scored_as_seqeval_does(found, true, TAGS)


def test_ncbi_disease_is_scored_as_seqeval_does():
    blocks = shared_data("ncbi-disease-dev.tsv").read_text().strip().split("\n\n")
    true, rng = [[line.split("\t")[-1] for line in block.splitlines()] for block in blocks], np.random.default_rng(0)
    names = sorted({tag for tags in true for tag in tags})
    found = [[names[rng.integers(len(names))] if rng.random() < 0.05 else tag for tag in tags] for tags in true]
    assert_scored_as_seqeval_does(found, true, names)


def test_the_correlations_are_scipys():
    found, true = np.random.default_rng(0).integers(0, 3, (2, 200)).tolist()
    task = task_named("regression")
    metrics = task.metrics(outcomes_of(task, found, true, []))
    expected = pearsonr(found, true).statistic, spearmanr(found, true).statistic
    assert (metrics["pearson"], metrics["spearman"]) == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_the_figures_of_each_label_and_their_means_are_scikit_learns(kind):
    sides = np.random.default_rng(0).integers(0, 3, (2, 200, 3))
    found, true = (sides[..., 0] if kind == "single" else sides // 2).tolist()
    task, names = task_named(f"{kind}_label_classification"), ["a", "b", "c"]
    outcomes = outcomes_of(task, found, true, names)
    table = np.array([list(row.values()) for row in task.by_label(outcomes, names).values()])
    assert table == pytest.approx(np.array(precision_recall_fscore_support(true, found)).T)
    expected = {f"{mean}_f1": f1_score(true, found, average=mean) for mean in ("micro", "macro")}
    expected |= dict.fromkeys(["accuracy", "exact_match"], accuracy_score(true, found))
    assert task.metrics(outcomes) == pytest.approx({name: expected[name] for name in task.metric_names})


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("length", [1, 2, 4])
def test_decoding_finds_the_best_of_all_the_tag_sequences_that_entities_can_have(scheme, length):
    def all_chunks(start):
        yield []
        for first, last in combinations(range(start, length + 1), 2):
            yield from ([(kind, first, last), *rest] for kind in "xy" for rest in all_chunks(last))

    legal = [scheme_tags(chunks, length, scheme) for chunks in all_chunks(0)]
    examples = [scheme_tags([(kind, 0, 3), (kind, 3, 4)], 5, scheme) for kind in "xy"]
    names = sorted({tag for tags in examples for tag in tags})
    paths, decode = np.array([[names.index(tag) for tag in tags] for tags in legal]), TagDecoder(names, scheme)
    for logits in np.random.default_rng(0).normal(size=(40, length, len(names))):
        assert decode(logits).tolist() == paths[logits[np.arange(length), paths].sum(1).argmax()].tolist()


def test_data_that_breaks_its_schemes_rules_is_not_held_to_them():
    kept, broken = ["B-x", "I-x", "O"], ["O", "I-x", "O"]
    assert followed_scheme([kept] * 200 + [broken]) == "BIO" and followed_scheme([kept] * 20 + [broken]) is None


@pytest.mark.parametrize("scheme", SCHEMES)
@given(st.lists(st.tuples(st.sampled_from(["O", "x", "y-z"]), st.integers(1, 4)), max_size=6))
def test_each_tag_scheme_is_recognized_and_decoded_as_seqeval_does_where_it_knows_it(scheme, runs):
    runs = [("x", 3), ("O", 1), ("x", 1), ("O", 1)] * 7 + runs
    ends = np.cumsum([length for _, length in runs]).tolist()
    chunks = [(kind, end - length, end) for (kind, length), end in zip(runs, ends, strict=True) if kind != "O"]
    tags = scheme_tags(chunks, ends[-1], scheme)
    assert list(entities(tags)) == chunks and describe_scheme([tags]) == scheme
    if known := {"BIO": IOB2, "IOB1": IOB1, "BIOES": IOBES, "BILOU": BILOU}.get(scheme):
        assert [(each.tag, each.start, each.end) for each in Entities([tags], known).entities[0]] == chunks


def test_classes_and_parts_of_speech_are_no_entities():
    assert not any(map(marks_entities, (["S", "M", "L"], ["NOUN", "O"], ["O"], ["B-x", "L-x", "E-x"], ["b", "i"])))
    assert all(map(marks_entities, (["B", "M", "E", "S"], ["b-per", "i-per", "o"], ["B_PER", "O"], ["I", "O"])))


MANY = np.array([[1, 0], [1, 1], [1, 0], [0, 1]])
TAGGED = [[0, 0, 1, 2, 0, 0, 0]]


@pytest.mark.parametrize(
    ("task", "predictions", "labels", "warning"),
    [
        ("single_label_classification", [1, 1, 1, 1], [0, 1, 1, 2], "predicts 'B-x' for everything"),
        ("single_label_classification", [0, 0, 1, 1], [0, 1, 0, 1], "50.0%, hardly better than the 50.0%"),
        ("single_label_classification", [0, 1, 1, 1], [0, 1, 1, 2], None),
        ("single_label_classification", [1, 1], [1, 1], None),
        ("single_label_classification", [0] * 16 + [1] * 4, [0] * 19 + [1], None),  # less accurate than a constant
        ("multi_label_classification", MANY * 0, MANY, "predicts no label for everything"),
        ("multi_label_classification", MANY[::-1] * [0, 1], MANY, "guessing would find 1"),
        ("multi_label_classification", MANY * [1, 0], MANY, None),
        ("regression", [2.0, 2.0, 2.0], [1.0, 2.0, 3.0], "always predicting the mean"),
        ("regression", [1.5, 2.0, 2.5], [1.0, 2.0, 3.0], None),
        ("token_classification", [[0] * 7], TAGGED, "predicts 'O' for everything"),
        ("token_classification", [[1, 0, 0, 0, 0, 0, 0]], TAGGED, "its entity F1 is 0.0"),
        ("token_classification", TAGGED + [[0] * 7] * 160, TAGGED * 161, "its entity F1 is 1.2"),
        ("token_classification", [[1, 1, 1, 2, 1, 0, 0]], TAGGED, None),
    ],
)
def test_only_a_model_that_does_not_beat_guessing_is_warned_of(task, predictions, labels, warning):
    task, names = task_named(task), ["O", "B-x", "I-x"]
    found = task.learning_warnings(outcomes_of(task, predictions, labels, names), names)
    assert [warning in each and "--learning_rate" in each for each in found] == [True] * (warning is not None)
