"""CoNLL: one word on each line, and an empty line after each sentence."""

import re
from collections.abc import Iterator
from itertools import chain, groupby, islice
from pathlib import Path

from ..errors import UsageError
from .columns import LABEL_NAMES, TAG_NAMES, WORD_NAMES
from .lines import Record, plain_name, read_lines

_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_DECLARED = re.compile(r"#\s*global\.columns\s*=(.*)", re.DOTALL)
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword token's range, or an empty node
Sentence = list[tuple[int, str, list[str]]]  # each line's number, text and cells


def _cells(line: str) -> list[str]:
    """Other whitespace, such as U+3000, is part of a word, unless nothing else separates the columns."""
    line = line.strip(" \t\n")
    cells = [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)
    return cells if len(cells) > 1 else line.split()


def _sentences(path: Path, encoding: str | None) -> Iterator[Sentence]:
    """Yield sentences with their comments, which cannot be told from a word `#` before the columns are known."""
    for empty, group in groupby(read_lines(path, encoding), lambda line: not line[1].strip()):
        if not empty and (lines := [(*line, _cells(line[1])) for line in group if line[1][:10] != "-DOCSTART-"]):
            yield lines


def _are_numbered(sentences: list[list[list[str]]]) -> bool:
    numbers = [[row[0] for row in rows if not _NOT_A_WORD.fullmatch(row[0])] for rows in sentences]
    counting = (sum(found == [str(first + i) for i in range(len(found))] for found in numbers) for first in (0, 1))
    return max(map(len, numbers)) > (len(sentences[0][0]) < 3) and 2 * max(counting) > len(numbers)


def _misfit(head: list[Sentence], sample: list[list[list[str]]], word_at: int, is_named: bool) -> str | None:
    """Say why the first sentences are not CoNLL. A file whose ending does not say that it is must show more."""
    words, tags = ([row[min(at, len(row) - 1)] for rows in sample for row in rows] for at in (word_at, -1))
    if plain_name(sample[0][0][-1]) in LABEL_NAMES or 2 * sum(" " in word for word in words) + 1 >= len(words):
        return "a table's header or whole texts, where words are expected"
    has_tabs = {"\t" in line for sentence in head for _, line, _ in sentence if line[0] != "#"}
    is_plain = len(has_tabs) == 1 and len(set(tags)) <= len(set(words))
    return None if is_named or (is_plain and 1 < len(sample) <= len(words) / 2) else "no sentences of tagged words"


def _is_comment(line: str, cells: list[str], width: int, tags: set[str], follows_words: bool) -> bool:
    """Tell a comment from the word `#`, in a file whose words are not numbered."""
    is_remark = not cells[0].strip("#") and cells[-1] not in tags and (cells[-1].islower() or cells[0] != "#")
    is_heading = line.startswith("## ") and " " in cells[0]  # KLUE's: "## id<tab>sentence"
    unlike_a_word = len(cells) != width or "=" in cells[1:] or (is_remark and "\t" not in line) or is_heading
    return unlike_a_word and (not follows_words or line.startswith("## "))


def _places(path: Path, names: list[str], width: int, numbered: bool) -> dict[str, int]:
    """Return where each column stands. `names` is empty if the file declares none."""
    places = {name: at for at, name in enumerate(names or map(str, range(1, width + 1))) if name not in ("id", "1")}
    if (names and "form" not in names) or (numbered and width < 3):
        raise UsageError(f"{path}, line 1: no column is left for the words, or global.columns names no FORM")
    return {"tokens": places.pop("form", int(numbered)), "labels": places.get("upos", -1), **places}


def read_conll(path: Path, encoding: str | None, is_named: bool = True) -> Iterator[Record]:
    """Read CoNLL-U and CoNLL-U Plus, labelled by UPOS; or any columns, labelled by the last and named 2, 3, ..."""
    head = list(islice(sentences := _sentences(path, encoding), 50))
    top = head[0][0][2] if head else [""]
    if has_header := plain_name(top[0]) in WORD_NAMES and plain_name(top[-1]) in (*TAG_NAMES, *LABEL_NAMES):
        del head[0][0]
    sample = [plain for each in head if (plain := [cells for _, line, cells in each if line[0] not in "# "])]
    if not (sample := sample or [[cells for *_, cells in each] for each in head if each]):
        return
    width, declared = len(sample[0][0]), _DECLARED.match(" ".join(top))
    names = (
        declared[1].lower().split()
        if declared
        else (_UNIVERSAL if width == 10 and sample[0][0][0][:1].isdigit() else [])
    )
    width, numbered = (len(names), names[0] == "id") if names else (width, _are_numbered(sample))
    places = _places(path, names, width, numbered)
    if not names and (misfit := _misfit(head, sample, int(numbered), is_named)):
        raise UsageError(f"{path}, line 1: {misfit}")
    tags = {row[-1] for rows in sample for row in rows}
    for sentence in chain(head, sentences):
        rows: dict[int, list[str]] = {}
        for number, line, cells in sentence:
            if line[0] == "#" and (numbered or _is_comment(line, cells, width, tags, follows_words=bool(rows))):
                continue
            cells = [" ", *cells] if line[0] == " " and len(cells) == width - 1 else cells  # the word is a space
            is_quoted = not is_named and re.fullmatch('".+"', cells[-1 + has_header])  # as a table's cells are
            if len(cells) != width or width < 2 or is_quoted or (not names and " " in cells[-1]):
                raise UsageError(f"{path}, line {number}: expected {max(width, 2)} columns, found {line.strip()!r:.60}")
            if not (numbered and _NOT_A_WORD.fullmatch(cells[0])):
                rows[number] = cells
        if rows:
            values = {name: [cells[place] for cells in rows.values()] for name, place in places.items()}
            yield Record(min(rows), {"text": " ".join(values["tokens"]), **values}, tuple(rows))
