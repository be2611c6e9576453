"""Training sequences that are read straight from the sources, and mixtures of sources in fixed shares.

An epoch of a mixture is one pass over its first source. The others continue from where they were.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import datasets
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from ...pcg32 import PCG32, hash_ints, permutation
from ...readers.documents import ReadCounts
from ...readers.sources import Part
from ...utils.process import cores_per_process, leave_signals_to_the_parent
from .packing import PackedSequence, numbered_examples
from .passages import passage_hash
from .prepare import CorpusSpec

_SHUFFLE_BUFFER = 10_000  # sequences
_CHUNK, _CHUNKS_AHEAD = 256, 32  # the sequences in one message from the worker, and the messages that may wait
_MAX_THREADS = 8  # more would wait for the one thread that reads and packs


class StreamedDataset(IterableDataset):
    """The passages of `spec`, packed and then shuffled in a buffer. A `seed` of None keeps the sources' own order.

    With `background`, a worker process reads, tokenizes and shuffles ahead of training. The examples are the same.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        tokenizer: PreTrainedTokenizerBase,
        spec: CorpusSpec,
        held_out: np.ndarray,
        seed: int | None,
        workers: int | None = None,
        background: bool = False,
    ) -> None:
        self.parts, self.seed, self.epoch = parts, seed, 0
        self.spec = replace(spec, interleaves=False) if seed is None else spec
        self.packer, self.background = spec.packer(tokenizer, workers), background
        if background and not workers:
            self.packer.threads = min(_MAX_THREADS, cores_per_process())
        self.held_out = set(held_out.tolist())
        self.tally = ReadCounts()  # of the first pass over the sources

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[PackedSequence]:
        tally = ReadCounts()
        if not self.tally.documents:
            self.tally = tally
        return self._from_a_worker(tally) if self.background else self.examples(tally)

    def examples(self, tally: ReadCounts) -> Iterator[PackedSequence]:
        """One epoch, made in the calling process."""
        kept = (p for p in self.spec.passages(self.parts, tally) if passage_hash(p) not in self.held_out)
        examples = numbered_examples(self.packer, kept)
        return examples if self.seed is None else self._shuffled(examples, self.seed)

    def _from_a_worker(self, tally: ReadCounts) -> Iterator[PackedSequence]:
        chunks = DataLoader(
            _StreamedBlocks(self),
            batch_size=None,
            num_workers=1,
            prefetch_factor=_CHUNKS_AHEAD,
            worker_init_fn=leave_signals_to_the_parent,
            generator=torch.Generator(),  # leaves dropout's generator alone
        )
        for chunk in chunks:
            vars(tally).update(vars(chunk.tally))
            yield from chunk.examples
            if chunk.error:
                raise UsageError(chunk.error)

    def _shuffled(self, examples: Iterator[PackedSequence], seed: int) -> Iterator[PackedSequence]:
        rng = PCG32(hash_ints(seed, self.epoch)).substream("shuffle")
        buffer: list[PackedSequence] = []

        def take() -> PackedSequence:
            i = rng.below(len(buffer))
            buffer[i], buffer[-1] = buffer[-1], buffer[i]
            return buffer.pop()

        for example in examples:
            buffer.append(example)
            if len(buffer) == _SHUFFLE_BUFFER:
                yield take()
        while buffer:
            yield take()


@dataclass
class _Chunk:
    examples: list[PackedSequence]
    tally: ReadCounts
    error: str | None = None  # the message of a UsageError, which the loader would bury in a traceback


class _StreamedBlocks(IterableDataset):
    """A stream's epoch as it runs in the worker."""

    def __init__(self, stream: StreamedDataset) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[_Chunk]:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its thread pool does not survive a fork; the packer has one
        tally, examples = ReadCounts(), []
        try:
            for example in self.stream.examples(tally):
                examples.append(example)
                if len(examples) == _CHUNK:
                    yield _Chunk(examples, copy.deepcopy(tally))
                    examples = []
        except UsageError as error:
            yield _Chunk(examples, tally, str(error))
        else:
            yield _Chunk(examples, tally)


_KEY_BITS = 62


def _turns(shares: Sequence[float]) -> Iterator[int]:
    """The source of each next example: always the one that is furthest behind its share."""
    taken = [0] * len(shares)
    for number in count(1):
        source = max(range(len(shares)), key=lambda source: shares[source] * number - taken[source])
        taken[source] += 1
        yield source


def _rekeyed(example: PackedSequence, source: int, passes: int) -> PackedSequence:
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

    def __getitem__(self, index: int) -> PackedSequence:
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

    def _repeated(self, source: int) -> Iterator[PackedSequence]:
        for passes in count():
            self.sources[source].set_epoch(passes)
            yield from (_rekeyed(example, source, passes) for example in self.sources[source])

    def __iter__(self) -> Iterator[PackedSequence]:
        streams = [self._repeated(source) for source in range(len(self.sources))]
        return (next(streams[source]) for source in _turns(self.shares))
