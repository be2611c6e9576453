import numpy as np
import oracle
import pytest
from helpers import SPECIALS, make_tokenizer
from scipy.stats import chisquare
from transformers import AddedToken

from hf_pcgmlm import PCG32, apply_mlm_mask, mlm_batch, mlm_mask, special_ids, whole_word_spans


class Scripted:
    """Gives its draws in order, and fails on any other."""

    def __init__(self, *draws):
        self.draws = list(draws)

    def uniform(self):
        assert isinstance(self.draws[0], float)
        return self.draws.pop(0)

    def below(self, n):
        assert n == 40 and isinstance(self.draws[0], int)
        return self.draws.pop(0)


def test_the_worked_example_takes_exactly_its_draws():
    ids, rng = np.array([2, 5, 6, 7, 3, 0]), Scripted(0.05, 0.5, 0.9, 0.1, 0.85, 9)
    inputs, labels = mlm_mask(ids, np.isin(ids, [2, 3, 0]), 4, 40, 0.15, rng)
    assert (inputs.tolist(), labels.tolist()) == ([2, 4, 6, 9, 3, 0], [-100, 5, -100, 7, -100, -100])
    assert rng.draws == [] and ids.tolist() == [2, 5, 6, 7, 3, 0]


def test_each_threshold_belongs_to_the_branch_above_it():
    inputs, labels = mlm_mask([5, 6, 7], [0, 0, 0], 4, 40, 0.15, Scripted(0.15, 0.0, 0.8, 9, 0.0, 0.9))
    assert (inputs.tolist(), labels.tolist()) == ([5, 9, 7], [-100, 6, 7])


@pytest.mark.parametrize("p", [0, 0.15, 1])
@pytest.mark.parametrize("shape", [(9, 50), (2, 3, 17), (0, 4), ()])
def test_a_batch_equals_the_plain_loop_and_leaves_its_state(p, shape):
    ids = np.random.default_rng(0).integers(0, 40, shape, np.int32).T  # C order is by index, not by memory
    ours, plain = PCG32(11), oracle.Pcg(11)
    inputs, labels = mlm_mask(ids, ids < 5, 4, 40, p, ours)
    expected = oracle.mask_row(ids.ravel().tolist(), SPECIALS, plain, 4, 40, mlm_probability=p)
    assert (inputs.ravel().tolist(), labels.ravel().tolist()) == expected
    assert inputs.shape == labels.shape == ids.shape and inputs.dtype == labels.dtype == np.int64
    assert ours.state == plain.state


@pytest.mark.parametrize("seed", range(5))
def test_a_mask_rate_next_to_the_drawn_uniform_is_compared_in_full(seed):
    u = oracle.Pcg(seed).uniform()
    labels = [mlm_mask([5], [0], 4, 40, p, PCG32(seed))[1].item() for p in (np.nextafter(u, 0), u, np.nextafter(u, 1))]
    assert labels == [-100, -100, 5]


def test_a_subclass_of_the_generator_keeps_its_own_draws():
    class Always(PCG32):
        def uniform(self):
            return 0.0

    assert mlm_mask([5, 6], [0, 0], 4, 40, 0.01, Always(0))[0].tolist() == [4, 4]


def test_the_shares_are_15_and_80_10_10():
    n, vocab = 400_000, 40
    inputs, labels = mlm_mask(np.full(n, 7), np.zeros(n), 4, vocab, 0.15, PCG32(0))
    shown = inputs[labels != -100]
    assert abs(len(shown) - 0.15 * n) < 4 * (n * 0.15 * 0.85) ** 0.5
    expected = np.full(vocab, 0.1 / vocab)
    expected[[4, 7]] += 0.8, 0.1
    assert chisquare(np.bincount(shown), expected * len(shown)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": [1.0, 2.0]}, "integers"),
        ({"special_mask": [0]}, "shapes"),
        ({"p": 1.5}, "1.5"),
        ({"p": float("nan")}, "nan"),
        ({"mask_id": 40}, "mask_id"),
        ({"mask_id": -1}, "mask_id"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        mlm_mask(
            **{"ids": [5, 6], "special_mask": [0, 0], "mask_id": 4, "vocab": 40, "p": 0.1, "rng": PCG32(0), **change}
        )


def test_supplied_decisions_are_applied():
    ids = np.array([[5, 6, 7, 8]], np.int32)
    result = apply_mlm_mask(ids, [[1, 1, 1, 0]], [[0.79, 0.8, 0.9, 0.0]], [[20, 21, 22, 23]])
    assert {k: v.tolist() for k, v in result.items()} == {"masked_ids": [[103, 21, 7, 8]], "labels": [[5, 6, 7, -100]]}
    assert all(v.dtype == np.int64 for v in result.values()) and ids.tolist() == [[5, 6, 7, 8]]


def test_whole_word_spans():
    assert whole_word_spans(["##a", "un", "##believ", "##able", ",", "ok"]) == [(0, 1), (1, 4), (4, 5), (5, 6)]
    assert whole_word_spans([]) == []


def test_special_ids_include_added_ones_without_a_role():
    tok = make_tokenizer()
    tok.add_tokens(["plain", AddedToken("<new>", special=True)])
    assert special_ids(tok) == [0, 1, 2, 3, 4, 121]


def test_mlm_batch_adds_special_tokens_cuts_and_pads(tok):
    batch = mlm_batch(tok, ["w5 w6 w7 w8 w9", "w10 unknown"], 5, 0.6, PCG32(3))
    expected = oracle.mask_row([2, 5, 6, 7, 3, 2, 10, 1, 3, 0], SPECIALS, oracle.Pcg(3), 4, 120, mlm_probability=0.6)
    assert (batch["input_ids"].ravel().tolist(), batch["labels"].ravel().tolist()) == expected
    assert batch["attention_mask"].tolist() == [[1] * 5, [1, 1, 1, 1, 0]] and not batch["token_type_ids"].any()
    assert mlm_batch(tok, ["w5 w6"], 2, 0.5, PCG32(0))["input_ids"].tolist() == [[2, 3]]


def test_mlm_batch_refuses_a_short_max_len_and_missing_special_tokens(tok):
    with pytest.raises(ValueError, match="max_len"):
        mlm_batch(tok, ["w5"], 1, 0.15, PCG32(0))
    for role in ("pad", "mask"):
        lacking = make_tokenizer()
        setattr(lacking, f"{role}_token", None)
        with pytest.raises(ValueError, match=role):
            mlm_batch(lacking, ["w5"], 8, 0.15, PCG32(0))
