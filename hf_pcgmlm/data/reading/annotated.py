"""Formats that hold nothing but labelled text: a label on each line, fastText's, brat's and PubTator's."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...errors import UsageError
from .corpora import read_document
from .lines import read_lines
from .records import Record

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
