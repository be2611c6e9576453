"""Entities from BIO or BIOES tags, as the CoNLL scorer finds them: a tag that cannot go on with one starts another."""

import re
from collections.abc import Iterator, Sequence

_TAG = re.compile(r"([BIES])(?:-(.*))?")


def marks_entities(names: Sequence[str]) -> bool:
    return any(name != "O" for name in names) and all(name == "O" or _TAG.fullmatch(name) for name in names)


def entities(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each one's type, first word, and the word after its last."""
    kind, start, last_mark = None, 0, "O"
    for at, tag in enumerate([*tags, "O"]):
        mark, found = (match[1], match[2] or "_") if (match := _TAG.fullmatch(tag)) else ("O", None)
        if found != kind or mark in "BS" or last_mark in "ES":
            if kind is not None:
                yield kind, start, at
            kind, start = found, at
        last_mark = mark
