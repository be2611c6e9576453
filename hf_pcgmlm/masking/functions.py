"""Token masking as plain functions on arrays."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UsageError
from ..pcg32 import RandomSource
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
    ids: ArrayLike, special_mask: ArrayLike, mask_id: int, vocab: int, p: float, rng: RandomSource
) -> tuple[np.ndarray, np.ndarray]:
    """Apply BERT's 80/10/10 masking to token ids, with a fixed order of random draws.

    Args:
        ids: integer token ids of any shape. They are not changed.
        special_mask: nonzero where a position must not be masked, in the shape of `ids`.
        mask_id: the id of the mask token.
        vocab: the size of the vocabulary, from which random replacements are drawn.
        p: the mask rate.
        rng: any object with `uniform()` and `below(n)`. A `PCG32` takes the compiled path.

    Returns:
        `(inputs, labels)`, int64, in the shape of `ids`. The label is -100 where nothing is to be predicted.

    Examples:
        >>> inputs, labels = mlm_mask([2, 5, 6, 3], [1, 0, 0, 1], mask_id=4, vocab=40, p=1.0, rng=PCG32(0))
        >>> labels.tolist()
        [-100, 5, 6, -100]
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
    """Apply the 80/10/10 rule to random decisions that the caller has already drawn.

    Args:
        token_ids: (B, S) token ids. The next three arrays have the same shape.
        mask_positions: true where a token is selected for masking.
        replace_probs: uniform draws. Below 0.8 gives the mask token, below 0.9 the random token, else the original.
        random_tokens: the replacement for each position.
        mask_token_id: the id of the mask token.

    Returns:
        The int64 arrays `masked_ids` and `labels`.

    Examples:
        >>> apply_mlm_mask([[5, 6, 7]], [[1, 1, 0]], [[0.1, 0.85, 0.1]], [[20, 21, 22]])["masked_ids"].tolist()
        [[103, 21, 7]]
    """
    ids, random = as_integers("token_ids", token_ids), as_integers("random_tokens", random_tokens)
    selected, draws = np.asarray(mask_positions).astype(bool), np.asarray(replace_probs)
    _check_shapes(token_ids=ids, mask_positions=selected, replace_probs=draws, random_tokens=random)
    random_below = Recipe.mask_replace_prob + Recipe.random_replace_prob
    inputs = np.select([draws < Recipe.mask_replace_prob, draws < random_below], [mask_token_id, random], ids)
    return {"masked_ids": np.where(selected, inputs, ids), "labels": np.where(selected, ids, IGNORE)}


def whole_word_spans(pieces: Sequence[str]) -> list[tuple[int, int]]:
    """Group WordPiece tokens into words.

    Args:
        pieces: the tokens as strings. One that starts with `##` continues the word before it.

    Returns:
        The half-open span `(start, end)` of each word.

    Examples:
        >>> whole_word_spans(["un", "##believ", "##able", "news"])
        [(0, 3), (3, 4)]
    """
    starts = [i for i, piece in enumerate(pieces) if i == 0 or not piece.startswith("##")]
    return list(zip(starts, [*starts[1:], len(pieces)], strict=False))
