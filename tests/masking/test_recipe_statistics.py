"""Mask rates and span lengths on real English."""

import itertools

import numpy as np
import pytest
from scipy.stats import chisquare

from hf_pcgmlm import PCGMLMCollator, PCGSpanCorruptionCollator
from hf_pcgmlm.data.corpus.passages import BuiltinPart
from hf_pcgmlm.data.tokenizing.kinds import train_wordpiece
from hf_pcgmlm.readers.documents import ReadCounts, read_documents

GEOMETRIC = 0.8 ** np.arange(10) / (0.8 ** np.arange(10)).sum()


@pytest.fixture(scope="module")
def english():
    texts = list(read_documents([BuiltinPart()], None, ReadCounts()))
    tok = train_wordpiece(texts, 1000, True, sentinels=30)
    tok.eos_token = "[SEP]"
    ids = tok(" ".join(texts), add_special_tokens=False, verbose=False)["input_ids"]
    starts = np.array([not token.startswith("##") for token in tok.convert_ids_to_tokens(range(len(tok)))])
    return tok, np.array([i for i in ids if i != tok.unk_token_id]), starts


def masked(english, length, **recipe):
    tok, ids, starts = english
    rows = np.tile(ids[: len(ids) // length * length].reshape(-1, length), (6, 1))
    batch = PCGMLMCollator(tok, seed=0, return_tensors="np", **recipe)(list(rows))
    first = starts[rows]
    first[:, 0] = True
    return rows, batch["input_ids"], batch["labels"] != -100, first


@pytest.mark.parametrize("p", [0.15, 0.4])
@pytest.mark.parametrize("length", [20, 200])
@pytest.mark.parametrize("recipe", [{}, {"whole_word_mask": True}, {"span_mask": True}, {"exact_count": True}], ids=str)
def test_the_mask_rate_is_unbiased_overall_and_at_each_position(english, recipe, length, p):
    selected = masked(english, length, mlm_probability=p, **recipe)[2]
    by_row = selected.mean(1)
    assert abs(by_row.mean() - p) <= 4 * by_row.std() / len(by_row) ** 0.5 + 1e-12
    assert np.abs(selected.mean(0) - p).max() < 4.5 * (p * (1 - p) / len(selected)) ** 0.5


def test_whole_words_keep_80_10_10(english):
    rows, shown, selected, first = masked(english, 200, whole_word_mask=True)
    shown, original, chance = shown[selected & first], rows[selected & first], 0.1 / 1000
    counts = [(shown == 4).sum(), (shown == original).sum(), ((shown != 4) & (shown != original)).sum()]
    assert chisquare(counts, np.array([0.8 + chance, 0.1 + chance, 0.1 - 2 * chance]) * len(shown)).pvalue > 1e-3


def test_spans_are_geometric_with_one_decision_each_and_stay_near_the_budget(english):
    _, shown, selected, first = masked(english, 200, span_mask=True, random_replace_prob=0.0)
    lengths, hidden = [], []
    for row, flags, words in zip(shown, selected, first, strict=True):
        states = (flags * (1 + (row == 4)))[words]  # for each word: 0 not selected, 1 in view, 2 masked
        assert abs((states > 0).sum() - 0.15 * len(states)) < 10
        for inside, run in itertools.groupby(np.roll(states, -states.argmin()), bool):  # spans wrap around
            if inside:
                run = list(run)
                assert len(set(run)) == 1
                lengths.append(len(run))
                hidden.append(run[0] == 2)
    assert chisquare(np.bincount(lengths)[1:], GEOMETRIC * len(lengths)).pvalue > 1e-3
    assert np.mean(lengths) == pytest.approx(3.8, abs=0.06)
    assert abs(np.mean(hidden) - 0.8) < 4 * (0.16 / len(hidden)) ** 0.5


def test_t5_removes_15_percent_in_spans_of_three(english):
    tok, ids, _ = english
    rows = ids[: len(ids) // 200 * 200].reshape(-1, 200)
    labels = PCGSpanCorruptionCollator(tok, seed=0, return_tensors="np")(list(rows))["labels"]
    assert labels.shape[1] == 30 + 10 + 1
    lengths = np.concatenate([np.diff(np.flatnonzero(np.isin(row, tok.all_special_ids))) - 1 for row in labels])
    longer = np.cumprod(
        [1.0, *((21 - k) / (30 - k) for k in range(1, 8))]
    )  # P(length > k) in a uniform split of 30 into 10
    expected = np.append(-np.diff(longer), longer[-1]) * len(lengths)
    assert lengths.mean() == 3 and chisquare(np.bincount(np.minimum(lengths, 8))[1:], expected).pvalue > 1e-3
