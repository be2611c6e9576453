"""Writes that a kill or a full disk cannot leave half done: files are staged, and then renamed."""

import filecmp
import json
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt")  # beside a model too, a user may keep a file by this name
_SEALED_FILES = ("README.md", "loss.svg")  # these end in a checksum, so each shows by itself who wrote it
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
    """End a generated card or plot with its checksum, by which a later save sees whether the user has edited it."""
    card = re.sub(_SEAL.replace(b"%08x", b".{8}"), b"", card)
    return card + _SEAL % zlib.crc32(card)


def check_unused(target: Path, remedy: str, last: str = "config.json") -> None:
    """Refuse a folder that holds anything, unless a `model_directory` that was killed has left it unfinished."""
    names = os.listdir(target) if target.is_dir() else []
    was_killed = last not in names and any(name.startswith(STAGING_PREFIX) for name in names)
    if target.is_file() or (names and not was_killed):
        raise UsageError(f"{target} exists and is not an empty folder; {remedy}")


def keep_aside(path: Path) -> None:
    """Rename a file that is in the way and may be the user's."""
    kept = next(kept for number in count(1) if not (kept := Path(f"{path}.{number}.bak")).exists())
    path.rename(kept)
    print(printable(f"{path} may be your own work, so it is kept as {kept.name}"), file=sys.stderr)


def _has_seal(path: Path) -> bool:
    content = path.read_bytes() if path.is_file() else b""
    return sealed(content) == content


def replace_sealed_file(target: Path, content: bytes) -> None:
    """Write a generated card or plot. One that the user has written or edited is kept under another name."""
    if target.exists() and not _has_seal(target):
        keep_aside(target)
    replace_file(target, sealed(content))


def holds_model(folder: Path) -> bool:
    """Return whether a folder has weights and their config. A `config.json` alone may be any program's settings."""
    with suppress(OSError, ValueError, TypeError, RecursionError):
        is_config = "model_type" in json.loads((folder / "config.json").read_bytes())
        return is_config and any(re.fullmatch(_MODEL_FILES, name) for name in os.listdir(folder))
    return False


def _is_replaceable(path: Path, held_model: bool) -> bool:
    """Return whether a file that is in a new model's way was generated, or is a part of the model before it."""
    return _has_seal(path) if path.name in _SEALED_FILES else held_model and path.name not in _VOCABULARY_FILES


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
        held_model = NEW_MODEL in old or (holds_model(target) if last == "config.json" else last in old)
        replaced = _MODEL_FILES + (f"|{_TOKENIZER_FILES}" if "tokenizer_config.json" in new else "")
        stale = [name for name in old - new if held_model and re.fullmatch(replaced, name)]
        changed = {name for name in new if name not in old or not filecmp.cmp(staged / name, target / name, False)}
        for name in sorted((changed & old).union(stale)):
            if not _is_replaceable(target / name, held_model):
                keep_aside(target / name)
        if (target / last).exists() and len(changed) + len(stale) > 1:
            publish(Path(shutil.copytree(staged, Path(holder, "copy"))), target / NEW_MODEL)
            (target / last).unlink()
            changed.add(last)
        for name in stale:
            (target / name).unlink(missing_ok=True)
        for name in sorted(changed, key=last.__eq__):
            (publish if (staged / name).is_dir() else os.replace)(staged / name, target / name)
        flush(target)
        discard(target / NEW_MODEL)
