"""CoNLL: a word a line, and a blank line after each sentence."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from .lines import read_lines
from .options import Record

_UNIVERSAL = {"tokens": 1, "labels": 3, "upos": 3, "xpos": 4, "deprel": 7}  # CoNLL-U's columns that we offer


def read_conll(path: Path, encoding: str | None) -> Iterator[Record]:
    """CoNLL-U, labelled by UPOS; or any columns with the word first, labelled by the last and named 2, 3, ..."""
    width = None
    for blank, lines in groupby(read_lines(path, encoding), lambda line: not line[1].strip()):
        rows: list[list[str]] = []
        start = 0
        for number, line in () if blank else lines:
            cells = [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()
            comment = line.startswith("#") and not rows and "\t" not in line and (len(cells) != width or "=" in cells)
            if comment or cells[0] == "-DOCSTART-":
                continue
            width = width or len(cells)
            if len(cells) != width or width < 2:
                raise ValueError(f"{path}, line {number}: {len(cells)} columns, where {max(width, 2)} are expected")
            start = start or number
            rows.append(cells)
        if not rows:
            continue
        places = {"tokens": 0, "labels": -1, **{str(i + 1): i for i in range(1, len(rows[0]))}}
        if width == 10 and rows[0][0][:1].isdigit():
            rows, places = [row for row in rows if row[0].isdigit()], _UNIVERSAL  # 1-2 and 1.1 are not words
        values = {name: [row[place] for row in rows] for name, place in places.items()}
        yield Record(start, {"text": " ".join(values["tokens"]), **values})
