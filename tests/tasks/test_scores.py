import warnings

import numpy as np
import pytest
from helpers import shared_data
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr
from seqeval.metrics import classification_report
from sklearn.metrics import precision_recall_fscore_support

from hf_pcgmlm.tasks import task_named

TAGS = ["O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("x", "y-z"))]


def assert_scored_as_seqeval_does(found, true, names, length=10**6):
    """A sentence of more than `length` words continues in another sequence."""
    pieces = [
        (at, f[at : at + length], t[at : at + length])
        for f, t in zip(found, true, strict=True)
        for at in range(0, len(t), length)
    ]
    width = max(len(t) for _, _, t in pieces)
    sides = (
        np.array([[*map(names.index, p[side]), *[-100] * (width - len(p[side]))] for p in pieces]) for side in (1, 2)
    )
    metrics, table = task_named("token_classification").score(
        *sides, [{"continued": 1} if p[0] else {} for p in pieces], names
    )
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
