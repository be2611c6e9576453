"""Writes that a kill or a full disk cannot leave half done: files are staged, and then renamed."""

import filecmp
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from ..errors import FileError, UsageError

STAGING_PREFIX = ".pcgmlm-partial-"
NEW_MODEL = "pcgmlm-new-model"  # a whole copy of a model, for as long as its files are replacing another's
# A file of these that the new model lacks would be taken for a part of it.
_MODEL_FILES = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|modeling_pcg_bert\.py|modules\.json")


@contextmanager
def writing(target: Path, advice: str = "") -> Iterator[None]:
    """Turn a failed write into a `FileError` that names `target`."""
    try:
        yield
    except Exception as error:  # torch raises a plain RuntimeError, and `tokenizers` a plain Exception
        failed = isinstance(error, OSError | SafetensorError) or type(error) in (RuntimeError, Exception)
        if not failed or isinstance(error, UsageError):
            raise
        free = shutil.disk_usage(next(path for path in target.absolute().parents if path.exists())).free
        cause = getattr(error, "strerror", None) or error
        raise FileError(f"could not write {target}: {cause} (the disk has {free >> 20:,} MB free){advice}") from error


def flush(*paths: Path) -> None:
    """Force files, or directories' lists of names, onto the disk."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def discard(folder: Path) -> None:
    """Delete a directory, if it exists, so that it is never found half deleted under its name."""
    if folder.exists():
        with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder.parent) as trash:
            folder.rename(Path(trash, "old"))


def publish(staged: Path, target: Path) -> None:
    """Rename a finished directory to `target`. One that had the name is kept as NAME.replaced until that is done."""
    flush(*staged.rglob("*"), staged)
    replaced = target.with_name(f"{target.name}.replaced")
    if target.exists():
        discard(replaced)
        target.rename(replaced)
    staged.rename(target)
    flush(target.parent)
    discard(replaced)


@contextmanager
def model_directory(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield an empty folder. The files written there then replace those of `directory`; its other files stay.

    A folder opens as a model only while it has a config.json. So that is removed first and written last, and a kill
    never leaves a mixture of two models. In between, the whole new model is in the subfolder `NEW_MODEL`.
    """
    target = Path(directory).resolve()
    target.mkdir(parents=True, exist_ok=True)
    for leftover in target.glob(f"{STAGING_PREFIX}model-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{STAGING_PREFIX}model-", dir=target) as holder, writing(Path(directory)):
        (staged := Path(holder, "model")).mkdir()
        yield staged
        flush(*staged.rglob("*"))
        new, old = set(os.listdir(staged)), set(os.listdir(target))
        stale = [name for name in old - new if _MODEL_FILES.fullmatch(name)]
        changed = [name for name in new if name not in old or not filecmp.cmp(staged / name, target / name, False)]
        if "config.json" in old and len(changed) + len(stale) > 1:
            publish(Path(shutil.copytree(staged, Path(holder, "copy"))), target / NEW_MODEL)
            (target / "config.json").unlink()
            changed = [*{*changed, "config.json"}]
        for name in stale:
            (target / name).unlink()
        for name in sorted(changed, key="config.json".__eq__):
            (publish if (staged / name).is_dir() else os.replace)(staged / name, target / name)
        flush(target)
        discard(target / NEW_MODEL)
