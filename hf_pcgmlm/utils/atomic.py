"""Directory writes that a crash or a full disk cannot leave half done."""

import ctypes
import errno
import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import FileError

STAGING_PREFIX = ".pcgmlm-partial-"
_WEIGHT_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _why_full(folder: Path) -> str | None:
    """torch and others report a failed write without the system's reason, so the write is tried once more."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    try:
        with max(files, key=lambda path: path.stat().st_size, default=folder / "probe").open("ab") as file:
            file.write(bytes(1 << 20))
    except OSError as error:
        return error.strerror if error.errno in _FULL else None
    return None


@contextmanager
def writing(target: Path, staged: Path, advice: str = "") -> Iterator[None]:
    """Turn a full disk into a `FileError` that names `target`. `staged` is the temporary folder being written."""
    try:
        yield
    except Exception as error:  # each library has its own, and `tokenizers` a bare one
        full = isinstance(error, OSError) and error.errno in _FULL
        if cause := os.strerror(error.errno) if full else _why_full(staged):  # type: ignore[attr-defined]
            raise FileError(f"could not write {target}: {cause}{advice}") from error
        raise


def flush(path: Path) -> None:
    """Force a file, or a directory's list of names, onto the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def flush_tree(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        flush(path)


def _exchange(one: Path, other: Path) -> bool:
    """Swap two directories in one step, where the system can (Linux)."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return bool(rename and rename(_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE) == 0)


def discard(folder: Path) -> None:
    """Delete a directory so that it is never found half deleted under its name."""
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder.parent) as trash:
        folder.rename(Path(trash, "old"))


def publish(staged: Path, target: Path) -> None:
    """Rename a finished directory to `target`, replacing any directory of that name."""
    flush_tree(staged)
    if target.exists() and _exchange(staged, target):
        shutil.rmtree(staged)
    else:
        if target.exists():
            discard(target)
        staged.rename(target)
    flush(target.parent)


def _swap_in(staged: Path, target: Path, stale: list[str]) -> bool:
    """Replace `target` in one step by a copy with the new files, and hard links to the files that stay."""
    if Path.cwd().is_relative_to(target):
        return False
    replaced = {*os.listdir(staged), *stale, staged.name}
    try:
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=target.parent) as holder:
            merged = Path(holder, "merged")
            shutil.copytree(staged, merged, copy_function=os.link)
            shutil.copytree(
                target,
                merged,
                symlinks=True,
                ignore=lambda folder, _: replaced if Path(folder) == target else (),
                copy_function=os.link,
                dirs_exist_ok=True,
            )
            flush(merged)
            swapped = _exchange(merged, target)
            flush(target.parent)
            return swapped
    except OSError:  # a mount point, a read-only parent, no hard links
        return False


@contextmanager
def model_directory(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder. The files written there then replace those of `directory`; its other files stay."""
    target = Path(directory).resolve()
    target.mkdir(parents=True, exist_ok=True)
    for leftover in target.glob(f"{STAGING_PREFIX}model-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    staged = Path(tempfile.mkdtemp(prefix=f"{STAGING_PREFIX}model-", dir=target))
    try:
        with writing(Path(directory), staged):
            yield staged
        flush_tree(staged)
        new, old = set(os.listdir(staged)), set(os.listdir(target))
        stale = [name for name in old - new if _WEIGHT_FILES.fullmatch(name)]
        changed = [n for n in new if n not in old or not filecmp.cmp(staged / n, target / n, shallow=False)]
        if "config.json" in old and len(changed) + len(stale) > 1 and _swap_in(staged, target, stale):
            return
        for name in sorted(changed, key="config.json".__eq__):  # a folder is a model once it has its config
            move = publish if (staged / name).is_dir() else os.replace
            move(staged / name, target / name)
        for name in stale:
            (target / name).unlink()
        flush(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
