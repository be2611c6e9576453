import copy
import pickle
import warnings

import numpy as np
import oracle
import pytest
import torch
from helpers import MASK, SPECIALS, VOCAB, make_rows, make_tokenizer, real_rows
from tokenizers import Tokenizer, models
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast, set_seed

from hf_pcgmlm import PCGMLMCollator

ROWS = make_rows(8)


def keyed(tok, epoch=1, **options):
    collator = PCGMLMCollator(tok, **{"seed": 42, "mlm_probability": 0.5, **options})
    collator.set_epoch(epoch)
    return collator


def masks(batch):
    return list(zip(real_rows(batch), real_rows(batch, "labels"), strict=True))


def test_stream_mode_runs_one_generator_on_from_batch_to_batch(tok):
    collator, plain = PCGMLMCollator(tok, seed=7), oracle.Pcg(7)
    for _ in range(3):
        assert masks(collator(ROWS)) == [oracle.mask_row(row, SPECIALS, plain, MASK, VOCAB) for row in ROWS]


def test_without_a_seed_it_follows_torch_even_when_seeded_later(tok):
    collator, runs = PCGMLMCollator(tok), []
    for seed in (1, 1, 2):
        set_seed(seed)
        runs.append([masks(collator(ROWS)) for _ in range(2)])
    assert runs[0] == runs[1] != runs[2] and runs[0][0] != runs[0][1]


def test_the_keyed_example():
    with pytest.warns(UserWarning, match="5 of this tokenizer's 40"):
        batch = keyed(make_tokenizer(40))([[2, 5, 6, 7, 8, 9, 10, 11, 3]])
    assert masks(batch) == [([2, 5, 6, 7, 8, 4, 10, 4, 3], [-100] * 4 + [8, 9, -100, 11, -100])]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("multiple", [None, 16])
@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, "dict", "padded", "padded without a mask"])
def test_a_keyed_mask_depends_on_the_sequence_alone(side, multiple, form):
    tok = make_tokenizer(padding_side=side)
    if callable(form):
        examples = [form(row) for row in ROWS]
    elif form == "dict":
        examples = [{"input_ids": row} for row in ROWS]
    else:
        padded = tok.pad({"input_ids": ROWS}, return_attention_mask=form == "padded", return_tensors="pt")
        examples = [{name: column[i] for name, column in padded.items()} for i in range(len(ROWS))]
    before = pickle.dumps([list(map(int, e["input_ids"] if isinstance(e, dict) else e)) for e in examples])
    batch = keyed(tok, pad_to_multiple_of=multiple)(examples)
    generators = [oracle.Pcg(oracle.key(42, 1, *row)) for row in ROWS]
    assert masks(batch) == [
        oracle.mask_row(row, SPECIALS, rng, MASK, VOCAB, mlm_probability=0.5)
        for row, rng in zip(ROWS, generators, strict=True)
    ]
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert before == pickle.dumps([list(map(int, e["input_ids"] if isinstance(e, dict) else e)) for e in examples])


@pytest.mark.parametrize("mask_key", [0, -3, 2**64 - 1, np.int64(5), torch.tensor(5)])
def test_a_mask_key_is_absorbed_last(tok, mask_key):
    rng = oracle.Pcg(oracle.key(42, 2**64 - 1, *ROWS[0], int(mask_key)))
    batch = keyed(tok, 2**64 - 1)([{"input_ids": ROWS[0], "mask_key": mask_key}])
    assert masks(batch) == [oracle.mask_row(ROWS[0], SPECIALS, rng, MASK, VOCAB, mlm_probability=0.5)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["pt", "np"])
@pytest.mark.parametrize("options", [{"mlm_probability": 0.0}, {"mlm": False}])
def test_all_but_the_masks_equals_transformers_collator(side, kind, options):
    tok = make_tokenizer(padding_side=side)
    examples = [
        {**tok(a, b, return_special_tokens_mask=True), "weight": 2} for a, b in [("w5 w6", "w7"), ("w8", "w9 w9 w9")]
    ]
    options = {"pad_to_multiple_of": 8, "return_tensors": kind, **options}
    ours, upstream = PCGMLMCollator(tok, **options), DataCollatorForLanguageModeling(tok, **options)
    assert isinstance(ours, DataCollatorForLanguageModeling)
    got, expected = ours(examples), upstream(examples)
    assert type(got) is type(expected)
    torch.testing.assert_close(dict(got), dict(expected))


def test_the_user_rules_positions_out_and_helper_columns_are_consumed(tok):
    example = {
        "input_ids": [2, 5, 6, 7, 8, 1, 3],
        "labels": [2, 5, -100, 7, 8, 1, 3],
        "special_tokens_mask": [0, 0, 0, 1, 0, 0, 0],
        "word_ids": [None, 0, 1, 2, 3, 4, None],
        "offset_mapping": [(0, 0)] * 7,
        "mask_key": 1,
    }
    batch = PCGMLMCollator(tok, mlm_probability=1)([example])
    assert set(batch) == {"input_ids", "attention_mask", "labels"}
    assert batch["labels"].tolist() == [[-100, 5, -100, -100, 8, -100, -100]]
    assert masks(keyed(tok)([{"input_ids": row, "labels": row} for row in ROWS])) == masks(keyed(tok)(ROWS))


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ([], "no examples"),
        (["w5 w6"], "tokenize"),
        ([{"text": "w5"}], "input_ids"),
        ([[2, 120]], "120.*120"),
        ([[2, -1]], "-1"),
        ([{"input_ids": [2, 4], "labels": [-100, 9]}], "already masked"),
        ([{"input_ids": [2, 5], "text": "w5"}], "'text'"),
        ([{"input_ids": [2]}, {"input_ids": [2], "token_type_ids": [0]}], "token_type_ids"),
    ],
)
def test_bad_examples_are_named(tok, examples, cause):
    with pytest.raises(ValueError, match=cause):
        PCGMLMCollator(tok)(examples)


@pytest.mark.parametrize(
    "options",
    [
        {"mlm_probability": 15},
        {"mlm_probability": None},
        {"mask_replace_prob": 0.95},
        {"random_from": "some"},
        {"return_tensors": "tf"},
        {"max_predictions": 0},
        {"span_mask": True, "exact_count": True},
        {"whole_word_mask": True, "mlm": False},
        {"static": True, "final_mlm_probability": 0.1},
    ],
)
def test_bad_settings_are_named(tok, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PCGMLMCollator(tok, **options)


ROW = {"input_ids": [2, 7, 8, 3]}
UNMARKED = Tokenizer(models.BPE({f"t{i}": i for i in range(20)}, []))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("options", "examples", "cause"),
    [
        ({"tokenizer": make_tokenizer(5)}, [[2, 3]], "special"),
        ({}, [[2, 500, 3]], "500"),
        ({}, [[2.0, 7.0, 3.0]], "integers"),
        ({"mlm": False}, [{"input_ids": [[2, 7, 3]]}], "flat"),
        ({"mlm": False}, [ROW | {"labels": [7, 8, 3, -100]}], "repeat its input id"),
        ({}, [ROW | {"labels": 1}], "class label"),
        ({}, [ROW | {"attention_mask": [1, 1]}], "attention_mask"),
        ({}, [ROW, ROW | {"x": 1}], "only some"),
        ({"return_tensors": "np"}, [ROW | {"x": "a"}], "numbers"),
        ({"return_tensors": "np"}, [ROW | {"x": [1]}, ROW | {"x": [1, 2]}], "shape"),
        ({}, [ROW | {"mask_key": 0.5}], "mask_key"),
        ({"pad_to_multiple_of": -2}, [ROW], "pad_to_multiple_of"),
        ({"mlm_probability": torch.tensor(0.1)}, [ROW], "mlm_probability"),
        (
            {
                "tokenizer": PreTrainedTokenizerFast(tokenizer_object=UNMARKED, mask_token="t4", pad_token="t0"),
                "whole_word_mask": True,
            },
            [ROW | {"offset_mapping": [(0, 0), (0, 2), (3, 5), (0, 0)]}],
            "word_ids",
        ),
    ],
)
def test_each_refusal_that_the_manual_lists_is_one_that_transformers_lacks(tok, options, examples, cause):
    options = {"tokenizer": tok, **options}
    assert "labels" in DataCollatorForLanguageModeling(**options)(copy.deepcopy(examples))
    with pytest.raises(ValueError, match=cause):
        PCGMLMCollator(**options)(examples)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda collator: pickle.loads(pickle.dumps(collator))])
def test_a_copy_goes_on_from_the_same_point_and_has_its_own_epoch(tok, clone):
    collator = PCGMLMCollator(tok, seed=1)
    collator(ROWS)
    assert masks(clone(collator)(ROWS)) == masks(collator(ROWS))
    collator = keyed(tok)
    twin = clone(collator)
    collator.set_epoch(2)
    assert masks(twin(ROWS)) == masks(keyed(tok)(ROWS)) != masks(collator(ROWS))


def test_later_changes_to_the_settings_and_the_tokenizer_take_effect():
    tok = make_tokenizer()
    collator = PCGMLMCollator(tok)
    collator.mlm_probability = 1.0
    tok.add_special_tokens({"extra_special_tokens": ["<new>"]})
    assert collator([[2, 5, 120, 3]])["labels"].tolist() == [[-100, 5, -100, -100]]


def test_the_inherited_mask_methods_follow_the_documented_draws(tok):
    inputs, labels = PCGMLMCollator(tok, seed=3).torch_mask_tokens(torch.tensor(ROWS[:1]))
    assert (inputs[0].tolist(), labels[0].tolist()) == oracle.mask_row(ROWS[0], SPECIALS, oracle.Pcg(3), MASK, VOCAB)


def test_regular_replacement_never_shows_a_special_in_dna():
    with warnings.catch_warnings(action="error"):
        collator = keyed(make_tokenizer(9), random_from="regular", mask_replace_prob=0, random_replace_prob=1)
    batch = collator(make_rows(50, vocab=9))
    assert set(batch["input_ids"][batch["labels"] != -100].tolist()) == {5, 6, 7, 8}


def test_static_masks_stay_and_dynamic_ones_change(tok):
    bare = PCGMLMCollator(tok, seed=42, mlm_probability=0.5, static=True)
    assert masks(bare(ROWS)) == masks(bare(ROWS)) == masks(keyed(tok, 5, static=True)(ROWS))
    assert masks(keyed(tok, 0)(ROWS)) == masks(bare(ROWS)) != masks(keyed(tok, 5)(ROWS))


def test_a_schedule_moves_the_mask_rate_but_not_in_evaluation(tok):
    collator = keyed(tok, final_mlm_probability=0.0)
    with pytest.raises(ValueError, match="set_progress"):
        collator(ROWS)
    collator.set_progress(0.5)
    assert masks(collator(ROWS)) == masks(keyed(tok, mlm_probability=0.25)(ROWS))
    collator.set_epoch(2**64 - 1)
    assert masks(collator(ROWS)) == masks(keyed(tok, 2**64 - 1)(ROWS))
