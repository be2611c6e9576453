import warnings

import numpy as np
import pytest
from annotations import SCHEMES, scheme_tags
from helpers import shared_data
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from seqeval.metrics import classification_report
from seqeval.metrics.sequence_labeling import get_entities
from seqeval.scheme import BILOU, IOB1, IOB2, IOBES, Entities
from sklearn.metrics import precision_recall_fscore_support

from hf_pcgmlm.data.labelled.tags import describe_scheme, entities, marks_entities
from hf_pcgmlm.tasks import task_named

TAGS = ["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("x", "y-z"))]


def assert_scored_as_seqeval_does(found, true, names, length=10**6):
    """A sentence of more than `length` words continues in another sequence."""
    pieces = [
        (number, f[at : at + length], t[at : at + length])
        for number, (f, t) in enumerate(zip(found, true, strict=True))
        for at in range(0, len(t), length)
    ]
    width = max(len(t) for _, _, t in pieces)
    sides = (
        np.array([[*map(names.index, p[side]), *[-100] * (width - len(p[side]))] for p in pieces]) for side in (1, 2)
    )
    task, arguments = task_named("token_classification"), (*sides, [{"sentence": p[0]} for p in pieces], names)
    metrics, table = task.score(*arguments)
    statistics = task.statistics(*arguments)
    assert statistics[:, 1:].tolist() == [
        [len(get_entities(f)), len(get_entities(t))] for f, t in zip(found, true, strict=True)
    ]
    assert task.headline_score(statistics) == metrics["entity_f1"]
    with warnings.catch_warnings(action="ignore"):
        expected = classification_report(true, found, output_dict=True, zero_division=0)
    assert list(metrics)[:3] == ["entity_precision", "entity_recall", "entity_f1"]
    assert list(metrics.values())[:3] == pytest.approx(list(expected["micro avg"].values())[:3])
    assert {kind: list(row.values()) for kind, row in table.items()} == {
        kind: pytest.approx(list(row.values())) for kind, row in expected.items() if " avg" not in kind
    }


@given(
    st.lists(st.lists(st.tuples(*[st.sampled_from(TAGS)] * 2), min_size=1, max_size=9), max_size=5), st.integers(2, 9)
)
def test_ill_formed_tags_are_scored_as_seqeval_does(sentences, length):
    found, true = ([["B-x"], *([pair[side] for pair in sentence] for sentence in sentences)] for side in (0, 1))
    assert_scored_as_seqeval_does(found, true, TAGS, length)


def test_ncbi_disease_is_scored_as_seqeval_does():
    blocks = shared_data("ncbi-disease-dev.tsv").read_text().strip().split("\n\n")
    true, rng = [[line.split("\t")[-1] for line in block.splitlines()] for block in blocks], np.random.default_rng(0)
    names = sorted({tag for tags in true for tag in tags})
    found = [[names[rng.integers(len(names))] if rng.random() < 0.05 else tag for tag in tags] for tags in true]
    assert_scored_as_seqeval_does(found, true, names)


def test_spearman_and_the_figures_of_each_label_are_scipys_and_scikit_learns():
    found, true = np.random.default_rng(0).integers(0, 3, (2, 200, 3))
    spearman = task_named("regression").score(found[:, 0], true[:, 0], [], [])[0]["spearman"]
    assert spearman == pytest.approx(spearmanr(found[:, 0], true[:, 0]).statistic)
    for task, sides in {"single": (found[:, 0], true[:, 0]), "multi": (found // 2, true // 2)}.items():
        metrics, table = task_named(f"{task}_label_classification").score(*sides, [], ["a", "b", "c"])
        expected = np.array(precision_recall_fscore_support(*sides[::-1])).T
        assert np.array([list(row.values()) for row in table.values()]) == pytest.approx(expected)
    assert metrics["exact_match"] == metrics["accuracy"]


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
TAGGED = np.array([[0, 0, 1, 2, 0, 0, 0, -100]])


@pytest.mark.parametrize(
    ("task", "predictions", "labels", "warning"),
    [
        ("single_label_classification", [1, 1, 1, 1], [0, 1, 1, 2], "predicts 'B-x' for everything"),
        ("single_label_classification", [0, 0, 1, 1], [0, 1, 1, 2], "50.0%, no better than the 50.0%"),
        ("single_label_classification", [0, 1, 1, 1], [0, 1, 1, 2], None),
        ("single_label_classification", [1, 1], [1, 1], None),
        ("multi_label_classification", MANY * 0, MANY, "predicts no label for everything"),
        ("multi_label_classification", MANY[::-1] * [0, 1], MANY, "no better than the 0.667"),
        ("multi_label_classification", MANY * [1, 0], MANY, None),
        ("regression", [2.0, 2.0, 2.0], [1.0, 2.0, 3.0], "always predicting the mean"),
        ("regression", [1.5, 2.0, 2.5], [1.0, 2.0, 3.0], None),
        ("token_classification", TAGGED * 0, TAGGED, "predicts 'O' for everything"),
        ("token_classification", [[1, 0, 0, 0, 0, 0, 0, 0]], TAGGED, "no word of any entity"),
        ("token_classification", [[1, 1, 1, 2, 1, 0, 0, 0]], TAGGED, None),
    ],
)
def test_only_a_model_that_does_not_beat_a_constant_answer_is_warned_of(task, predictions, labels, warning):
    found = task_named(task).learning_warnings(np.array(predictions), np.array(labels), ["O", "B-x", "I-x"])
    assert [warning in each and "--learning_rate" in each for each in found] == [True] * (warning is not None)
