"""Choosing the passages of the validation set, so that none of them also occurs in the training set."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ..reading.documents import Document


def passage_hash(passage: Document) -> int:
    """A hash that is equal for passages that differ only in letter case or whitespace."""
    text = "".join(passage.casefold().split()) if isinstance(passage, str) else repr(passage)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@dataclass
class Survey:
    """A hash and a size for each passage: twelve bytes, and all that preparation keeps in memory for it."""

    hashes: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, passages: Iterable[Document]) -> "Survey":
        hashes, sizes = array("Q"), array("I")
        for passage in passages:
            hashes.append(passage_hash(passage))
            sizes.append(len(passage))
        return cls(np.frombuffer(hashes, np.uint64), np.frombuffer(sizes, np.uint32))


def choose(survey: Survey, share: float) -> np.ndarray:
    """The hashes to hold out: the lowest ones, until they cover `share` of the text. Empty if there is too little.

    A passage is held out with all of its copies, so one that is repeated very often is left for training.
    """
    distinct, group = np.unique(survey.hashes, return_inverse=True)
    sizes = np.bincount(group, survey.sizes)
    target = share * sizes.sum()
    small = np.flatnonzero(sizes <= target)
    if len(small) == 0:
        smallest = int(sizes.argmin())
        return distinct[[smallest]] if share and sizes[smallest] <= sizes.sum() / 4 else distinct[:0]
    count = np.searchsorted(np.cumsum(sizes[small]), target) + 1
    return distinct[small[: min(count, len(distinct) - 1)]]
