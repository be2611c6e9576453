"""CSV, TSV and workbooks. Every cell stays the text that was typed: `NA` and `007` too."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from ..errors import UsageError, as_usage_error
from ..options.base import ReadOptions
from .columns import KNOWN_NAMES, TEXT_NAMES, is_prose
from .lines import MAX_DOCUMENT_CHARS, Line, Record, plain_name, too_long

_SAMPLE_LINES = 200
_LONGEST_PREAMBLE = 30
Row = tuple[int, list[str]]


def _rows(lines: Iterable[Line], delimiter: str, quoted: bool, path: Path, strips: bool = True) -> Iterator[Row]:
    """With `strips`, spaces after a separator are passed over, so that `a, "b, c"` has two cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARS))
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": strips and delimiter != " ", "strict": True}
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
    """Return whether no cell is a sentence. Beside a text's usual name, a name may be a question, such as `urgent?`."""
    names = [cell.strip() for cell in cells if cell.strip()]
    marks = ".!" if {"text", "sentence"} & set(map(plain_name, names)) else ".!?"
    return all(len(name.split()) <= 3 and name[-1] not in marks and any(map(str.isalpha, name)) for name in names)


class _Guess(NamedTuple):
    delimiter: str
    header: Row
    named: bool  # the header has a column by a name that we look for
    fit: float  # the share of the rows that are as wide as the header
    body: list[list[str]]  # those rows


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
    alike = [cells for cells in body if len(cells) == len(header[1])]
    return _Guess(delimiter, header, bool(names), len(alike) / len(body), [c for c in alike if c != header[1]])


def _is_header(guess: _Guess) -> bool:
    """Return whether the row names the columns. A name does not occur in its column, and is known or is unlike it."""
    columns = [(name, values) for name, *values in zip(guess.header[1], *guess.body, strict=True) if name.strip()]
    unknown = [(name, values) for name, values in columns if plain_name(name) not in KNOWN_NAMES]
    if len(columns) - len(unknown) < 2 and any(name in values for name, values in unknown if len(columns) > 1):
        return False
    stands_out = any(
        len(name.split()) == 1 and 2 * sum(is_prose(x) or not any(map(str.isalpha, x)) for x in values) >= len(values)
        for name, values in unknown
    )
    return guess.named or (_looks_like_names(guess.header[1]) and (len(unknown) < len(columns) or stands_out))


def _swallows_a_tab(cells: list[str], width: int) -> bool:
    """Most TSV files do not quote, so one cell's opening mark may seem to be closed by another's."""
    lines = "\t".join(cells).replace("\r", "\n").split("\n")
    also_fits_unquoted = all(line.count("\t") < width for line in lines)
    return also_fits_unquoted and any("\t" in cell and (len(lines) > 1 or len(cells) < width) for cell in cells)


@dataclass(frozen=True)
class Table:
    """How a table is written."""

    path: Path
    options: ReadOptions
    delimiter: str
    header_line: int  # 0 if there is none
    header: list[str]
    names: list[str]
    is_spaced: bool  # whether a space follows each separator of the header

    def records(
        self, lines: Iterable[Line], skipped: Counter[str], verbatim: bool = False, every_row: bool = False
    ) -> Iterator[Record]:
        """Yield each row by column name. The lines must keep their ends.

        `verbatim` keeps the spaces that start a cell, for character offsets. With `every_row`, a row that repeats the
        header is a record, and an empty line is none unless the table has a single column.
        """
        path, names, quoting = self.path, self.names, self.options.quoting
        may_repeat = not every_row and not KNOWN_NAMES.isdisjoint(map(plain_name, self.header))  # in joined files
        for number, cells in _rows(lines, self.delimiter, quoting != "none", path, not verbatim or self.is_spaced):
            if number <= self.header_line:
                skipped["above the header"] += number < self.header_line and _filled(cells) > 0
            elif cells == self.header and may_repeat:
                skipped["a repeated header"] += 1
            elif _filled(cells[len(names) :]):
                raise UsageError(
                    f"{path}, line {number}: {len(cells)} cells, where the header has {len(names)}. "
                    f"Quote the cells that hold {self.delimiter!r}, or name another --delimiter"
                )
            elif self.delimiter == "\t" and quoting is None and _swallows_a_tab(cells, len(names)):
                raise UsageError(
                    f"{path}, line {number}: a quoted cell runs over tabs into other cells. "
                    "Pass --quoting csv if it is one cell, or --quoting none if the marks are part of the text"
                )
            elif not (every_row and len(names) > 1 and len(cells) < 2 and not _filled(cells)):
                yield Record(number, dict(zip(names, cells, strict=False)))


def find_table(path: Path, lines: Iterable[Line], options: ReadOptions, kind: str) -> Table | None:
    """Find the separator and the header from the first lines. Returns None for an empty table."""
    usual = "\t" if kind == "tsv" else ","
    sample = list(islice(lines, _SAMPLE_LINES + (options.header_line or 0)))
    delimiters = options.delimiter or dict.fromkeys(usual + ",;\t|")
    guesses = [guess for delimiter in delimiters if (guess := _guess(sample, delimiter, options, path))]
    if not guesses:
        if any(_filled(cells) for _, cells in _rows(sample, usual, options.quoting != "none", path)):
            raise UsageError(f"{path} has no header at line {options.header_line}; check --header_line")
        return None
    best = max(guesses, key=lambda g: (g.named, len(g.header[1]) > 1 and g.fit > 0.5, g.fit, len(g.header[1])))
    if guesses[0].header == (1, ["text"]) and guesses[0].fit == 1:  # no title, even if a later row is like a header
        best = guesses[0]
    header_line, header = best.header
    if options.header_line == 0:
        header_line, header = 0, []
    elif options.header_line is None and not _is_header(best):
        raise UsageError(
            f"{path}, line {header_line}: this does not look like a header. "
            "Give the header's line with --header_line, or --header_line 0 if there is none"
        )
    names = [cell.strip() or str(place) for place, cell in enumerate(header or [""] * len(best.header[1]), 1)]
    if repeated := [name for name, count in Counter(map(plain_name, names)).items() if count > 1]:
        raise UsageError(f"{path}, line {header_line}: two columns are called {repeated[0]!r}; rename one")
    is_spaced = f"{best.delimiter} " in sample[best.header[0] - 1][1]
    return Table(path, options, best.delimiter, header_line, header, names, is_spaced)


def _cell_text(value: object) -> str:
    """A workbook stores every number as a float, and shows 15 digits of it."""
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _chosen_sheet(book: CalamineWorkbook, path: Path, wanted: str | None) -> CalamineSheet | None:
    """Return the named sheet, or the only visible one that holds anything."""
    if wanted is not None:
        if wanted not in book.sheet_names:
            raise UsageError(f"{path} has no sheet {wanted!r}; choose one of {book.sheet_names} with --sheet")
        return book.get_sheet_by_name(wanted)
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    sheets = [book.get_sheet_by_name(each.name) for each in book.sheets_metadata if (each.typ, each.visible) == shown]
    filled = [sheet for sheet in sheets if sheet.height]
    if len(filled) > 1:
        raise UsageError(f"{path} has several sheets; choose one of {[sheet.name for sheet in filled]} with --sheet")
    return filled[0] if filled else None


def spreadsheet_lines(path: Path, sheet_name: str | None) -> Iterator[Line]:
    """Yield each row of a sheet as one line of CSV, with the row's number. A formula gives its stored value."""
    damaged = as_usage_error(f"{path} cannot be read as a spreadsheet", CalamineError, OSError)
    with damaged, CalamineWorkbook.from_path(path) as book:
        if (sheet := _chosen_sheet(book, path, sheet_name)) is None:
            return
        rows = sheet.to_python(skip_empty_area=False)
        for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():  # a cell that spans rows stands in each
            for row in rows[top + 1 : bottom + 1]:
                row[left] = rows[top][left]
    for number, row in enumerate(rows, 1):
        line = io.StringIO()
        csv.writer(line).writerow(map(_cell_text, row))
        yield number, line.getvalue()
