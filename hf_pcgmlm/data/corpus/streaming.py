"""Training sequences read straight from the sources, for a corpus too large to prepare ahead."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase

from ...pcg32 import PCG32, hash_ints
from ..reading.documents import ReadCounts
from ..reading.sources import Part
from .holdout import passage_hash
from .packing import Example, numbered_examples
from .prepare import CorpusSpec

_SHUFFLE_BUFFER = 10_000  # sequences


class StreamedDataset(IterableDataset):
    """The examples that `prepare` would give, shuffled in a buffer. A `seed` of None keeps them in order."""

    def __init__(
        self,
        parts: Sequence[Part],
        tokenizer: PreTrainedTokenizerBase,
        spec: CorpusSpec,
        held_out: np.ndarray,
        seed: int | None,
        workers: int | None = None,
    ) -> None:
        self.parts, self.spec, self.seed, self.epoch = parts, spec, seed, 0
        self.packer = spec.packer(tokenizer, workers)
        self.held_out = set(held_out.tolist())
        self.tally = ReadCounts()  # of the first pass over the sources

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Example]:
        tally = ReadCounts()
        if not self.tally.documents:
            self.tally = tally
        kept = (p for p in self.spec.passages(self.parts, tally) if passage_hash(p) not in self.held_out)
        examples = numbered_examples(self.packer, kept)
        return examples if self.seed is None else self._shuffled(examples, self.seed)

    def _shuffled(self, examples: Iterator[Example], seed: int) -> Iterator[Example]:
        rng = PCG32(hash_ints(seed, self.epoch)).substream("shuffle")
        buffer: list[Example] = []

        def take() -> Example:
            i = rng.below(len(buffer))
            buffer[i], buffer[-1] = buffer[-1], buffer[i]
            return buffer.pop()

        for example in examples:
            buffer.append(example)
            if len(buffer) == _SHUFFLE_BUFFER:
                yield take()
        while buffer:
            yield take()
