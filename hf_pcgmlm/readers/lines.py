"""Bytes to numbered lines, through compression, encodings and line ends; and the record that every reader yields."""

import codecs
import io
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from xopen import xopen

from ..errors import UsageError, as_usage_error

MAX_DOCUMENT_CHARS = 1 << 26


class Record(NamedTuple):
    """One row of a table, line of a text or sentence of a treebank."""

    number: int  # its line, or its row where the format has no lines
    values: dict[str, Any]
    lines: tuple[int, ...] = ()  # of each word, where each has a line of its own
    source: str = ""  # what `number` counts in, such as "a.csv, line"

    @property
    def where(self) -> str:
        return f"{self.source} {self.number}"

    def without(self, *columns: str | None) -> "Record":
        return self._replace(values={name: value for name, value in self.values.items() if name not in columns})


def plain_name(name: object) -> str:
    """A column's name without regard to case, spaces or underscores."""
    return "".join(str(name).casefold().replace("_", " ").split())


COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # a byte-order mark outranks `--encoding`, which a folder's files share
_STATEFUL = ("utf-16", "utf-32", "utf-7", "iso2022", "hz")
Line = tuple[int, str]  # its number and its text


@dataclass(frozen=True)
class Excerpt:
    """Whole records from the middle of an uncompressed file. A reader takes it as it takes the file."""

    path: Path
    start: int  # in bytes
    end: int

    def __str__(self) -> str:
        return str(self.path)


class StandardInput:
    """A reader takes this as it takes a file, and yields each record as soon as its line has come."""

    def __str__(self) -> str:
        return "standard input"


TextFile = Path | Excerpt | StandardInput


def inner_name(path: Path) -> str:
    """Return the file's name once it is unpacked."""
    if path.suffix.lower() != ".zip":
        return path.stem if path.suffix.lower() in COMPRESSED_ENDINGS else path.name
    with ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if len(names) != 1:
        raise UsageError(f"{path} is an archive of {len(names)} files; unpack it first")
    return names[0]


def _unpacked(path: TextFile) -> Any:
    if isinstance(path, StandardInput):
        return open(sys.stdin.fileno(), "rb", buffering=0, closefd=False)
    if isinstance(path, Path) and path.suffix.lower() == ".zip":
        return ZipFile(path).open(inner_name(path))
    if isinstance(path, Path) and path.suffix.lower() != ".lz4":
        return xopen(path, "rb", threads=0)
    import pyarrow as pa  # slow to import

    if isinstance(path, Excerpt):
        return pa.OSFile(str(path)).get_stream(path.start, path.end - path.start)
    return pa.input_stream(path, "lz4")


def _encoding_of(file: io.BufferedReader, given: str | None) -> str:
    found = json.detect_encoding(file.peek(4))
    return found if found in _MARKED else given or found


def seekable_encoding(path: Path, given: str | None) -> str | None:
    """Return a file's encoding if any line can be found and decoded without the bytes before it, and else None."""
    if path.suffix.lower() in COMPRESSED_ENDINGS:
        return None
    with path.open("rb") as file, _unpacked(path) as unpacked:
        if unpacked.read(8) != file.peek(8)[:8]:  # it is compressed, and has no such ending
            return None
        encoding = codecs.lookup(_encoding_of(file, given)).name
    return None if encoding.startswith(_STATEFUL) or "\n".encode(encoding)[-1:] != b"\n" else encoding


def read_pieces(path: TextFile, encoding: str | None, limit: int = 1 << 20, keep_ends: bool = False) -> Iterator[Line]:
    """Yield numbered lines, a long one in pieces. LF, CRLF and CR end a line, and become LF unless `keep_ends`."""
    number, damaged = 1, f"{path} is cut off or damaged, or its ending names the wrong compression"
    with as_usage_error(damaged, Exception), io.BufferedReader(_unpacked(path)) as file:  # no common base class
        encoding = encoding if isinstance(path, Excerpt) else _encoding_of(file, encoding)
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


def read_lines(path: TextFile, encoding: str | None, keep_ends: bool = False) -> Iterator[Line]:
    for number, line in read_pieces(path, encoding, MAX_DOCUMENT_CHARS + 2, keep_ends):
        if len(line) > MAX_DOCUMENT_CHARS and len(line.rstrip("\r\n")) > MAX_DOCUMENT_CHARS:
            raise too_long(f"{path}, line {number}")
        yield number, line
