"""Formats of plain text: documents of several lines, such as FASTA's, and labelled text, such as brat's."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from ..errors import UsageError
from .lines import MAX_DOCUMENT_CHARS, Record, TextFile, read_lines, too_long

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


FASTTEXT_PREFIX = "__label__"
_NUMBER = re.compile(r"[-+]?[\d.]+")
_BRAT_SPAN = re.compile(r"T\S*\t(\S+) (\d+ \d+(?:;\d+ \d+)*)\t(.*)\n?")
_PUBTATOR = re.compile(r"([^|\t]+)(?:\|([ta])\|(.*)|\t(\d+)\t(\d+)\t(.*?)\t([^\t\n]+).*|\t[A-Za-z_]+(?:\t.+){2})\n?")
_PUBTATOR_SPAN = ("start", "end", "text", "label")


def read_label_and_text(path: Path, encoding: str | None, is_named: bool) -> Iterator[Record]:
    """Read lines of a label, a tab or else a space, and a text.

    Any line has a first word. So unless the user named this format, the labels must be numbers, or must all recur.
    """
    lines = {number: line.strip() for number, line in read_lines(path, encoding) if line.strip()}
    separator = "\t" if 2 * sum("\t" in line for line in lines.values()) > len(lines) else None
    rows = {number: line.split(separator, 1) for number, line in lines.items()}
    uses, widths = Counter(row[0].lower() for row in rows.values()), Counter(len(x.split()) for x in lines.values())
    are_numbers = 2 * sum(count for label, count in uses.items() if _NUMBER.fullmatch(label)) > len(rows)
    is_table = any(min(found := {row[-1].count(x) for row in rows.values()} or {0}) == max(found) > 0 for x in ",;|\t")
    in_blocks = sum(number + 1 not in rows for number in rows) > 1 + len(rows) // 100
    is_conll = in_blocks and max(widths.values()) > 0.8 * len(rows)
    for number, (label, *text) in rows.items():
        recurs = uses[label.lower()] > 1 and re.fullmatch(r"[\w .+/-]+", label) and len(uses) <= max(2, len(rows) / 2)
        fits = (_NUMBER.fullmatch(label) if are_numbers else recurs) and text and not (is_table or is_conll)
        if FASTTEXT_PREFIX in lines[number] or not (is_named or fits):
            raise UsageError(f"{path}, line {number}: {label!r:.40} is not like a label that a text follows")
        yield Record(number, {"label": label, "text": "".join(text)})


def read_fasttext(path: Path, encoding: str | None, is_named: bool) -> Iterator[Record]:
    """Every word that starts with `__label__` is a label, wherever it stands. A single label keeps its prefix."""
    for number, line in read_lines(path, encoding):
        labels = [word for word in line.split() if word.startswith(FASTTEXT_PREFIX)]
        if line.strip() and not (labels or is_named):
            raise UsageError(f"{path}, line {number}: no word starts with {FASTTEXT_PREFIX}")
        label = [name.removeprefix(FASTTEXT_PREFIX) for name in labels] if labels[1:] else "".join(labels)
        yield Record(number, {"label": label, "text": re.sub(rf"(?<!\S){FASTTEXT_PREFIX}\S*\s*", "", line)})


def read_brat(path: Path, encoding: str | None) -> Iterator[Record]:
    """Read a .ann file with the .txt file beside it. Each fragment of a discontinuous span becomes an entity."""
    spans, source = [], path.with_suffix(".txt")
    if not source.is_file() or source == path:
        raise UsageError(f"{path}: brat's format is a .ann file and a .txt file of the same name")
    for number, line in read_lines(path, encoding):
        if match := _BRAT_SPAN.fullmatch(line):
            known = {"label": match[1], "text": None if ";" in match[2] else match[3]}
            spans += [{"start": a, "end": b, **known} for a, b in map(str.split, match[2].split(";"))]
        elif line.strip() and not re.match(r"([REAMN#]\S*|\*)\t", line):  # relations, events, attributes and notes
            raise UsageError(f"{path}, line {number}: expected an annotation such as 'T1<tab>PER 0 4<tab>Anna'")
    yield Record(1, {**next(read_document(source, encoding)).values, "entities": spans})


def read_pubtator(path: Path, encoding: str | None) -> Iterator[Record]:
    """Offsets count in the title and the abstract, with one character between them. Relations are not read."""
    found: list[Record] = []
    for number, line in ((number, line) for number, line in read_lines(path, encoding) if line.strip()):
        match = _PUBTATOR.fullmatch(line)
        if not match or (match[2] != "t" and not (found and found[-1].values["id"] == match[1])):
            raise UsageError(f"{path}, line {number}: expected ID|t|title, or that title's abstract or annotation")
        if match[2] == "t":
            found.append(Record(number, {"id": match[1], "text": match[3], "entities": []}))
        elif match[2]:
            found[-1].values["text"] += f" {match[3]}"
        elif match[4]:
            found[-1].values["entities"].append(dict(zip(_PUBTATOR_SPAN, match.group(4, 5, 6, 7), strict=True)))
    return iter(found)
