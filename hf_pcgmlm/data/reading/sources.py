"""Files, folders, globs, saved datasets and Hub datasets, as parts that yield records."""

import hashlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol
from zipfile import BadZipFile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ...config.reading import ReadOptions
from ...errors import UsageError, as_usage_error
from ...utils.paths import InMemory, Paths, as_list, matches
from .formats import READERS, format_of
from .json_files import read_jsonl
from .lines import read_lines
from .memory import MemoryPart, numbered_records
from .records import Record
from .tables import read_table

_BATCH = 256
_SYSTEM_FILES = ("_SUCCESS", "__MACOSX", "Thumbs.db", "desktop.ini")


class Part(Protocol):
    """One file, or one split of a dataset. `str` gives its name."""

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        """A new pass over the records, each time that it is called. It counts in `skipped` what it leaves out."""

    def where(self, record: Record) -> str:
        """The record's place, for a message."""

    def digest(self) -> str:
        """Changes whenever the content does."""


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass
class FilePart:
    path: Path
    options: ReadOptions
    labelled: bool = False
    every_row: bool = False  # for `predict`, which answers each record: see `read_table`

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise UsageError(f"{self.path} is not a regular file; it is read more than once, so save it to disk first")
        self.format = format_of(self.path, self.options, self.labelled)

    def __str__(self) -> str:
        return str(self.path)

    def where(self, record: Record) -> str:
        return f"{self}, {'row' if self.format == 'parquet' else 'line'} {record.number}"

    def for_prediction(self, tags: Collection[str]) -> "FilePart":
        """This file with no record left out. Short lines look like CoNLL, so it is that only if it has these tags."""
        if tags and self.format != "conll" and (tagged := replace(self, labelled=True)).format == "conll":
            with suppress(UsageError):
                found = [tag for record in islice(tagged.records(Counter()), 50) for tag in record.values["labels"]]
                if sum(tag in tags for tag in found) > 0.8 * len(found):
                    return tagged
        return replace(self, every_row=True)

    def digest(self) -> str:
        return f"{self.format}:{_file_digest(self.path)}"

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        if self.format == "text":
            return (Record(number, {"text": line}) for number, line in read_lines(self.path, self.options.encoding))
        if self.format in ("csv", "tsv"):
            usual, verbatim = "," if self.format == "csv" else "\t", self.labelled or self.every_row
            return read_table(self.path, self.options, usual, skipped, verbatim, self.every_row)
        if self.format == "jsonl":
            return read_jsonl(self.path, self.options.encoding, with_empty_lines=not self.every_row)
        if self.format == "parquet":
            return self._parquet()
        return READERS[self.format](self.path, self.options.encoding)

    def _parquet(self) -> Iterator[Record]:
        refusal = as_usage_error(f"{self.path} is not a whole Parquet file", pa.ArrowException, OSError, ValueError)
        with refusal, pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
            by_datasets = b"huggingface" in (file.schema_arrow.metadata or {})
            features = datasets.Features.from_arrow_schema(file.schema_arrow) if by_datasets else {}
            yield from numbered_records(rows, features)


@dataclass
class DatasetPart:
    name: str
    dataset: datasets.Dataset | datasets.IterableDataset
    saved: bool = False  # whether `name` is the folder that `save_to_disk` wrote

    def __str__(self) -> str:
        return self.name

    def where(self, record: Record) -> str:
        return f"{self}, row {record.number}"

    def digest(self) -> str:
        if self.saved:
            return ",".join(_file_digest(path) for path in sorted(Path(self.name).glob("*.arrow")))
        return self.dataset._fingerprint

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        with as_usage_error(f"{self} could not be read", pa.ArrowException, OSError, ValueError):
            yield from numbered_records(self.dataset.with_format(None), self.dataset.features or {})


def _splits(name: str, found: Mapping[str, datasets.Dataset], saved: bool) -> tuple[list[Part], list[Part]]:
    """The training split of a dataset, and its validation split if it has one."""
    if "train" not in found and len(found) != 1:
        raise UsageError(f"{name} has no split called train, only {list(found)}")
    train = "train" if "train" in found else next(iter(found))
    validation = [split for split in ("validation", "valid", "dev") if split in found and split != train]
    parts: list[Part] = [DatasetPart(f"{name}/{split}", found[split], saved) for split in (train, *validation)]
    return parts[:1], parts[1:2]


def _saved_splits(folder: Path) -> tuple[list[Part], list[Part]]:
    with as_usage_error(f"{folder} is not a whole saved dataset", pa.ArrowException, KeyError, ValueError, OSError):
        found = datasets.load_from_disk(name := str(folder))
    return _splits(name, found, True) if isinstance(found, dict) else ([DatasetPart(name, found, True)], [])


def _memory_splits(data: InMemory) -> tuple[list[Part], list[Part]]:
    if not isinstance(data.value, Mapping):
        return [MemoryPart(data.label, data.value)], []
    train, validation = _splits(data.label, data.value, False)
    in_memory: list[Part] = [MemoryPart(str(part), vars(part)["dataset"]) for part in train + validation]
    return in_memory[:1], in_memory[1:]


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def _parts_at(path: Path, options: ReadOptions, labelled: bool) -> list[Part]:
    if not path.is_dir():
        return [FilePart(path, options, labelled)]
    if _is_saved(path):
        return _saved_splits(path)[0]
    visible = [p for p in sorted(path.iterdir()) if not p.name.startswith(".") and p.name not in _SYSTEM_FILES]
    return [part for inner in visible for part in _parts_at(inner, options, labelled)]


def file_parts(
    paths: Paths | InMemory, options: ReadOptions, validation: bool = False, labelled: bool = False
) -> list[Part]:
    """Every file that the paths name, in sorted order within a folder or a glob, and each once."""
    if isinstance(paths, InMemory):
        return _memory_splits(paths)[0]
    parts: dict[str, Part] = {}
    for name in as_list(paths):
        with as_usage_error(f"{name} cannot be read", OSError, BadZipFile):
            found = [part for path in matches(name) for part in _parts_at(Path(path), options, labelled)]
        if not found:
            raise UsageError(f"{name} holds no file")
        parts |= {os.path.realpath(str(part)): part for part in found}
    for_tables = [name for name in ("delimiter", "header_line", "quoting") if getattr(options, name) is not None]
    if for_tables and not validation and not any(getattr(p, "format", None) in ("csv", "tsv") for p in parts.values()):
        raise UsageError(f"--{for_tables[0]} is for tables, and no file's ending names one; add --file_format csv")
    return list(parts.values())


def saved_validation_parts(paths: Paths | InMemory) -> list[Part]:
    """The validation splits of those paths that are saved datasets, or of a `DatasetDict` in memory."""
    if isinstance(paths, InMemory):
        return _memory_splits(paths)[1]
    return [part for name in as_list(paths) if _is_saved(Path(name)) for part in _saved_splits(Path(name))[1]]


def hub_parts(name: str, config: str | None, streaming: bool, **hub: object) -> tuple[list[Part], list[Part]]:
    """The training and validation splits of what `datasets.load_dataset` finds."""
    if _is_saved(Path(name)):
        return _saved_splits(Path(name))
    with as_usage_error(f"the dataset {name} could not be loaded", Exception):  # each builder has errors of its own
        found = datasets.load_dataset(name, config, streaming=streaming, **hub)
    return _splits(name, found, False)
