"""A corpus as passages: the built-in text, an order that draws from all over the sources, and the validation split."""

import hashlib
import heapq
import math
import re
from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pydoc_data.topics import topics

import numpy as np

from ...errors import UsageError
from ...readers.columns import text_column
from ...readers.documents import Document, ReadCounts, check_not_empty, documents_in, read_documents, sampled
from ...readers.lines import Record
from ...readers.sections import BLOCK_BYTES, GOLDEN_RATIO, Section, sections_of, spread
from ...readers.sources import Part
from .packing import passages

_RULES = re.compile(r"[-=*~^+|_]{3,}")  # underlines and table borders


class BuiltinPart:
    format = "text"

    def __str__(self) -> str:
        return "pydoc_data.topics"

    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(topics.items())).encode()).hexdigest()

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        seen = set()
        paragraphs = (p for _, topic in sorted(topics.items()) for p in re.split(r"\n\s*\n", topic))
        for number, paragraph in enumerate(paragraphs, 1):
            text = " ".join(_RULES.sub(" ", paragraph).split())
            if text and text in seen:
                skipped["repeated"] += 1
            else:
                seen.add(text)
                yield Record(number, {"text": text}, source=f"{self}, paragraph")


# How many sections are being read at one time. The others wait for one of these to end.
_MOST_SECTIONS, _MOST_OPEN_SECTIONS = 1024, 64
_MOST_BYTES_READ_WHOLE = 1 << 30  # of the JSON files that are in memory at one time
Turn = tuple[list[Document], float]  # about one block of passages, and the bytes of the source that they stand for


@dataclass
class _Queue:
    """Sections that are read one after another."""

    turns: Iterator[Turn]
    size: float
    read: float = 0.0


class _Reader:
    def __init__(self, wanted_column: str | None, max_chars: int, counts: ReadCounts) -> None:
        self.wanted_column, self.max_chars, self.counts = wanted_column, max_chars, counts
        self._columns: dict[str, str] = {}

    def _column(self, part: Part) -> str:
        """Return the column of the text, which the part's first records decide for all of its sections."""
        if str(part) not in self._columns:
            sample = sampled(part, ReadCounts())[0]
            self._columns[str(part)] = text_column(sample, self.wanted_column, part) if sample else "text"
            self.counts.columns.update([self._columns[str(part)]] if sample else [])
        return self._columns[str(part)]

    def turns(self, section: Section) -> Iterator[Turn]:
        """Yield each block's passages. A block that is one long document takes several turns."""
        try:
            column = self._column(section.part)
            for records, size in section.blocks(self.counts.skipped):
                found = list(passages(documents_in(records, column, self.counts), self.max_chars))
                turns = max(1, min(len(found), round(size / BLOCK_BYTES)))
                for turn in range(turns):
                    yield found[turn * len(found) // turns : (turn + 1) * len(found) // turns], size / turns
        except UsageError:  # a block does not know its line numbers, so read the part again from its start
            deque(read_documents([section.part], self.wanted_column, ReadCounts()), maxlen=0)
            raise

    def queues(self, sections: Sequence[Section], most: int) -> Iterator[_Queue]:
        """Divide the sections into at most this many queues of neighbours."""
        count = min(most, len(sections))
        for number in range(count):
            own = sections[number * len(sections) // count : (number + 1) * len(sections) // count]
            turns = chain.from_iterable(map(self.turns, [own[at] for at in spread(len(own))]))
            yield _Queue(turns, max(1.0, sum(section.size for section in own)))


def interleaved_passages(
    parts: Sequence[Part], column: str | None, max_chars: int, counts: ReadCounts
) -> Iterator[Document]:
    """Yield every passage once, in blocks from all over the parts. `counts.share_read` follows the progress."""
    sections, reader = [section for part in parts for section in sections_of(part)], _Reader(column, max_chars, counts)
    largest_whole = max((section.size for section in sections if section.part.format == "json"), default=0)
    most_open = max(1, min(_MOST_OPEN_SECTIONS, math.floor(_MOST_BYTES_READ_WHOLE / max(1, largest_whole))))
    queues = [
        *reader.queues([section for section in sections if not section.stays_open], _MOST_SECTIONS),
        *reader.queues([section for section in sections if section.stays_open], most_open),
    ]
    total, read = sum(queue.size for queue in queues), 0.0
    is_measurable = all(section.has_known_size for section in sections)

    def place(number: int) -> tuple[float, int]:
        """The queue that has read the smallest share of itself goes next. An offset keeps equal ones out of step."""
        queue = queues[number]
        return (queue.read + number * GOLDEN_RATIO % 1 * min(BLOCK_BYTES, queue.size)) / queue.size, number

    waiting = sorted(map(place, range(len(queues))))
    while waiting:
        _, number = heapq.heappop(waiting)
        if turn := next(queues[number].turns, None):
            found, size = turn
            queues[number].read += size
            read += size
            counts.share_read = min(1.0, read / total) if is_measurable else None
            heapq.heappush(waiting, place(number))
            yield from found
    check_not_empty(parts, counts)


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
