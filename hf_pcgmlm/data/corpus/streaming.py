"""Training sequences read straight from the sources, for a corpus too large to prepare ahead."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from ...pcg32 import PCG32, hash_ints
from ...utils.workers import cores_per_process, leave_signals_to_the_parent
from ..reading.documents import ReadCounts
from ..reading.sources import Part
from .holdout import passage_hash
from .packing import Example, numbered_examples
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

    def __iter__(self) -> Iterator[Example]:
        tally = ReadCounts()
        if not self.tally.documents:
            self.tally = tally
        return self._from_a_worker(tally) if self.background else self.examples(tally)

    def examples(self, tally: ReadCounts) -> Iterator[Example]:
        """One epoch, made in the calling process."""
        kept = (p for p in self.spec.passages(self.parts, tally) if passage_hash(p) not in self.held_out)
        examples = numbered_examples(self.packer, kept)
        return examples if self.seed is None else self._shuffled(examples, self.seed)

    def _from_a_worker(self, tally: ReadCounts) -> Iterator[Example]:
        chunks = DataLoader(
            _Chunks(self),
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


@dataclass
class _Chunk:
    examples: list[Example]
    tally: ReadCounts
    error: str | None = None  # the message of a UsageError, which the loader would bury in a traceback


class _Chunks(IterableDataset):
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
