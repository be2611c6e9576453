"""Documents of several lines: a whole file, FASTA, WikiExtractor's shards, and BERT's own format."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

from ...errors import UsageError
from .lines import TextFile, read_lines, too_long
from .records import MAX_DOCUMENT_CHARS, Record

DOC_TAG = re.compile(r'<doc id="[^"]*"(?!.*</doc>)(?: .*")? ?>\s*')
_Section = tuple[int, str, Iterator[str]]  # a header's line number and text, and the lines up to the next header


def _joined(lines: Iterable[str], where: str) -> str:
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > MAX_DOCUMENT_CHARS:
            raise too_long(where)
    return "".join(kept)


def read_text(path: TextFile, encoding: str | None) -> Iterator[Record]:
    return (Record(number, {"text": line}) for number, line in read_lines(path, encoding))


def read_document(path: TextFile, encoding: str | None) -> Iterator[Record]:
    """The whole file is one document. It keeps its line ends, so that character offsets index the file."""
    yield Record(1, {"text": _joined((line for _, line in read_lines(path, encoding, True)), str(path))})


def read_paragraphs(path: TextFile, encoding: str | None) -> Iterator[Record]:
    """An empty line ends a document."""
    for empty, lines in groupby(read_lines(path, encoding), lambda line: not line[1].strip()):
        if not empty:
            number, first = next(lines)
            rest = _joined((line for _, line in lines), f"{path}, line {number}")
            yield Record(number, {"text": first + rest})


def _sections(path: TextFile, encoding: str | None, starts: re.Pattern[str], what: str) -> Iterator[_Section]:
    header = 0, ""

    def owner(line: tuple[int, str]) -> tuple[int, str]:
        nonlocal header
        return (header := line if starts.match(line[1]) else header)

    for (number, text), lines in groupby(read_lines(path, encoding), owner):
        if number:
            yield number, text, (line for at, line in lines if at != number)
        elif stray := next((at for at, line in lines if line.strip() and not line.startswith(";")), 0):
            raise UsageError(f"{path}, line {stray}: text before the first {what}; check --file_format")


def read_fasta(path: TextFile, encoding: str | None) -> Iterator[Record]:
    for number, header, lines in _sections(path, encoding, re.compile(">"), "FASTA header"):
        letters = ("".join(line.split()) for line in lines if not line.startswith(";"))
        yield Record(number, {"text": _joined(letters, f"{path}, line {number}"), "header": header[1:].strip()})


def read_wikiextractor(path: TextFile, encoding: str | None) -> Iterator[Record]:
    """An article's first line is its title, which stays."""
    for number, _, lines in _sections(path, encoding, DOC_TAG, "<doc> line"):
        text = _joined(lines, f"{path}, line {number}").rstrip()
        if not text.endswith("</doc>"):
            raise UsageError(
                f"{path}, line {number}: this <doc> does not end in </doc>, so the file is cut off; "
                "if it is not WikiExtractor's, pass --file_format text"
            )
        yield Record(number, {"text": text.removesuffix("</doc>")})
