"""JSON Lines, which are read a line at a time, and JSON, which is read whole."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import UsageError, as_usage_error
from .lines import Line, Record, TextFile, read_lines, read_pieces

_DECODER = json.JSONDecoder(strict=False)
_VALUE_START = re.compile(r"\S")


@contextmanager
def _parsing(path: TextFile, first_line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except (RecursionError, MemoryError, ValueError) as error:
        raise UsageError(f"{path}, line {first_line}: JSON that is nested too deep, or too large for memory") from error


def is_annotated_pair(value: object) -> bool:
    """spaCy's training data is `[text, {"entities": [...]}]`."""
    match value:
        case [str(), {"entities": list()}] | [str(), [[int(), int(), str()], *_]] | [str(), []]:
            return True
    return False


def _record(number: int, value: Any) -> Record:
    if is_annotated_pair(value):
        return Record(
            number, {"text": value[0], **(value[1] if isinstance(value[1], dict) else {"entities": value[1]})}
        )
    column = "input_ids" if isinstance(value, list) else "text"
    return Record(number, value if isinstance(value, dict) else {column: value})


def starts_json_lines(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(_DECODER.decode(line), dict)
    return False


def read_jsonl(path: TextFile, encoding: str | None) -> Iterator[Record]:
    return parse_json_lines(read_lines(path, encoding), path)


def parse_json_lines(lines: Iterable[Line], path: TextFile) -> Iterator[Record]:
    for number, line in lines:
        with _parsing(path, number):
            value = _DECODER.decode(line.rstrip()) if line.strip() else {}
        yield _record(number, value)


def _unwrap(whole: dict[str, Any], path: Path) -> list[Any]:
    """The rows of a file that is one object: `{"data": [...]}`, a list or a mapping for each column, or one row."""
    values = list(whole.values())
    tables = [v for v in values if isinstance(v, list) and v and all(isinstance(row, dict) for row in v)]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list) and not tables:
        with as_usage_error(f"{path}: its 'data' do not match its 'columns'", ValueError, TypeError):
            return [dict(zip(whole["columns"], row, strict=True)) for row in whole["data"]]
    if isinstance(rows := whole.get("annotations"), list):
        if isinstance(whole.get("data"), dict):  # one task of Label Studio
            return [whole]
        if any(map(is_annotated_pair, rows)):  # of an annotator for spaCy
            return rows
    if len(tables) == 1 and not isinstance(whole.get("text"), str):
        return tables[0]
    one_row_of_ids = isinstance(ids := whole.get("input_ids"), list) and ids and isinstance(ids[0], int)
    if values and not one_row_of_ids and all(isinstance(v, list) and len(v) == len(values[0]) for v in values):
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(v, dict) for v in values):
        by_column = all(v.keys() == values[0].keys() for v in values) and all(map(str.isdigit, values[0]))
        return [{name: column[key] for name, column in whole.items()} for key in values[0]] if by_column else values
    return [whole]


def read_json(path: Path, encoding: str | None) -> Iterator[Record]:
    """Read an array of rows, values one after another, or one object that holds the rows."""
    values, at = [], 0
    with _parsing(path, 1):
        text = "".join(piece for _, piece in read_pieces(path, encoding))
        while start := _VALUE_START.search(text, at):
            value, at = _DECODER.raw_decode(text, start.start())
            values.append(value)
    values = [_unwrap(values[0], path)] if len(values) == 1 and isinstance(values[0], dict) else values
    rows = (row for value in values for row in (value if isinstance(value, list) else [value]))
    return (_record(number, row) for number, row in enumerate(rows, 1))
