"""Running a model on sequences of any length: a long one in chunks that overlap, and all in batches of like length."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .arrays import Packed, offsets_of, ranges

# A backend gives an array of float32 with one row for each sequence, or for a tagger one for each token.
Backend = Callable[[Packed], np.ndarray]

_MAX_OVERLAP = 64  # tokens
_BATCH_LENGTH = 512  # a batch of longer sequences holds fewer of them


class Chunking(NamedTuple):
    """How a long sequence is cut. Each chunk repeats the tokens before `first` and those from `last` on."""

    first: int
    last: int
    room: int  # the tokens between those two that one chunk holds
    stride: int

    @classmethod
    def of(cls, size: int, first: int, last: int, length: int, overlap: float = 0.5) -> "Chunking":
        """Cut a sequence of `size` tokens into chunks of `length`, which share `overlap` of their room."""
        room = last - first - (size - length)
        return cls(first, last, room, room - min(int(overlap * room), _MAX_OVERLAP))

    def starts(self) -> np.ndarray:
        """Return where each chunk's own tokens start. The last chunk is as long as the others."""
        return np.append(np.arange(self.first, self.last - self.room, self.stride), self.last - self.room)

    def turns(self, size: int) -> np.ndarray:
        """Return the bounds of the tokens whose predictions each chunk gives: those with the most context in it."""
        starts = self.starts()
        return np.concatenate([[0], (starts[:-1] + self.room + starts[1:]) // 2, [size]])


@dataclass
class Sequences(Packed):
    """Whole sequences with their special tokens, and how to cut those that are too long, by their numbers."""

    chunkings: dict[int, Chunking] = field(default_factory=dict)


@dataclass
class _Chunks:
    """Each chunk as three ranges of the sequences' tokens. A short sequence is one chunk, with two empty ranges."""

    starts: np.ndarray  # (chunks, 3)
    lengths: np.ndarray  # (chunks, 3)
    kept: np.ndarray  # (chunks, 2): the range of the tokens whose predictions it gives
    offsets: np.ndarray  # (sequences + 1,): where each sequence's chunks start

    @classmethod
    def of(cls, sequences: Sequences) -> "_Chunks":
        bounds, counts = sequences.offsets, np.ones(len(sequences), np.int64)
        for number, chunking in sequences.chunkings.items():
            counts[number] = len(chunking.starts())
        kept, offsets = np.stack([bounds[:-1], bounds[1:]], 1).repeat(counts, 0), offsets_of(counts)
        starts, lengths = kept[:, [0, 0, 0]], np.zeros((len(kept), 3), np.int64)
        lengths[:, 1] = kept[:, 1] - kept[:, 0]
        for number, chunking in sequences.chunkings.items():
            own, size = slice(offsets[number], offsets[number + 1]), bounds[number + 1] - bounds[number]
            starts[own, 1] += chunking.starts()
            starts[own, 2] += chunking.last
            lengths[own] = chunking.first, chunking.room, size - chunking.last
            turns = bounds[number] + chunking.turns(size)
            kept[own, 0], kept[own, 1] = turns[:-1], turns[1:]
        return cls(starts, lengths, kept, offsets)

    def batches(self, sequences: Sequences, batch_size: int) -> Iterator[tuple[np.ndarray, np.ndarray, Packed]]:
        """Yield batches, longest first: the numbers of their chunks, the places of their tokens, and their inputs."""
        sizes = self.lengths.sum(1)
        order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
        while len(order):
            count = max(1, batch_size * _BATCH_LENGTH // max(_BATCH_LENGTH, int(sizes[order[0]])))
            chosen, order = order[:count], order[count:]
            places = ranges(self.starts[chosen].ravel(), self.lengths[chosen].ravel())
            type_ids = None if sequences.type_ids is None else sequences.type_ids[places]
            yield chosen, places, Packed(sequences.ids[places], offsets_of(sizes[chosen]), type_ids)


def token_outputs(backend: Backend, sequences: Sequences, wanted: np.ndarray, batch_size: int) -> np.ndarray:
    """Return a tagger's outputs at the `wanted` places of `sequences.ids`, each of which may be named once."""
    if len(sequences) == 1 and len(wanted) and not sequences.chunkings:
        return backend(sequences)[wanted]
    chunks, outputs = _Chunks.of(sequences), np.zeros((0, 0), np.float32)
    rows = np.full(len(sequences.ids), -1, np.int32)
    rows[wanted] = np.arange(len(wanted))
    for chosen, places, batch in chunks.batches(sequences, batch_size):
        found, (low, high) = backend(batch), chunks.kept[chosen].repeat(batch.lengths, 0).T
        if not outputs.size:
            outputs = np.zeros((len(wanted), found.shape[1]), np.float32)
        is_kept = (low <= places) & (places < high) & (rows[places] >= 0)
        outputs[rows[places[is_kept]]] = found[is_kept]
    return outputs


def sequence_outputs(
    backend: Backend, sequences: Sequences, labels: int, averages: bool, batch_size: int
) -> np.ndarray:
    """Return a classifier's (sequences, labels) logits.

    With `averages`, as for a regression, a long sequence gets the mean of its chunks. Otherwise it gets the log of
    their mean odds, so that one sure chunk decides, and many that lean the same way count too.
    """
    if len(sequences) == 1 and len(sequences.ids) and not sequences.chunkings:
        return backend(sequences)
    chunks = _Chunks.of(sequences)
    found = np.zeros((len(chunks.kept), labels), np.float32)
    for number, (chosen, _, batch) in enumerate(chunks.batches(sequences, batch_size)):
        logits = backend(batch)
        if number == 0:  # a backend may give more than the labels, such as a vector
            found = np.zeros((len(found), logits.shape[1]), np.float32)
        found[chosen] = logits
    outputs = found[chunks.offsets[:-1]]
    for number in sequences.chunkings:
        own = found[chunks.offsets[number] : chunks.offsets[number + 1]].astype(np.float64)
        outputs[number] = own.mean(0) if averages else np.logaddexp.reduce(own) - math.log(len(own))
    return outputs
