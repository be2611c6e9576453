"""CoNLL: one word on each line, and an empty line after each sentence.."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path

from ...errors import UsageError
from .columns import TAG_NAMES, WORD_NAMES
from .lines import read_lines
from .records import Record, plain_name

_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_DECLARED = re.compile(r"#\s*global\.columns\s*=(.*)", re.DOTALL)
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token's range, or an empty node
Sentence = list[tuple[int, list[str]]]


def _cells(line: str) -> list[str]:
    """Other whitespace, such as U+3000, is part of a word, unless nothing else separates the columns."""
    line = line.strip(" \t\n")
    cells = [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)
    return cells if len(cells) > 1 else line.split()


def _sentences(lines: Iterable[tuple[int, str]]) -> Iterator[Sentence]:
    """With their comments, which cannot be told from a word `#` before the columns are known."""
    for empty, group in groupby(lines, lambda line: not line[1].strip()):
        if not empty:
            yield [(number, cells) for number, line in group if (cells := _cells(line))[0] != "-DOCSTART-"]


def _plain_rows(sentences: Iterable[Sentence]) -> list[list[list[str]]]:
    found = ([cells for _, cells in sentence if not cells[0].startswith("#")] for sentence in sentences)
    return [rows for rows in found if rows]


def _are_numbered(sentences: list[list[list[str]]]) -> bool:
    numbers = [[row[0] for row in rows if not _NOT_A_WORD.fullmatch(row[0])] for rows in sentences]
    return any(all(found == [str(first + i) for i in range(len(found))] for found in numbers) for first in (0, 1))


def is_header(cells: list[str]) -> bool:
    """Whether the cells name the word's column first and a column of tags last."""
    return plain_name(cells[0]) in WORD_NAMES and plain_name(cells[-1]) in (*TAG_NAMES, "tags", "nertags", "label")


def looks_like_conll(head: list[tuple[int, str]]) -> bool:
    """For a file whose ending does not say so: blocks of lines of one width, with no space within a cell."""
    sentences = _plain_rows(_sentences(head))
    rows = [row for rows in sentences for row in rows]
    widths, one_word = {len(row) for row in rows}, sum(" " not in "".join(row) for row in rows)
    if len(sentences) < 2 or len(rows) < 2 * len(sentences) or len(widths) != 1 or widths == {1}:
        return False
    words, tags = {row[0] for row in rows}, {row[-1] for row in rows}
    # Two columns with fewer kinds on the left are a label and a text.
    has_few_tags = len(tags) <= len(words) or (widths != {2} and len(tags) <= len(rows) / 3)
    return one_word > 0.95 * len(rows) and has_few_tags and not all(word.startswith("__label__") for word in words)


def _column_indices(names: list[str] | None, width: int, numbered: bool, path: Path) -> dict[str, int]:
    if names is None:
        if numbered and width < 3:
            raise UsageError(f"{path}: the first column numbers the words, and one column is left for words and tags")
        return {"tokens": int(numbered), "labels": -1, **{str(i + 1): i for i in range(1, width)}}
    if "form" not in names:
        raise UsageError(f"{path}: global.columns names no FORM")
    others = {name: at for at, name in enumerate(names) if name not in ("id", "form")}
    return {"tokens": names.index("form"), "labels": others.get("upos", -1), **others}


def read_conll(path: Path, encoding: str | None) -> Iterator[Record]:
    """CoNLL-U and CoNLL-U Plus, labelled by UPOS; or any columns, labelled by the last and named 2, 3, ..."""
    sentences = _sentences(read_lines(path, encoding))
    head = list(islice(sentences, 50))
    if head and head[0] and is_header(head[0][0][1]):
        del head[0][0]
    declared = _DECLARED.match(" ".join(head[0][0][1])) if head and head[0] else None
    if not (sample := _plain_rows(head)):
        sample = [[cells for _, cells in sentence] for sentence in head if sentence and not declared]
    if not sample:
        return
    width = len(sample[0][0])
    numbered = _are_numbered(sample) and (width > 2 or max(map(len, sample)) > 1)
    universal = width == 10 and sample[0][0][0][:1].isdigit()
    names = declared[1].lower().split() if declared else _UNIVERSAL if universal else None
    width, numbered = (len(names), names[0] == "id") if names else (width, numbered)
    places = _column_indices(names, width, numbered, path)
    tags = {row[-1] for rows in sample for row in rows}
    for sentence in chain(head, sentences):
        rows: Sentence = []
        for number, cells in sentence:
            is_remark = cells[0] == "#" and cells[-1].islower() and cells[-1] not in tags  # such as "# newdoc"
            unlike_a_word = len(cells) != width or "=" in cells[1:] or is_remark
            if cells[0].startswith("#") and (numbered or (unlike_a_word and not rows)):
                continue
            cells = cells if len(cells) == width else " ".join(cells).split()
            if len(cells) != width or width < 2:
                raise UsageError(f"{path}, line {number}: {len(cells)} columns, where {max(width, 2)} are expected")
            if not (numbered and _NOT_A_WORD.fullmatch(cells[0])):
                rows.append((number, cells))
        if rows:
            values = {name: [cells[place] for _, cells in rows] for name, place in places.items()}
            yield Record(rows[0][0], {"text": " ".join(values["tokens"]), **values})
