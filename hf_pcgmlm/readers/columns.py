"""Which column holds the text."""

from collections import Counter
from collections.abc import Sequence
from itertools import repeat

import regex

from pcgmlm_runtime.words import UNSPACED

from ..errors import UsageError
from .lines import Record, plain_name

TEXT_NAMES = ("text", "sentence", "content", "body", "document", "review", "comment", "message", "inputids")
WORD_NAMES = ("tokens", "words", "token", "word")
TAG_NAMES = ("tag", "ner", "nertag", "bio", "biotag", "biotags", "iob", "iobtag", "iobtags", "entity")
LABEL_NAMES = ("label", "labels", "tags", "nertags", "target", "class", "category", "sentiment", "score")
ID_NAMES = ("id", "idx", "index", "uid", "guid", "uuid", "key")
SENTENCE_ID_NAMES = tuple(
    unit + suffix
    for unit in ("sentence", "sent", "doc", "document")
    for suffix in ("", "#", "id", "idx", "no", "number")
)
KNOWN_NAMES = {*TEXT_NAMES, *WORD_NAMES, *TAG_NAMES, *LABEL_NAMES, *ID_NAMES, *SENTENCE_ID_NAMES}
_TITLE_NAMES = ("title", "name", "heading", "headline", "subject")
_PROSE = regex.compile(rf"\p{{L}}.*\s.*\p{{L}}|[{UNSPACED}]{{4}}", regex.DOTALL)


def is_prose(text: str) -> bool:
    """Whether it has several words, in a script with spaces or without."""
    return _PROSE.search(text[:500]) is not None


def column_names(sample: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in sample for name in record.values))


def cell(values: dict[str, object], name: str) -> object:
    """A record's value, even where this record spells the column's name a little differently."""
    if name in values:
        return values[name]
    return next((value for key, value in values.items() if plain_name(key) == plain_name(name)), None)


def nested(value: object, path: Sequence[str]) -> list[object]:
    """All that stands at the end of a path of names. It goes on through each item of a list."""
    if isinstance(value, list) and (path or not all(type(item) is int for item in value)):
        return [found for item in value for found in nested(item, path)]
    if not path:
        return [value]
    return nested(cell(value, path[0]), path[1:]) if isinstance(value, dict) else [None]


def values_of(record: Record, column: str) -> list[object]:
    """A cell, or for a dotted name that no column has, the nested fields."""
    value = cell(record.values, column)
    return nested(record.values, column.split(".")) if value is None and "." in column else [value]


def _nested_sizes(value: object, name: str, sizes: Counter[str]) -> None:
    if isinstance(value, dict | list) and name.count(".") < 20:
        for key, inner in value.items() if isinstance(value, dict) else zip(repeat(None), value[:20]):
            _nested_sizes(inner, name if key is None else f"{name}.{key}".lstrip("."), sizes)
    elif isinstance(value, str) and "." in name and is_prose(value):
        sizes[name] += len(value)


def nested_texts(sample: Sequence[Record]) -> Counter[str]:
    """The dotted names of the nested fields that hold prose, and about how much."""
    sizes: Counter[str] = Counter()
    for record in sample:
        _nested_sizes({name: v for name, v in record.values.items() if not isinstance(v, str)}, "", sizes)
    return sizes


def find_column(sample: Sequence[Record], wanted: str, source: object, flag: str) -> str:
    names = column_names(sample)
    if alike := [name for name in names if plain_name(name) == plain_name(wanted)]:
        return wanted if wanted in alike else alike[0]
    for dotted in (wanted, wanted.partition(".")[2]) if "." in wanted else ():  # the reader unwraps {"data": [...]}
        if any(value is not None for record in sample for value in values_of(record, dotted)):
            return dotted
    raise UsageError(f"{source} has no column {wanted!r}; choose one of {[*names, *nested_texts(sample)]} with {flag}")


def text_column(sample: Sequence[Record], wanted: str | None, source: object) -> str:
    """The named column, one called `text` or `input_ids`, or the only one that fits."""
    if wanted:
        return find_column(sample, wanted, source, "--text_column")
    names = column_names(sample)
    if usual := [name for plain in ("text", "inputids") for name in names if plain_name(name) == plain]:
        return usual[0]
    texts = {n: [v[:500] for r in sample if isinstance(v := r.values.get(n), str) and v.strip()] for n in names}
    worded = [name for name in names if any(any(map(str.isalpha, value)) for value in texts[name])]
    prose = [name for name in worded if 2 * sum(map(is_prose, texts[name])) >= len(texts[name])]
    others = [name for name in worded if name not in prose]
    rivals = [n for n in others if plain_name(n) in TEXT_NAMES or sum(map(len, texts[n])) > 80 * len(texts[n])]
    longer_than_labels = [name for name in worded if sum(map(len, texts[name])) > 12 * len(texts[name])]
    inner = nested_texts(sample)
    for fitting in (names, prose + rivals or longer_than_labels):
        if len(fitting) == 1:
            is_title = plain_name(fitting[0]) in _TITLE_NAMES or not texts[fitting[0]]
            if not is_title or inner.total() <= 4 * sum(map(len, texts[fitting[0]])):  # else the text is nested
                return fitting[0]
    names += inner
    raise UsageError(f"cannot tell which column of {source} holds the text; choose one of {names} with --text_column")
