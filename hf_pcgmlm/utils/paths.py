"""What a name on the command line stands for. Light enough to check before anything slow is imported."""

import glob
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from ..errors import MissingFileError

Source = str | os.PathLike[str]  # a directory, or a name on the Hub
Paths = Source | Sequence[Source]
_FILE_ENDINGS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".conll", ".conllu", ".gz", ".zst", ".zip")


class InMemory(str):
    """Stands where a file's name would, for data that was given as a Python object. It reads `<train_dataset>`."""

    data: Iterable[object]

    @classmethod
    def named(cls, keyword: str, data: Iterable[object]) -> Self:
        name = cls(f"<{keyword}>")
        name.data = data
        return name


class SavedObject(str):
    """The temporary folder of a model or a tokenizer that was given as a Python object. It is shown by its `label`."""

    label: str

    @classmethod
    def named(cls, class_name: str, folder: str) -> Self:
        path = cls(folder)
        path.label = f"<{class_name}>"
        return path


def looks_like_path(text: str) -> bool:
    """For an argument that may be a text or a path. A missing file counts, so that a typo is not taken for text."""
    if os.path.exists(text):
        return True
    if not text or any(map(str.isspace, text)):
        return False
    is_glob = glob.has_magic(text) and os.sep in text
    return is_glob or text.startswith(("./", "../", "/", "~/")) or Path(text).suffix.lower() in _FILE_ENDINGS


def as_list(paths: Paths) -> list[str]:
    return [os.path.expanduser(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def matches(name: str) -> list[str]:
    """The path itself, or those of a glob in sorted order."""
    found = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))
    if not found:
        raise MissingFileError(f"{name} does not exist" + (" and matches no file" if glob.has_magic(name) else ""))
    return found


def may_be_on_hub(source: Source) -> bool:
    return not (os.path.exists(source) or str(source).startswith(("/", ".", "~")) or len(Path(source).parts) > 2)


def check_source(source: Source) -> None:
    if not (os.path.isdir(source) or may_be_on_hub(source)):
        raise MissingFileError(f"{source} is not a directory")


def from_here(name: object) -> str:
    """An absolute path within the working directory as a relative one. Any other name is returned as it is."""
    if isinstance(name, SavedObject):
        return name.label
    path = Path(str(name))
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else str(name)


def without_root(name: object, others: Iterable[object] = ()) -> str:
    """A name to publish. Of an absolute path, only as many last parts are kept as tell it from the `others`."""
    path = Path(from_here(name))
    if not path.is_absolute():
        return from_here(name)
    rivals = [Path(str(other)).parts for other in others if str(other) != str(name)]
    kept = next((n for n in range(1, len(path.parts)) if all(parts[-n:] != path.parts[-n:] for parts in rivals)), 1)
    return str(Path(*path.parts[-kept:]))
