"""Data in memory, read as a file is: a `Dataset`, a DataFrame, or a list of strings or dicts."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import datasets
import pandas as pd
from datasets import ClassLabel

from ...errors import UsageError
from .records import Record

_FRAME_ROWS = 4096  # of a DataFrame, converted at a time


def numbered_records(rows: Iterable[dict[str, Any]], features: Mapping[str, object]) -> Iterator[Record]:
    """A `ClassLabel`'s number becomes its name, and -1 becomes None."""
    kinds = {name: getattr(kind, "feature", kind) for name, kind in features.items()}
    classes = {name: dict(enumerate(kind.names)) for name, kind in kinds.items() if isinstance(kind, ClassLabel)}
    for number, row in enumerate(rows, 1):
        for name, names in classes.items():
            row[name] = list(map(names.get, row[name])) if isinstance(row[name], list) else names.get(row[name])
        yield Record(number, row)


def _plain(value: object) -> object:
    """A cell of NumPy, pandas or torch as the Python value that a JSON file would give."""
    if value is pd.NA or value is pd.NaT:
        return None
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(inner) for name, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value


def _rows(data: Iterable[object]) -> Iterator[object]:
    if isinstance(data, pd.DataFrame):
        for start in range(0, len(data), _FRAME_ROWS):
            yield from data.iloc[start : start + _FRAME_ROWS].to_dict("records")
    else:
        yield from data


@dataclass
class MemoryPart:
    name: str
    dataset: Iterable[object]

    def __post_init__(self) -> None:
        if isinstance(self.dataset, pd.DataFrame) and self.dataset.columns.has_duplicates:
            twice = self.dataset.columns[self.dataset.columns.duplicated()][0]
            raise UsageError(f"{self} has two columns called {twice!r}; rename one")

    def __str__(self) -> str:
        return self.name

    def where(self, record: Record) -> str:
        return f"{self}, item {record.number - 1}"

    def digest(self) -> str:
        content = hashlib.sha256()
        for record in self.records(Counter()):
            content.update(ascii(record.values).encode())
        return content.hexdigest()

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        features = getattr(self.dataset, "features", None)
        rows = (self._as_dict(number, _plain(row)) for number, row in enumerate(_rows(self.dataset)))
        return numbered_records(rows, features if isinstance(features, datasets.Features) else {})

    def _as_dict(self, number: int, row: object) -> dict[str, object]:
        if isinstance(row, dict):
            return row
        if isinstance(row, str) or row is None or row != row:  # pandas writes a missing text as NaN
            return {"text": row}
        raise UsageError(
            f"{self}, item {number} is a {type(row).__name__}; give strings, or dicts of column names and values"
        )
