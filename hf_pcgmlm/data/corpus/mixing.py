"""Rows from several sources in set shares. An epoch is one pass over the first; the others go on where they were."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from ...pcg32 import hash_ints, permutation

_KEY_BITS = 62


def _turns(shares: Sequence[float]) -> Iterator[int]:
    """Whose turn it is: always that of the source that is furthest behind its share."""
    taken = [0] * len(shares)
    for number in count(1):
        source = max(range(len(shares)), key=lambda source: shares[source] * number - taken[source])
        taken[source] += 1
        yield source


def _keyed(row: dict[str, Any], source: int, rounds: int) -> dict[str, Any]:
    """A row that comes round again within an epoch gets another mask."""
    return {**row, "mask_key": hash_ints(source, rounds, row["mask_key"]) >> (64 - _KEY_BITS)}


class MixedDataset(Dataset):
    """Its indices run on over the epochs, and `order` names those of one."""

    def __init__(self, sources: Sequence[Any], shares: Sequence[float], seed: int) -> None:
        self.sources, self.seed = sources, seed
        self.counts = [max(1, round(len(sources[0]) * share / shares[0])) for share in shares]  # rows in an epoch
        self._starts = np.cumsum([0, *self.counts])
        self._orders: dict[int, Any] = {}

    def __len__(self) -> int:
        return sum(self.counts)

    def order(self, epoch: int) -> Any:
        return epoch * len(self) + permutation(len(self), self.seed, epoch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        epoch, place = divmod(int(index), len(self))
        source = int(np.searchsorted(self._starts, place, "right")) - 1
        rows = self.sources[source]
        rounds, at = divmod(epoch * self.counts[source] + place - int(self._starts[source]), len(rows))
        if source not in self._orders:  # one order for all rounds, so an epoch's share is from all over the source
            self._orders[source] = permutation(len(rows), hash_ints(self.seed, source), 0)
        return _keyed(rows[int(self._orders[source][at])], source, rounds)


class MixedStream(IterableDataset):
    """Endless, so a run's steps are all in its first epoch."""

    def __init__(self, sources: Sequence[Any], shares: Sequence[float]) -> None:
        self.sources, self.shares = sources, shares

    def _rounds(self, source: int) -> Iterator[dict[str, Any]]:
        for rounds in count():
            self.sources[source].set_epoch(rounds)
            yield from (_keyed(row, source, rounds) for row in self.sources[source])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        streams = [self._rounds(source) for source in range(len(self.sources))]
        return (next(streams[source]) for source in _turns(self.shares))
