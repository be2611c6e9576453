"""Reading a corpus so that any beginning stands for the whole: all sources in turn, each in proportion to its size."""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from ...errors import UsageError
from ..reading.columns import text_column
from ..reading.documents import Document, ReadCounts, check_not_empty, documents_in, read_documents, sampled
from ..reading.sections import BLOCK_BYTES, GOLDEN_RATIO, Section, sections_of, spread
from ..reading.sources import Part
from .packing import passages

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
