"""Which column holds the text."""

from collections.abc import Sequence
from typing import Any

import regex

from ...masking.words import UNSPACED
from .options import Record, plain_name

TEXT_NAMES = ("text", "sentence", "content", "body", "document", "review", "comment", "message", "inputids")
_PROSE = regex.compile(rf"\p{{L}}.*\s.*\p{{L}}|[{UNSPACED}]{{4}}", regex.DOTALL)


def column_names(sample: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in sample for name in record.values))


def cell(values: dict[str, Any], name: str) -> Any:
    """A record's value, even where this record spells the column's name a little differently."""
    if name in values:
        return values[name]
    return next((value for key, value in values.items() if plain_name(key) == plain_name(name)), None)


def find_column(sample: Sequence[Record], wanted: str, source: object, flag: str) -> str:
    names = column_names(sample)
    for name in sorted(names, key=lambda name: name != wanted):
        if plain_name(name) == plain_name(wanted):
            return name
    raise ValueError(f"{source} has no column {wanted!r}; choose one of {names} with {flag}")


def text_column(sample: Sequence[Record], wanted: str | None, source: object) -> str:
    """The named column, one called `text` or `input_ids`, or the only one that fits."""
    if wanted:
        return find_column(sample, wanted, source, "--text_column")
    names = column_names(sample)
    for usual in ("text", "inputids"):
        for name in names:
            if plain_name(name) == usual:
                return name
    texts = {
        name: [v[:500] for r in sample if isinstance(v := r.values.get(name), str) and v.strip()] for name in names
    }
    worded = [name for name in names if any(any(map(str.isalpha, value)) for value in texts[name])]
    prose = [name for name in worded if 2 * sum(bool(_PROSE.search(v)) for v in texts[name]) >= len(texts[name])]
    others = [name for name in worded if name not in prose]
    rivals = [n for n in others if plain_name(n) in TEXT_NAMES or sum(map(len, texts[n])) > 80 * len(texts[n])]
    longer_than_labels = [name for name in worded if sum(map(len, texts[name])) > 12 * len(texts[name])]
    for fitting in (names, prose + rivals or longer_than_labels):
        if len(fitting) == 1:
            return fitting[0]
    raise ValueError(f"cannot tell which column of {source} holds the text; choose one of {names} with --text_column")
