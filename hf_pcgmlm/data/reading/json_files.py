"""JSON and JSON Lines, read a value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import UsageError, as_usage_error
from .lines import read_lines, read_pieces, too_long
from .records import MAX_DOCUMENT_CHARS, Record

MAX_NESTING = 200
_TOO_DEEP = f"JSON nested deeper than {MAX_NESTING} levels, the limit"
_DECODER = json.JSONDecoder(strict=False)
_WHITESPACE = re.compile(r"\s*")
_STRINGS = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')


def _check_nesting(text: str, path: Path, number: int) -> None:
    if text.count("[") + text.count("{") > MAX_NESTING:
        depth = 0
        for bracket in re.finditer(r"[\[\]{}]", _STRINGS.sub("", text)):
            depth += 1 if bracket[0] in "[{" else -1
            if depth > MAX_NESTING:
                raise UsageError(f"{path}, line {number}: {_TOO_DEEP}")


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


def read_jsonl(path: Path, encoding: str | None, with_empty_lines: bool = True) -> Iterator[Record]:
    for number, line in read_lines(path, encoding):
        if line.isspace() and not with_empty_lines:
            continue
        _check_nesting(line, path, number)
        try:
            value = _DECODER.decode(line) if line.strip() else {}
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: not valid JSON ({getattr(error, 'msg', error)})") from error
        yield _record(number, value)


class _Scanner:
    """A window on the file that grows until it holds the next value."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self.pieces = path, read_pieces(path, encoding)
        self.text, self.at, self.line = "", 0, 1

    def _grow(self) -> bool:
        parts, size = [self.text[self.at :]], 0
        for _, piece in self.pieces:
            parts.append(piece)
            if (size := size + len(piece)) > max(len(parts[0]), 1 << 16):
                break
        self.text, self.at = "".join(parts), 0
        return size > 0

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def peek(self) -> str:
        """The next character that is not whitespace, or "" at the end."""
        while True:
            self.advance(_WHITESPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._grow():
                return self.text[self.at : self.at + 1]

    def value(self) -> object:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                if end == len(self.text) and self._grow():  # a number may go on
                    continue
                end = min(end, len(self.text))
                _check_nesting(self.text[self.at : end], self.path, self.line)
                self.advance(end)
                return value
            except RecursionError:
                raise UsageError(f"{self.path}, line {self.line}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.at, error.pos)
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if unfinished and len(self.text) - self.at > MAX_DOCUMENT_CHARS:
                    raise too_long(f"{self.path}, line {self.line}") from error
                if not (unfinished and self._grow()):
                    begun = f", in the value that starts on line {self.line}" if line != self.line else ""
                    raise UsageError(f"{self.path}, line {line}: not valid JSON ({error.msg}){begun}") from error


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
    """An array of rows, values one after another, or one object that holds the rows."""
    scanner, first = _Scanner(path, encoding), True
    while start := scanner.peek():
        if start == "[":
            scanner.advance(scanner.at + 1)
            while scanner.peek() != "]":
                yield _record(scanner.line, scanner.value())
                if scanner.peek() == ",":
                    scanner.advance(scanner.at + 1)
                elif scanner.peek() != "]":
                    raise UsageError(f"{path}, line {scanner.line}: not valid JSON (expected ',' or ']')")
            scanner.advance(scanner.at + 1)
        else:
            line, value = scanner.line, scanner.value()
            rows = _unwrap(value, path) if first and isinstance(value, dict) and not scanner.peek() else [value]
            yield from (_record(line, row) for row in rows)
        first = False
