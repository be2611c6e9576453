"""Writes that a kill or a full disk cannot leave half done: files are staged, and then renamed."""

import filecmp
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from ..errors import FileError, UsageError
from .display import printable

STAGING_PREFIX = ".pcgmlm-partial-"
NEW_MODEL = "pcgmlm-new-model"  # a whole copy of a model, for as long as its files are replacing another's
# A file of these that the new model lacks would be taken for a part of it.
_MODEL_FILES = r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin|onnx)(\.index\.json|[._]data)?|modeling_pcg_bert\.py"
_TOKENIZER_FILES = r"(modules|special_tokens_map|added_tokens|vocab)\.json|(vocab|merges)\.txt"
_SEAL = b"<!-- Checksum of the generated card: %08x -->\n"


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


def replace_file(target: Path, content: bytes, advice: str = "") -> None:
    """Write one file, so that it is never found half written under its name."""
    with writing(target, advice):
        target.parent.mkdir(parents=True, exist_ok=True)
        (partial := target.with_name(f".{target.name}.partial")).write_bytes(content)
        flush(partial)
        partial.replace(target)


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


def sealed(card: bytes) -> bytes:
    """End a generated card with its checksum, by which a later save sees whether the user has edited it."""
    card = re.sub(_SEAL.replace(b"%08x", b".{8}"), b"", card)
    return card + _SEAL % zlib.crc32(card)


def check_unused(target: Path, remedy: str, last: str = "config.json") -> None:
    """Refuse a folder that holds anything, unless a `model_directory` that was killed has left it unfinished."""
    names = os.listdir(target) if target.is_dir() else []
    was_killed = last not in names and any(name.startswith(STAGING_PREFIX) for name in names)
    if target.is_file() or (names and not was_killed):
        raise UsageError(f"{target} exists and is not an empty folder; {remedy}")


def _keep(path: Path) -> None:
    kept = next(kept for number in count(1) if not (kept := Path(f"{path}.{number}.bak")).exists())
    path.rename(kept)
    print(printable(f"{path} was not written by pcgmlm, or was edited; it is kept as {kept.name}"), file=sys.stderr)


@contextmanager
def model_directory(directory: str | os.PathLike[str], last: str = "config.json") -> Iterator[Path]:
    """Yield an empty folder. The files written there then replace an earlier model's in `directory`.

    Other files stay, and one that is in the way is renamed, as is a card that the user has edited. A folder opens only
    while it has the file `last`. So that is removed first and written last, and a kill never leaves a mixture of two
    models. In between, the whole new model is in the subfolder `NEW_MODEL`.
    """
    target = Path(directory).expanduser().resolve()
    with writing(Path(directory)):
        target.mkdir(parents=True, exist_ok=True)
        for leftover in target.glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(leftover, ignore_errors=True)
    with writing(Path(directory)), tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=target) as holder:
        (staged := Path(holder, "model")).mkdir()
        yield staged
        flush(*staged.rglob("*"))
        new, old = set(os.listdir(staged)), set(os.listdir(target))
        held_model = bool({last, NEW_MODEL} & old)
        replaced = _MODEL_FILES + f"|{_TOKENIZER_FILES}" * ("tokenizer_config.json" in new)
        stale = [name for name in old - new if held_model and re.fullmatch(replaced, name)]
        changed = {name for name in new if name not in old or not filecmp.cmp(staged / name, target / name, False)}
        for path in (target / name for name in changed & old - {"loss.svg"}):  # a run draws that one as it trains
            card = path.read_bytes() if path.name == "README.md" else None
            if (not held_model) if card is None else sealed(card) != card:
                _keep(path)
        if last in old and len(changed) + len(stale) > 1:
            publish(Path(shutil.copytree(staged, Path(holder, "copy"))), target / NEW_MODEL)
            (target / last).unlink()
            changed.add(last)
        for name in stale:
            (target / name).unlink()
        for name in sorted(changed, key=last.__eq__):
            (publish if (staged / name).is_dir() else os.replace)(staged / name, target / name)
        flush(target)
        discard(target / NEW_MODEL)
