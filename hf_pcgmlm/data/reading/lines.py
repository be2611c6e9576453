"""Bytes to numbered lines: compression, encodings and line ends."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import pyarrow as pa
from xopen import xopen

from ...errors import UsageError, as_usage_error
from .records import MAX_DOCUMENT_CHARS

COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark outranks `--encoding`, which a folder's files share
Line = tuple[int, str]  # its number and its text


def inner_name(path: Path) -> str:
    """Return the file's name once it is unpacked."""
    if path.suffix.lower() != ".zip":
        return path.stem if path.suffix.lower() in COMPRESSED_ENDINGS else path.name
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise UsageError(f"{path} is an archive of {len(names)} files; unpack it first")
    return names[0]


def _unpacked(path: Path) -> Any:
    if path.suffix.lower() == ".zip":
        return ZipFile(path).open(inner_name(path))
    return pa.input_stream(path, "lz4") if path.suffix.lower() == ".lz4" else xopen(path, "rb", threads=0)


def read_pieces(path: Path, encoding: str | None, limit: int = 1 << 20, keep_ends: bool = False) -> Iterator[Line]:
    """Yield numbered lines, a long one in pieces. LF, CRLF and CR end a line, and become LF unless `keep_ends`."""
    number, damaged = 1, f"{path} is cut off or damaged, or its ending names the wrong compression"
    with as_usage_error(damaged, Exception), io.BufferedReader(_unpacked(path)) as file:  # no common base class
        found = json.detect_encoding(file.peek(4))
        encoding = found if found in _MARKED else encoding or found
        text = io.TextIOWrapper(file, encoding, newline="" if keep_ends else None)
        try:
            while piece := text.readline(limit):
                yield number, piece.removeprefix("\ufeff")  # files joined end to end keep their marks
                number += piece.endswith(("\n", "\r"))
        except UnicodeDecodeError as error:
            number += error.object.count(b"\n", 0, error.start)
            raise UsageError(
                f"{path}, line {number}: the byte 0x{error.object[error.start]:02X} is not valid {encoding}. Give its "
                "--encoding, such as cp1252 for Western Windows. If it is a binary file, save it as CSV or text"
            ) from error


def too_long(where: str) -> UsageError:
    return UsageError(f"{where}: a document of over {MAX_DOCUMENT_CHARS:,} characters, the limit; split it")


def read_lines(path: Path, encoding: str | None, keep_ends: bool = False) -> Iterator[Line]:
    for number, line in read_pieces(path, encoding, MAX_DOCUMENT_CHARS + 2, keep_ends):
        if len(line) > MAX_DOCUMENT_CHARS and len(line.rstrip("\r\n")) > MAX_DOCUMENT_CHARS:
            raise too_long(f"{path}, line {number}")
        yield number, line
