"""Sequences of different lengths, stored one after another in flat arrays."""

from collections.abc import Collection, Sized
from dataclasses import dataclass
from itertools import chain

import numpy as np


@dataclass
class Packed:
    """Token sequences without padding: what a backend takes."""

    ids: np.ndarray  # (tokens,) int32
    offsets: np.ndarray  # (sequences + 1,) int64: where each sequence starts, and then the end
    type_ids: np.ndarray | None = None  # (tokens,) int8; None where all are 0

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def part(self, first: int, end: int) -> "Packed":
        """Return the sequences from `first` up to `end`."""
        tokens = slice(self.offsets[first], self.offsets[end])
        type_ids = None if self.type_ids is None else self.type_ids[tokens]
        return Packed(self.ids[tokens], self.offsets[first : end + 1] - tokens.start, type_ids)

    def padded(self, pad_id: int) -> dict[str, np.ndarray]:
        """Return the inputs that a transformers model takes, padded on the right."""
        lengths = self.lengths
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids, type_ids = np.full(is_token.shape, pad_id, np.int64), np.zeros(is_token.shape, np.int64)
        ids[is_token] = self.ids
        if self.type_ids is not None:
            type_ids[is_token] = self.type_ids
        return {"input_ids": ids, "attention_mask": is_token.astype(np.int64), "token_type_ids": type_ids}


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return where each of these lengths starts, and then their sum."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets


def lengths_of(items: Collection[Sized]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def flattened(lists: Collection[list[int]]) -> np.ndarray:
    return np.fromiter(chain.from_iterable(lists), np.int32)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `range(start, start + length)` for each pair, concatenated."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) + (starts - offsets[:-1]).repeat(lengths)
