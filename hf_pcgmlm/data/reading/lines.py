"""Bytes to numbered lines: compression, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from .options import MAX_DOCUMENT_CHARS

COMPRESSED_ENDINGS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\udc80-\udcff]")
_CONTROL = re.compile("[\x00-\x08\x0e-\x19]")
_PIECE = 1 << 20


def _zip_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
    if any(m.filename in ("[Content_Types].xml", "mimetype") for m in members):
        raise ValueError(f"{path} is an office document; save it as CSV or text")
    if len(members) != 1 or members[0].flag_bits & 1:
        raise ValueError(
            f"{path} is an archive of {len(members)} files, or is encrypted; unpack it and give the folder"
        )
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
        file: Any = stack.enter_context(path.open("rb"))
        magic = file.peek(10)
        try:
            if magic.startswith(b"\x1f\x8b"):
                file = gzip.open(file)  # noqa: SIM115
            elif magic.startswith(b"BZh") and magic[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
                file = bz2.open(file)  # noqa: SIM115
            elif magic.startswith(b"\xfd7zXZ\0"):
                file = lzma.open(file)  # noqa: SIM115
            elif codec := {b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}.get(magic[:4]):
                file = pa.CompressedInputStream(file, codec)
            elif magic.startswith(b"PK\x03\x04"):
                archive = stack.enter_context(zipfile.ZipFile(file))
                file = archive.open(_zip_member(archive, path))
            yield stack.enter_context(file)
        except (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
            raise ValueError(f"{path} is cut off or damaged: {error}") from error


def _encoding(head: bytes, given: str | None) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if given:
        return given
    even, odd = head[::2].count(0), head[1::2].count(0)  # UTF-16 without a mark: zeros on one side only
    if max(even, odd) > len(head) / 20 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_pieces(path: Path, encoding: str | None, limit: int = _PIECE) -> Iterator[tuple[int, str]]:
    """Numbered lines, a long one in pieces of `limit` characters. Only LF, CRLF and CR end a line; all become LF."""
    with _unpacked(path) as file:
        head = file.read(4096)
    encoding = _encoding(head, encoding)
    sample = head.decode(encoding, "replace")
    if len(_CONTROL.findall(sample)) > max(1, len(sample) / 50):
        raise ValueError(f"{path} is a binary file, not text; give text, CSV, TSV, JSON, JSONL or Parquet")
    number = 1
    with _unpacked(path) as file:
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        try:
            while piece := text.readline(limit):
                if "\0" in piece:
                    raise ValueError(
                        f"{path}, line {number}: a zero byte. It is a binary file, or needs --encoding utf-16"
                    )
                if not piece.isascii():
                    if bad := _UNDECODED.search(piece):
                        raise ValueError(
                            f"{path}, line {number}: the byte 0x{ord(bad[0]) - 0xDC00:02X} is not valid {encoding}; "
                            "name the file's encoding with --encoding, such as cp1252 for Western Windows"
                        )
                    piece = piece.removeprefix("\ufeff")  # files joined end to end keep their marks
                yield number, piece
                number += piece.endswith("\n")
        except UnicodeError as error:
            raise ValueError(f"{path}, line {number} or soon after: not valid {encoding}; check --encoding") from error


def too_long(where: str) -> ValueError:
    return ValueError(f"{where}: a document of over {MAX_DOCUMENT_CHARS:,} characters, the limit; split it")


def read_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    for number, line in read_pieces(path, encoding, MAX_DOCUMENT_CHARS + 1):
        if len(line) > MAX_DOCUMENT_CHARS and not line.endswith("\n"):
            raise too_long(f"{path}, line {number}")
        yield number, line
