"""What a name on the command line stands for. Light enough to check before anything slow is imported."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import MissingFileError

Source = str | os.PathLike[str]  # a directory, or a name on the Hub
Paths = Source | Sequence[Source]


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


def without_root(name: object) -> str:
    """For what is published: an absolute path from the working directory, or by its last part if it lies elsewhere."""
    path = Path(str(name))
    if not path.is_absolute():
        return str(name)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else path.name
