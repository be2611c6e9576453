"""Excel's and LibreOffice's workbooks, as the lines of the CSV file that they would save."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from ...errors import UsageError, as_usage_error
from .lines import Line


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
