"""Files, folders, globs, saved datasets and Hub datasets, as parts that yield records."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from ...config.reading import ReadOptions
from ...errors import UsageError
from ...utils.paths import Paths, as_list, matches
from .conll import read_conll
from .corpora import read_fasta, read_paragraphs, read_wikiextractor
from .formats import format_of
from .json_files import read_json, read_jsonl
from .lines import read_lines
from .records import Record
from .tables import read_table

_READERS = {
    "json": read_json,
    "jsonl": read_jsonl,
    "conll": read_conll,
    "fasta": read_fasta,
    "wikiextractor": read_wikiextractor,
    "paragraphs": read_paragraphs,
}
_BATCH = 256


class Part(Protocol):
    """One file, or one split of a dataset."""

    def records(self, skipped: Counter[str]) -> Iterator[Record]: ...

    def where(self, record: Record) -> str: ...

    def digest(self) -> str:
        """Changes whenever the content does."""


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _named(rows: Iterable[dict[str, Any]], features: Any) -> Iterator[Record]:
    """A `ClassLabel`'s number becomes its name, and -1 becomes None."""
    kinds = {name: getattr(kind, "feature", kind) for name, kind in features.items()}
    classes = {
        name: dict(enumerate(kind.names)) for name, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)
    }
    for number, row in enumerate(rows, 1):
        for name, names in classes.items():
            row[name] = list(map(names.get, row[name])) if isinstance(row[name], list) else names.get(row[name])
        yield Record(number, row)


@dataclass
class FilePart:
    path: Path
    options: ReadOptions
    labelled: bool = False

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise UsageError(f"{self.path} is not a regular file; it is read more than once, so save it to disk first")
        self.format = format_of(self.path, self.options, self.labelled)

    def __str__(self) -> str:
        return str(self.path)

    def where(self, record: Record) -> str:
        return f"{self}, {'row' if self.format == 'parquet' else 'line'} {record.number}"

    def digest(self) -> str:
        return f"{self.format}:{_file_digest(self.path)}"

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        if self.format == "text":
            return (Record(number, {"text": line}) for number, line in read_lines(self.path, self.options.encoding))
        if self.format in ("csv", "tsv"):
            return read_table(self.path, self.options, "," if self.format == "csv" else "\t", skipped)
        if self.format == "parquet":
            return self._parquet()
        return _READERS[self.format](self.path, self.options.encoding)

    def _parquet(self) -> Iterator[Record]:
        try:
            with pq.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
                rows = (row for batch in file.iter_batches(_BATCH) for row in batch.to_pylist())
                by_datasets = b"huggingface" in (file.schema_arrow.metadata or {})
                yield from _named(rows, datasets.Features.from_arrow_schema(file.schema_arrow) if by_datasets else {})
        except (pa.ArrowException, OSError) as error:
            raise UsageError(f"{self.path} is not a whole Parquet file: {error}") from error


@dataclass
class DatasetPart:
    name: str
    dataset: Any
    folder: Path | None = None  # where `save_to_disk` put it

    def __str__(self) -> str:
        return self.name

    def where(self, record: Record) -> str:
        return f"{self}, row {record.number}"

    def digest(self) -> str:
        if self.folder:
            return ",".join(_file_digest(path) for path in sorted(self.folder.glob("*.arrow")))
        return self.dataset._fingerprint

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        return _named(self.dataset.with_format(None), self.dataset.features or {})


def _split_of(name: str, splits: Any, validation: bool) -> str | None:
    if validation:
        return next((split for split in ("validation", "valid", "dev") if split in splits), None)
    if "train" not in splits and len(splits) != 1:
        raise UsageError(f"{name} has no split called train, only {list(splits)}")
    return "train" if "train" in splits else next(iter(splits))


def _saved(folder: Path, validation: bool = False) -> list[Part]:
    try:
        found = datasets.load_from_disk(str(folder))
    except (pa.ArrowException, KeyError, ValueError) as error:
        raise UsageError(f"{folder} is not a whole saved dataset: {error}") from error
    if isinstance(found, datasets.Dataset):
        return [] if validation else [DatasetPart(str(folder), found, folder)]
    split = _split_of(str(folder), found, validation)
    return [DatasetPart(str(folder / split), found[split], folder / split)] if split else []


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def _folder(folder: Path, *how: Any) -> Iterator[Part]:
    if _is_saved(folder):
        yield from _saved(folder)
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith(".") and path.name not in ("_SUCCESS", "__MACOSX", "Thumbs.db", "desktop.ini"):
            yield from _folder(path, *how) if path.is_dir() else [FilePart(path, *how)]


def file_parts(paths: Paths, options: ReadOptions, validation: bool = False, labelled: bool = False) -> list[Part]:
    """Every file that the paths name, in sorted order within a folder or a glob, and each once."""
    parts: dict[str, Part] = {}
    for name in as_list(paths):
        places, how = map(Path, matches(name)), (options, labelled)
        found = [p for m in places for p in (_folder(m, *how) if m.is_dir() else [FilePart(m, *how)])]
        if not found:
            raise UsageError(f"{name} holds no file")
        parts |= {os.path.realpath(str(part)): part for part in found}
    for_tables = [name for name in ("delimiter", "header_line", "quoting") if getattr(options, name) is not None]
    if for_tables and not validation and not any(getattr(p, "format", None) in ("csv", "tsv") for p in parts.values()):
        raise UsageError(
            f"--{for_tables[0]} is for tables, and no file's ending says that it is one; add --file_format csv"
        )
    return list(parts.values())


def saved_validation_parts(paths: Paths) -> list[Part]:
    """The validation splits of those paths that are saved datasets."""
    return [part for name in as_list(paths) if _is_saved(Path(name)) for part in _saved(Path(name), validation=True)]


def hub_parts(name: str, config: str | None, streaming: bool, **hub: Any) -> tuple[list[Part], list[Part]]:
    """The training and validation splits of what `datasets.load_dataset` finds."""
    if _is_saved(Path(name)):
        return _saved(Path(name)), _saved(Path(name), validation=True)
    try:
        found = datasets.load_dataset(name, config, streaming=streaming, **hub)
    except Exception as error:  # each builder and file system has errors of its own
        raise UsageError(f"the dataset {name} could not be loaded: {' '.join(str(error).split())}") from error
    train, held = _split_of(name, found, False), _split_of(name, found, True)
    validation: list[Part] = [DatasetPart(f"{name}/{held}", found[held])] if held and held != train else []
    return [DatasetPart(f"{name}/{train}", found[train])], validation
