"""Rows that another library holds: a `Dataset` on disk, on the Hub or in memory, a DataFrame, a list, or Parquet."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import ClassLabel, Features

from ..errors import UsageError, as_usage_error
from ..utils.paths import file_digest
from .lines import Record

_BATCH = 256  # rows that are converted at a time


def _numbered(rows: Iterable[Any], features: Mapping[str, object], source: str, first: int = 1) -> Iterator[Record]:
    """A `ClassLabel`'s number becomes its name, and -1 becomes None."""
    kinds = {name: getattr(kind, "feature", kind) for name, kind in features.items()}
    classes = {name: dict(enumerate(kind.names)) for name, kind in kinds.items() if isinstance(kind, ClassLabel)}
    for number, row in enumerate(rows, first):
        row = {"text": row} if isinstance(row, str) or row is None or row != row else row  # pandas' missing text is NaN
        if not isinstance(row, dict):
            raise UsageError(f"{source} {number} is a {type(row).__name__}; give strings, or dicts of columns")
        for name, names in classes.items():
            row[name] = list(map(names.get, row[name])) if isinstance(row[name], list) else names.get(row[name])
        yield Record(number, row, source=source)


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    refusal = as_usage_error(f"{path} is not a whole Parquet file", pa.ArrowException, OSError, ValueError)
    with refusal, pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield file


def read_parquet(path: Path, encoding: str | None, row_groups: list[int] | None = None) -> Iterator[Record]:
    with open_parquet(path) as file:
        rows = (row for batch in file.iter_batches(_BATCH, row_groups) for row in batch.to_pylist())
        by_datasets = b"huggingface" in (file.schema_arrow.metadata or {})
        yield from _numbered(rows, Features.from_arrow_schema(file.schema_arrow) if by_datasets else {}, "")


def _plain(value: object) -> object:
    """Return a cell of NumPy, pandas or torch as the Python value that a JSON file would give."""
    value = None if value is pd.NA or value is pd.NaT else value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): _plain(inner) for name, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value


@dataclass
class DatasetPart:
    name: str
    dataset: Any
    origin: str  # "disk" if `name` is a folder that `save_to_disk` wrote, "hub" or "memory"
    format = "dataset"

    def __str__(self) -> str:
        return self.name

    def digest(self) -> str:
        if self.origin == "memory":
            content = hashlib.sha256()
            for record in self.records(Counter()):
                content.update(ascii(record.values).encode())
            return content.hexdigest()
        files = sorted(Path(self.name).glob("*.arrow"))
        return ",".join(map(file_digest, files)) if self.origin == "disk" else self.dataset._fingerprint

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        data, features = self.dataset, getattr(self.dataset, "features", None)
        features = features if isinstance(features, Features) else {}
        if isinstance(frame := data, pd.DataFrame):
            if frame.columns.has_duplicates:
                raise UsageError(f"{self} has two columns called {frame.columns[frame.columns.duplicated()][0]!r}")
            data = (r for at in range(0, len(frame), _BATCH) for r in frame.iloc[at : at + _BATCH].to_dict("records"))
        if self.origin == "memory":
            yield from _numbered(map(_plain, data), features, f"{self}, item", first=0)
        else:
            with as_usage_error(f"{self} could not be read", pa.ArrowException, OSError, ValueError):
                yield from _numbered(data.with_format(None), features, f"{self}, row")
