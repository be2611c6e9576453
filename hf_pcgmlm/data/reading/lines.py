"""Bytes to numbered lines: compression, encodings and line ends."""

import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from xopen import xopen

from ...errors import UsageError
from .records import MAX_DOCUMENT_CHARS

COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark outranks `--encoding`, which a folder's files share
_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_PIECE = 1 << 20
_LINE_ENDS = ("\n", "\r")
_BINARY = "is a binary file, or needs an --encoding such as utf-16-le, or needs the ending .lz4"
Line = tuple[int, str]  # its number and its text


def _zip_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
    if any(m.filename in ("[Content_Types].xml", "mimetype") for m in members):
        raise UsageError(f"{path} is an office document; save it as CSV or text")
    if len(members) != 1 or members[0].flag_bits & 1:
        raise UsageError(f"{path} is an archive of {len(members)} files, or is encrypted; unpack it first")
    return members[0]


def inner_name(path: Path) -> str:
    """The file's name once it is unpacked."""
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return _zip_member(archive, path).filename
    return path.stem if path.suffix.lower() in COMPRESSED_ENDINGS else path.name


@contextmanager
def _unpacked(path: Path) -> Iterator[Any]:
    with ExitStack() as stack:
        ending = path.suffix.lower()
        # Without a name, xopen goes by the content. Only zstd may start with something other than its magic number.
        file: Any = stack.enter_context(open(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), "rb"))
        try:
            if file.peek(4).startswith(b"PK\x03\x04") or (ending == ".zip" and zipfile.is_zipfile(path)):
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = archive.open(_zip_member(archive, path))
            elif ending == ".lz4":
                file = pa.input_stream(file, compression="lz4")
            else:
                file = xopen(file, "rb", threads=0, format="zst" if ending in (".zst", ".zstd") else None)
            yield stack.enter_context(file)
        except (UsageError, UnicodeError, MemoryError):
            raise
        except Exception as error:  # each decompressor has errors of its own
            raise UsageError(
                f"{path} is cut off or damaged, or its ending names the wrong compression: {error}"
            ) from error


def read_pieces(path: Path, encoding: str | None, limit: int = _PIECE, keep_ends: bool = False) -> Iterator[Line]:
    """Numbered lines, a long one in pieces of `limit` characters.

    Only LF, CRLF and CR end a line. They all become LF, unless `keep_ends` is set.
    """
    with _unpacked(path) as file:
        head = file.read(4096)
    found = json.detect_encoding(head)
    encoding = found if found in _MARKED else encoding or found
    sample = head.decode(encoding, "replace")
    if len(_CONTROL.findall(sample)) > max(1, len(sample) / 50):
        raise UsageError(f"{path} {_BINARY}; give text, CSV, TSV, JSON, JSONL or Parquet")
    number = 1
    with _unpacked(path) as file:
        text = io.TextIOWrapper(file, encoding, "surrogateescape", "" if keep_ends else None)
        try:
            while piece := text.readline(limit):
                if "\0" in piece:
                    raise UsageError(f"{path}, line {number}: a zero byte. It {_BINARY}")
                if not piece.isascii():
                    if bad := _UNDECODED.search(piece):
                        raise UsageError(
                            f"{path}, line {number}: the byte 0x{ord(bad[0]) - 0xDC00:02X} is not valid {encoding}; "
                            "unless it is a binary file, give its --encoding, such as cp1252 for Western Windows, "
                            "or the ending .lz4 if that is its compression"
                        )
                    piece = piece.removeprefix("\ufeff")  # files joined end to end keep their marks
                yield number, piece
                number += piece.endswith(_LINE_ENDS)
        except UnicodeError as error:
            raise UsageError(f"{path}, line {number} or soon after: not valid {encoding}. It {_BINARY}") from error


def too_long(where: str) -> UsageError:
    return UsageError(f"{where}: a document of over {MAX_DOCUMENT_CHARS:,} characters, the limit; split it")


def read_lines(path: Path, encoding: str | None, keep_ends: bool = False) -> Iterator[Line]:
    for number, line in read_pieces(path, encoding, MAX_DOCUMENT_CHARS + 2, keep_ends):
        if len(line) > MAX_DOCUMENT_CHARS and len(line.rstrip("\r\n")) > MAX_DOCUMENT_CHARS:
            raise too_long(f"{path}, line {number}")
        yield number, line
