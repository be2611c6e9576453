"""Token masking as plain functions on arrays."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UsageError
from ..pcg32 import Generator
from .engine import mask_rows
from .recipe import IGNORE, Recipe, check_share


def as_integers(name: str, values: ArrayLike) -> np.ndarray:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise UsageError(f"{name} must hold integers, got {array.dtype}")
    return array.astype(np.int64, copy=False)


def _check_shapes(**arrays: np.ndarray) -> None:
    if len({array.shape for array in arrays.values()}) > 1:
        raise UsageError("shapes differ: " + ", ".join(f"{name} is {a.shape}" for name, a in arrays.items()))


def mlm_mask(
    ids: ArrayLike, special_mask: ArrayLike, mask_id: int, vocab: int, p: float, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """BERT's 80/10/10 masking with a fixed order of draws. Returns `(inputs, labels)`, int64, in the shape of `ids`.

    `rng` is any object with `uniform()` and `below(n)`; a `PCG32` takes the compiled path.
    """
    ids, special = as_integers("ids", ids), np.asarray(special_mask)
    _check_shapes(ids=ids, special_mask=special)
    check_share("p", p)
    if not isinstance(vocab, Integral) or not 1 <= vocab <= 2**32:
        raise UsageError(f"vocab must be a whole number from 1 to 2**32, got {vocab!r}")
    if not isinstance(mask_id, Integral) or not 0 <= mask_id < vocab:
        raise UsageError(f"mask_id must be an id in [0, {vocab}), got {mask_id!r}")
    inputs, labels = mask_rows(ids.flatten()[None], special.flatten()[None] != 0, Recipe(p), mask_id, vocab, rng)
    return inputs.reshape(ids.shape), labels.reshape(ids.shape)


def apply_mlm_mask(
    token_ids: ArrayLike,
    mask_positions: ArrayLike,
    replace_probs: ArrayLike,
    random_tokens: ArrayLike,
    mask_token_id: int = 103,
) -> dict[str, np.ndarray]:
    """The 80/10/10 step on decisions that the caller has drawn, each a (B, S) array."""
    ids, random = as_integers("token_ids", token_ids), as_integers("random_tokens", random_tokens)
    selected, draws = np.asarray(mask_positions).astype(bool), np.asarray(replace_probs)
    _check_shapes(token_ids=ids, mask_positions=selected, replace_probs=draws, random_tokens=random)
    random_below = Recipe.mask_replace_prob + Recipe.random_replace_prob
    inputs = np.select([draws < Recipe.mask_replace_prob, draws < random_below], [mask_token_id, random], ids)
    return {"masked_ids": np.where(selected, inputs, ids), "labels": np.where(selected, ids, IGNORE)}


def whole_word_spans(pieces: Sequence[str]) -> list[tuple[int, int]]:
    """Half-open spans of the words in WordPiece strings: a piece that starts with `##` continues a word."""
    starts = [i for i, piece in enumerate(pieces) if i == 0 or not piece.startswith("##")]
    return list(zip(starts, [*starts[1:], len(pieces)], strict=False))
