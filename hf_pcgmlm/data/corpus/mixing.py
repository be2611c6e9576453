"""Mixing sources in fixed shares. An epoch is one pass over the first source; the others continue where they were."""

from collections.abc import Iterator, Sequence
from itertools import count

import datasets
import numpy as np
from torch.utils.data import Dataset, IterableDataset

from ...pcg32 import hash_ints, permutation
from .packing import Example
from .streaming import StreamedDataset

_KEY_BITS = 62


def _turns(shares: Sequence[float]) -> Iterator[int]:
    """The source of each next example: always the one that is furthest behind its share."""
    taken = [0] * len(shares)
    for number in count(1):
        source = max(range(len(shares)), key=lambda source: shares[source] * number - taken[source])
        taken[source] += 1
        yield source


def _rekeyed(example: Example, source: int, passes: int) -> Example:
    """Give an example a `mask_key` of its own for each pass over its source, so that a repeat gets another mask."""
    return {**example, "mask_key": hash_ints(source, passes, example["mask_key"]) >> (64 - _KEY_BITS)}


class MixedDataset(Dataset):
    """A mixture of prepared sources. Indices continue from epoch to epoch, and `order` gives those of one epoch."""

    def __init__(self, sources: Sequence[datasets.Dataset], shares: Sequence[float], seed: int) -> None:
        self.sources, self.seed = sources, seed
        self.counts = [max(1, round(len(sources[0]) * share / shares[0])) for share in shares]  # per epoch
        self._starts = np.cumsum([0, *self.counts])
        self._orders: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return sum(self.counts)

    def order(self, epoch: int) -> np.ndarray:
        return epoch * len(self) + permutation(len(self), self.seed, epoch)

    def __getitem__(self, index: int) -> Example:
        epoch, place = divmod(int(index), len(self))
        source = int(np.searchsorted(self._starts, place, "right")) - 1
        dataset = self.sources[source]
        passes, at = divmod(epoch * self.counts[source] + place - int(self._starts[source]), len(dataset))
        if source not in self._orders:  # one order for all passes, so each epoch draws on the whole source
            self._orders[source] = permutation(len(dataset), hash_ints(self.seed, source), 0)
        return _rekeyed(dataset[int(self._orders[source][at])], source, passes)


class MixedStream(IterableDataset):
    """A mixture of streams. It never ends, so all steps of a run are in its first epoch."""

    def __init__(self, sources: Sequence[StreamedDataset], shares: Sequence[float]) -> None:
        self.sources, self.shares = sources, shares

    def _repeated(self, source: int) -> Iterator[Example]:
        for passes in count():
            self.sources[source].set_epoch(passes)
            yield from (_rekeyed(example, source, passes) for example in self.sources[source])

    def __iter__(self) -> Iterator[Example]:
        streams = [self._repeated(source) for source in range(len(self.sources))]
        return (next(streams[source]) for source in _turns(self.shares))
