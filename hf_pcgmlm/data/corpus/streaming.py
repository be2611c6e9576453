"""Training rows straight from the sources, for a corpus too large to prepare ahead."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ...pcg32 import PCG32, hash_ints
from ..reading.documents import ReadCounts
from ..reading.sources import Part
from .holdout import passage_hash
from .packing import numbered_examples
from .prepare import CorpusSpec

SHUFFLE_ROWS = 10_000


class StreamedDataset(IterableDataset):
    """The rows that preparation would give, with the same `mask_key`s, shuffled within a window."""

    def __init__(
        self, parts: Sequence[Part], tokenizer: Any, plan: CorpusSpec, held_out: np.ndarray, seed: int | None
    ) -> None:
        """A `seed` of None keeps the rows in order."""
        self.parts, self.plan, self.seed, self.epoch = parts, plan, seed, 0
        self.packer = plan.packer(tokenizer)
        self.held_out = set(held_out.tolist())
        self.tally = ReadCounts()  # of the pass that has come furthest

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[dict[str, Any]]:
        tally = ReadCounts()
        if not self.tally.documents:
            self.tally = tally
        kept = (p for p in self.plan.passages(self.parts, tally) if passage_hash(p) not in self.held_out)
        examples = numbered_examples(self.packer, kept)
        return examples if self.seed is None else self._shuffled(examples, self.seed)

    def _shuffled(self, examples: Iterator[dict[str, Any]], seed: int) -> Iterator[dict[str, Any]]:
        rng = PCG32(hash_ints(seed, self.epoch)).substream("shuffle")
        window: list[dict[str, Any]] = []

        def take() -> dict[str, Any]:
            i = rng.below(len(window))
            window[i], window[-1] = window[-1], window[i]
            return window.pop()

        for example in examples:
            window.append(example)
            if len(window) == SHUFFLE_ROWS:
                yield take()
        while window:
            yield take()
