"""What a name on the command line stands for. Light enough to check before anything slow is imported."""

import glob
import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pcgmlm_runtime.files import Source

from ..errors import MissingFileError

STANDARD_INPUT = "-"  # in place of the files of `predict`
_FILE_ENDINGS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".conll", ".conllu", ".gz", ".zst", ".zip")


@dataclass(frozen=True, eq=False)
class InMemory:
    """Data that was given in place of files."""

    label: str  # stands for it in messages, cards and records, such as `<train_dataset>`
    value: Any

    def __str__(self) -> str:
        return self.label


Paths = Source | Sequence[Source]


def looks_like_path(text: str) -> bool:
    """Return whether an argument is a path rather than a text. A missing file counts, so a typo is not read as text."""
    if os.path.exists(text):
        return True
    if not text or any(map(str.isspace, text)):
        return False
    is_glob = glob.has_magic(text) and os.sep in text
    return is_glob or text.startswith(("./", "../", "/", "~/")) or Path(text).suffix.lower() in _FILE_ENDINGS


def as_list(paths: Paths | InMemory) -> list[str]:
    if isinstance(paths, InMemory):
        return [paths.label]
    return [os.path.expanduser(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def matches(name: str) -> list[str]:
    """Return the path itself, or the sorted matches of a glob."""
    found = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    if not found:
        raise MissingFileError(f"{name} does not exist" + (" and matches no file" if glob.has_magic(name) else ""))
    return found


def from_here(name: object) -> str:
    """Make an absolute path within the working directory relative. Any other name is returned as it is."""
    path = Path(str(name))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(name)


def without_root(name: object, others: Iterable[object] = ()) -> str:
    """Shorten an absolute path for publishing, to as many last parts as tell it from the `others`."""
    path = Path(from_here(name))
    if not path.is_absolute():
        return from_here(name)
    rivals = [Path(str(other)).parts for other in others if str(other) != str(name)]
    kept = next((n for n in range(1, len(path.parts)) if all(parts[-n:] != path.parts[-n:] for parts in rivals)), 1)
    return str(Path(*path.parts[-kept:]))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
