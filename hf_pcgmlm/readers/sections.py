"""A source as blocks of records, taken from all over it where its format allows that.

The order of the blocks depends on nothing but the source's bytes, so that every rank and every resume reads the same.
"""

import math
import mmap
import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import datasets
import pandas as pd

from .datasets import DatasetPart, open_parquet, read_parquet
from .json_files import read_jsonl
from .lines import COMPRESSED_ENDINGS, Excerpt, Record, read_lines, seekable_encoding
from .sources import FilePart, Part
from .tables import Table
from .text_formats import read_fasta, read_paragraphs, read_text, read_wikiextractor

BLOCK_BYTES = 1 << 16
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples fill the unit interval evenly, however few of them are taken
_USUAL_COMPRESSION, _USUAL_ROW_BYTES = 3, 1024
_UNKNOWN_BYTES = 1 << 30  # the size that each shard of a stream is taken to have

Block = tuple[Iterable[Record], float]  # records, and the bytes of the source that they stand for
Blocks = Callable[[Counter[str]], Iterator[Block]]  # starts a pass, which counts what it skips

_LINE_END = rb"(?:\r\n|\r(?!\n)|\n)"
# The formats in which a record's start can be found from any offset: the reader, and what comes before a record.
_SEEKABLE = {
    "text": (read_text, _LINE_END),
    "jsonl": (read_jsonl, _LINE_END),
    "paragraphs": (read_paragraphs, rb"\n[ \t\r]{0,99}\n"),
    "fasta": (read_fasta, rb"\n(?=>)"),
    "wikiextractor": (read_wikiextractor, rb'</doc>\s{0,99}\n(?=<doc id=")'),
}
_LONGEST_SEPARATOR = 128  # bytes that any of those patterns looks at


@dataclass(frozen=True)
class Section:
    """As much of a part as can be read by itself: usually all of it, or else a row group or a shard."""

    part: Part
    size: float  # in bytes of text; an estimate for a compressed file
    blocks: Blocks
    stays_open: bool = False  # whether reading it holds a file, or much memory, between two blocks
    has_known_size: bool = True


def spread(total: int) -> Iterator[int]:
    """Yield each number below `total` once, starting with 0, so that any first few lie all over that range."""
    stride = next(step for step in count(max(1, round(GOLDEN_RATIO * total))) if math.gcd(step, total) == 1)
    return (number * stride % total for number in range(total))


def _in_order(read: Callable[[Counter[str]], Iterator[Record]], skipped: Counter[str]) -> Iterator[Block]:
    block, size = list[Record](), 0
    for record in read(skipped):
        block.append(record)
        size += 1 + sum(len(str(value).encode(errors="replace")) for value in record.values.values())
        if size >= BLOCK_BYTES:
            yield block, size
            block, size = [], 0
    yield block, size


def _from_memory(part: Part, skipped: Counter[str]) -> Iterator[Block]:
    """Spread the blocks of a format that is read whole anyway."""
    blocks = list(_in_order(part.records, skipped))
    return (blocks[number] for number in spread(len(blocks)))


def _excerpt(part: FilePart, separator: bytes, number: int) -> Excerpt | None:
    """Return the records whose separator starts in this block of the file, and in block 0 the first record too."""
    pattern, low, high = re.compile(separator), number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES
    with part.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = 0
        if number:
            first = pattern.search(content, low, high + _LONGEST_SEPARATOR)
            if first is None or first.start() >= high:
                return None
            start = first.end()
        following = pattern.search(content, high)
        end = following.end() if following else len(content)
    return Excerpt(part.path, start, end) if start < end else None


def _from_lines(part: FilePart, form: str, encoding: str, skipped: Counter[str]) -> Iterator[Block]:
    read, separator = _SEEKABLE[form]
    for number in spread(math.ceil(part.path.stat().st_size / BLOCK_BYTES)):
        if excerpt := _excerpt(part, separator, number):
            yield read(excerpt, encoding), excerpt.end - excerpt.start


def _row_starts(table: Table) -> list[int]:
    """Return offsets about a block apart at which a row starts. A quoted cell may hold line ends, so all is scanned."""
    delimiter = re.escape(table.delimiter.encode())
    cell = rb"[^%b\r\n]*+" % delimiter
    if table.options.quoting != "none":
        cell = rb'(?:%b"(?:[^"]++|"")*+"|(?!%b")%b)' % (*[(b" *+" if table.delimiter != " " else b"")] * 2, cell)
    row = re.compile(rb"%b(?:%b%b)*+%b" % (cell, delimiter, cell, _LINE_END))
    with table.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        starts, rows = [0], 0
        at = len(BOM_UTF8) if content[: len(BOM_UTF8)] == BOM_UTF8 else 0
        while match := row.match(content, at):  # the reader names a row that does not match
            at, rows = match.end(), rows + 1
            if at - starts[-1] >= BLOCK_BYTES and rows >= table.header_line:
                starts.append(at)
        return starts if starts[-1] == len(content) else [*starts, len(content)]


def _from_table(part: FilePart, encoding: str, skipped: Counter[str]) -> Iterator[Block]:
    if (table := part.table()) is None:
        return
    starts = _row_starts(table)
    for number in spread(len(starts) - 1):
        excerpt = Excerpt(part.path, starts[number], starts[number + 1])
        rows = replace(table, header_line=0) if number else table
        yield rows.records(read_lines(excerpt, encoding, keep_ends=True), skipped), excerpt.end - excerpt.start


def _row_group(part: FilePart, group: int, skipped: Counter[str]) -> Iterator[Record]:
    return read_parquet(part.path, None, [group])


def _file_sections(part: FilePart) -> list[Section]:
    size, form = part.path.stat().st_size, part.format
    if form == "parquet":
        with open_parquet(part.path) as file:
            sizes = [file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)]
        blocks = [partial(_in_order, partial(_row_group, part, group)) for group in range(len(sizes))]
        return [Section(part, *each, stays_open=True) for each in zip(sizes, blocks, strict=True)]
    if form in ("json", "spreadsheet"):
        return [Section(part, size, partial(_from_memory, part), stays_open=True)]
    if (encoding := seekable_encoding(part.path, part.options.encoding)) and form in _SEEKABLE:
        return [Section(part, size, partial(_from_lines, part, form, encoding))]
    if encoding and form in ("csv", "tsv") and (part.options.delimiter or ",").isascii():
        return [Section(part, size, partial(_from_table, part, encoding))]
    factor = _USUAL_COMPRESSION if part.path.suffix.lower() in COMPRESSED_ENDINGS else 1
    return [Section(part, size * factor, partial(_in_order, part.records), stays_open=True)]


def _from_rows(part: DatasetPart, row_bytes: float, skipped: Counter[str]) -> Iterator[Block]:
    data, rows = part.dataset, math.ceil(BLOCK_BYTES / row_bytes)
    for number in spread(math.ceil(len(data) / rows)):
        start, end = number * rows, min(len(data), (number + 1) * rows)
        some = data.select(range(start, end)) if isinstance(data, datasets.Dataset) else data[start:end]
        yield replace(part, dataset=some).records(skipped), (end - start) * row_bytes


def _shard(part: DatasetPart, number: int, skipped: Counter[str]) -> Iterator[Record]:
    return replace(part, dataset=part.dataset.shard(part.dataset.num_shards, number)).records(skipped)


def _dataset_sections(part: DatasetPart) -> list[Section]:
    data = part.dataset
    if isinstance(data, datasets.Dataset | Sequence | pd.DataFrame):
        table = part.dataset.data if isinstance(data, datasets.Dataset) else None
        row_bytes = table.nbytes / table.num_rows if table and table.nbytes else _USUAL_ROW_BYTES
        return [Section(part, len(data) * row_bytes, partial(_from_rows, part, row_bytes))]
    shards = [partial(_shard, part, number) for number in range(getattr(data, "num_shards", 0))]
    readers = shards if len(shards) > 1 else [part.records]
    return [
        Section(part, _UNKNOWN_BYTES, partial(_in_order, read), stays_open=True, has_known_size=False)
        for read in readers
    ]


def sections_of(part: Part) -> list[Section]:
    if isinstance(part, FilePart):
        return _file_sections(part)
    if isinstance(part, DatasetPart):
        return _dataset_sections(part)
    return [Section(part, _UNKNOWN_BYTES, partial(_in_order, part.records), has_known_size=False)]
