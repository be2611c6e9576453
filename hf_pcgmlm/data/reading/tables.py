"""CSV and TSV. Every cell stays the text that was typed: `NA` and `007` too."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...config.reading import ReadOptions
from ...errors import UsageError
from .columns import TEXT_NAMES
from .lines import Line, read_lines, too_long
from .records import MAX_DOCUMENT_CHARS, Record, plain_name

_SAMPLE_LINES = 200
_LONGEST_PREAMBLE = 30
Row = tuple[int, list[str]]


def _rows(lines: Iterable[Line], delimiter: str, quoted: bool, path: Path) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": delimiter != " ", "strict": True}
    reader = csv.reader((line for _, line in lines), quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, **dialect)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{path}, line {number}") from error
        raise UsageError(
            f"{path}, line {number}: a quotation mark is out of place or never closed; mend it, "
            "or pass --quoting none if the marks are part of the text"
        ) from error


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _looks_like_names(cells: list[str]) -> bool:
    names = [cell.strip() for cell in cells if cell.strip()]
    return all(len(name.split()) <= 3 and name[-1] not in ".!?" and any(map(str.isalpha, name)) for name in names)


class _Guess(NamedTuple):
    delimiter: str
    header: Row
    named: bool  # the header has a column by a name that we look for
    fit: float  # the share of the rows that are as wide as the header


def _guess(sample: list[Line], delimiter: str, options: ReadOptions, path: Path) -> _Guess | None:
    rows: list[Row] = []
    with suppress(UsageError):  # the sample may end inside a cell; the real pass reports real faults
        for row in _rows(sample, delimiter, options.quoting != "none", path):
            if _filled(row[1]) and not sample[row[0] - 1][1].lower().startswith(("sep=", '"sep=')):
                rows.append(row)
    if options.header_line:
        rows = [row for row in rows if row[0] >= options.header_line]
    if not rows:
        return None
    wanted = {plain_name(options.text_column)} if options.text_column else set(TEXT_NAMES)
    head = rows[:1] if options.header_line is not None else rows[:_LONGEST_PREAMBLE]
    width = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]
    fullest = max(_filled(cells) for _, cells in rows if len(cells) == width)
    # A title is narrower than the table, or has one cell filled. The header is the first row that is no title.
    first = next((r for r in head if len(r[1]) >= width and _filled(r[1]) >= min(2, fullest)), head[0])
    names = [r for r in head if wanted & set(map(plain_name, r[1]))]
    names = [r for r in names if options.text_column or _looks_like_names(r[1])]
    if width == 1:
        names = [r for r in names if r is first or options.text_column or plain_name(r[1][0]) == "text"]
    elif _looks_like_names(first[1]):
        names = [r for r in names if r[0] <= first[0]]
    header = next((r for r in names if len(r[1]) >= width), names[0] if names else first)
    body = [cells for number, cells in rows if number >= header[0]]
    return _Guess(delimiter, header, bool(names), sum(len(cells) == len(header[1]) for cells in body) / len(body))


def _swallows_a_tab(cells: list[str], lines: list[str], width: int) -> bool:
    """Most TSV files do not quote, so one cell's opening mark may seem to be closed by another's."""
    also_fits_unquoted = all(line.count("\t") < width for line in lines)
    return also_fits_unquoted and any("\t" in cell and (len(lines) > 1 or len(cells) < width) for cell in cells)


def _with_leading_spaces(cells: list[str], lines: list[str], delimiter: str, quoted: bool) -> list[str]:
    """Spaces after a separator are passed over so that `a, "b, c"` has two cells. An unquoted cell gets them back."""
    if not any(line.startswith(" ") or f"{delimiter} " in line for line in lines):
        return cells
    with suppress(csv.Error):
        exact = next(csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE))
        if len(exact) == len(cells):
            return [spaced if spaced.lstrip(" ") == cell else cell for spaced, cell in zip(exact, cells, strict=True)]
    return cells


def _rows_and_lines(path: Path, options: ReadOptions, delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's number and cells, and the lines that it was parsed from. A line end inside a cell stays as it is."""
    lines: list[str] = []

    def remembered() -> Iterator[Line]:
        for line in read_lines(path, options.encoding, keep_ends=True):
            lines.append(line[1])
            yield line

    for number, cells in _rows(remembered(), delimiter, options.quoting != "none", path):
        yield number, cells, lines
        lines.clear()


def read_table(
    path: Path, options: ReadOptions, usual: str, skipped: Counter[str], verbatim: bool, every_row: bool
) -> Iterator[Record]:
    """Find the separator and the header, then yield each row by column name.

    Args:
        usual: the separator that the file's ending suggests.
        verbatim: keep the spaces at the start of a cell, for character offsets.
        every_row: the records are the table's rows, one for one. A row that repeats the header is one, and an empty
            line is none unless the table has a single column.
    """
    sample = list(islice(read_lines(path, options.encoding), _SAMPLE_LINES + (options.header_line or 0)))
    delimiters = options.delimiter or dict.fromkeys(usual + ",;\t|")
    guesses = [guess for delimiter in delimiters if (guess := _guess(sample, delimiter, options, path))]
    if not guesses:
        if any(_filled(cells) for _, cells in _rows(sample, usual, options.quoting != "none", path)):
            raise UsageError(f"{path} has no header at line {options.header_line}; check --header_line")
        return
    best = max(guesses, key=lambda g: (g.named, len(g.header[1]) > 1 and g.fit > 0.5, g.fit, len(g.header[1])))
    if guesses[0].header == (1, ["text"]) and guesses[0].fit == 1:  # no title, even if a later row is like a header
        best = guesses[0]
    header_line, header = best.header
    if options.header_line == 0:
        header_line, header = 0, []
    elif options.header_line is None and not best.named and not _looks_like_names(header):
        raise UsageError(
            f"{path}, line {header_line}: this does not look like a header. "
            "Give the header's line with --header_line, or --header_line 0 if there is none"
        )
    names = [cell.strip() or str(place) for place, cell in enumerate(header or [""] * len(best.header[1]), 1)]
    if repeated := [name for name, count in Counter(map(plain_name, names)).items() if count > 1]:
        raise UsageError(f"{path}, line {header_line}: two columns are called {repeated[0]!r}; rename one")
    for number, cells, lines in _rows_and_lines(path, options, best.delimiter):
        if number <= header_line:
            skipped["above the header"] += number < header_line and _filled(cells) > 0
        elif header and cells == header and not every_row:
            skipped["a repeated header"] += 1
        elif _filled(cells[len(names) :]):
            raise UsageError(
                f"{path}, line {number}: {len(cells)} cells, where the header has {len(names)}. "
                f"Quote the cells that hold {best.delimiter!r}, or name another --delimiter"
            )
        elif best.delimiter == "\t" and options.quoting is None and _swallows_a_tab(cells, lines, len(names)):
            raise UsageError(
                f"{path}, line {number}: a quoted cell runs over tabs into other cells. "
                "Pass --quoting csv if it is one cell, or --quoting none if the marks are part of the text"
            )
        elif not (every_row and len(names) > 1 and len(cells) < 2 and not _filled(cells)):
            if verbatim:
                cells = _with_leading_spaces(cells, lines, best.delimiter, options.quoting != "none")
            yield Record(number, dict(zip(names, cells, strict=False)))
