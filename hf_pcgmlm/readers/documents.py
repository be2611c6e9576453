"""The one reader that every command shares: parts in, documents out, and a count of all that was skipped."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from ..errors import UsageError
from ..utils.display import describe
from .columns import text_column, values_of
from .lines import MAX_DOCUMENT_CHARS, Record, too_long
from .sources import Part

Document = str | list[int]
_SAMPLE_RECORDS = 100
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class ReadCounts:
    """What one pass over the sources met."""

    documents: int = 0
    share_read: float | None = None  # of an interleaved pass so far, where the sources' size is known
    skipped: Counter[str] = field(default_factory=Counter)
    columns: set[str] = field(default_factory=set)
    roles: dict[str, str] = field(default_factory=dict)  # of labelled data: the columns of the text, pair and label
    formats: set[str] = field(default_factory=set)  # of labelled files
    notes: dict[str, tuple[int, str]] = field(default_factory=dict)  # how often each thing happened, and where first

    def note(self, what: str, where: str, times: int = 1) -> None:
        count, first = self.notes.get(what, (0, where))
        self.notes[what] = count + times, first

    def add(self, other: "ReadCounts") -> None:
        self.skipped += other.skipped
        self.roles |= other.roles
        self.formats |= other.formats
        for what, (count, where) in other.notes.items():
            self.note(what, where, count)

    def warnings(self) -> list[str]:
        return [f"{count:,} {what} (first at {first})" for what, (count, first) in self.notes.items()]


def sampled(part: Part, counts: ReadCounts) -> tuple[list[Record], Iterator[Record]]:
    """The first records that hold anything, to choose columns by, and then all of the records."""
    records, sample = part.records(counts.skipped), []
    for record in records:
        if any(value is not None and (not isinstance(value, str) or value.strip()) for value in record.values.values()):
            sample.append(record)
        else:
            counts.skipped["null" if None in record.values.values() else "empty"] += 1
        if len(sample) == _SAMPLE_RECORDS:
            break
    return sample, chain(sample, records)


def as_text(value: object, record: Record) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if not isinstance(value, str | int | float):
        raise UsageError(f"{record.where}: expected text, found a {type(value).__name__}; check --text_column")
    text = str(value)
    if len(text) > MAX_DOCUMENT_CHARS + 1:
        raise too_long(record.where)
    if not text.isascii() and _SURROGATE.search(text):
        raise UsageError(f"{record.where}: the text holds half of a character, which is not valid Unicode")
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).strip()


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _ids(value: object, record: Record) -> list[int]:
    if isinstance(value, str):  # a table's cell: "[101, 2023]" or "101 2023"
        words = value.strip("[] \n").replace(",", " ").split()
        value = [int(word) if word.isdecimal() else word for word in words]
    if not isinstance(value, list) or not all(type(i) is int and abs(i) < 2**31 for i in value):
        raise UsageError(f"{record.where}: expected text or a list of token ids below 2**31; check --text_column")
    mask = record.values.get("attention_mask")
    if isinstance(mask, list) and len(mask) == len(value):
        return [i for i, real in zip(value, mask, strict=True) if real]
    return value


def documents_in(records: Iterable[Record], column: str, counts: ReadCounts) -> Iterator[Document]:
    holds_ids = column.lower() == "input_ids"
    for record, value in ((each, found) for each in records for found in values_of(each, column) or [None]):
        if is_null(value):
            counts.skipped["null" if record.values else "empty"] += 1
        elif document := (_ids if holds_ids or isinstance(value, list) else as_text)(value, record):
            counts.documents += 1
            yield document
        else:
            counts.skipped["empty"] += 1


def read_documents(parts: Sequence[Part], wanted: str | None, counts: ReadCounts) -> Iterator[Document]:
    """Yield each document, as text without whitespace at its ends, or as token ids. An error if there is none."""
    for part in parts:
        sample, records = sampled(part, counts)
        if not sample:
            continue
        column = text_column(sample, wanted, part)
        counts.columns.add(column)
        yield from documents_in(records, column, counts)
    check_not_empty(parts, counts)


def check_not_empty(parts: Sequence[Part], counts: ReadCounts) -> None:
    if not counts.documents:
        skipped = f" (skipped: {describe(counts.skipped)})" if +counts.skipped else ""
        raise UsageError(f"{names_of(parts)} is empty: it holds no text{skipped}")


def names_of(parts: Sequence[object]) -> str:
    return ", ".join(map(str, parts[:3])) + (f" and {len(parts) - 3} more" if len(parts) > 3 else "")
