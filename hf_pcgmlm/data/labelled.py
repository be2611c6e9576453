"""Labelled examples for a classifier, from any source that the reader takes."""

import json
import math
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import UsageError
from .reading.columns import column_names, find_column, text_column, values_of
from .reading.documents import ReadCounts, as_text, check_not_empty, is_null, sampled
from .reading.records import Record, plain_name
from .reading.sources import Part

_ID_NAMES = ("id", "idx", "index", "uid", "guid", "uuid", "key")
_LABEL_NAMES = ("label", "labels", "tags", "nertags", "target", "class", "category", "sentiment", "score")


@dataclass
class Example:
    where: str
    text: str | list[str]  # words, for token classification
    pair: str | None
    label: str | list[str]

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label


def _label_column(sample: Sequence[Record], wanted: str | None, part: Part) -> str:
    if wanted:
        return find_column(sample, wanted, part, "--label_column")
    names = column_names(sample)
    for usual in (_LABEL_NAMES[:2], _LABEL_NAMES):
        if len(found := [name for name in names if plain_name(name) in usual]) == 1:
            return found[0]
    raise UsageError(f"cannot tell which column of {part} holds the labels; choose one of {names} with --label_column")


def _split_line(record: Record) -> Record:
    """A plain text file has a label, whitespace and the text on each line."""
    return Record(record.number, dict(zip(("label", "text"), record.values["text"].split(maxsplit=1), strict=False)))


def _name(value: object, part: Part, record: Record) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return unicodedata.normalize("NFC", as_text(value, part, record))


def _label(value: object, part: Part, record: Record) -> str | list[str]:
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):  # a list in a table's cell
        try:
            value = json.loads(value if '"' in value else value.replace("'", '"'))
        except (ValueError, RecursionError):
            return value
    return [_name(item, part, record) for item in value] if isinstance(value, list) else _name(value, part, record)


def text_or_words(value: object, part: Part, record: Record) -> str | list[str]:
    if isinstance(value, list):
        return [as_text(word, part, record) for word in value]
    return "" if is_null(value) else as_text(value, part, record)


def field_of(record: Record, column: str) -> object:
    found = values_of(record, column)
    return found[0] if len(found) == 1 else found


def _holds_ids(sample: Sequence[Record], column: str) -> bool:
    worded = any(any(map(str.isalpha, str(field_of(record, column) or ""))) for record in sample)
    return not worded or plain_name(column) in _ID_NAMES


def read_examples(
    parts: Sequence[Part], text: str | None, pair: str | None, label: str | None, counts: ReadCounts
) -> list[Example]:
    """`text`, `pair` and `label` name columns; None finds the text and the label."""
    examples = []
    for part in parts:
        sample, records = sampled(part, counts)
        if not sample:
            continue
        if getattr(part, "format", None) == "text":
            sample, records = list(map(_split_line, sample)), map(_split_line, records)
        label_at = _label_column(sample, label, part)
        pair_at = pair and find_column(sample, pair, part, "--text_pair_column")
        others = [record.without(label_at, pair_at) for record in sample]
        words = next((name for name in column_names(others) if plain_name(name) in ("tokens", "words")), None)
        listed = any(isinstance(record.values.get(label_at), list) for record in sample)
        text_at = words if words and listed and not text else text_column(others, text, part)
        if not text and not listed and _holds_ids(sample, text_at):
            raise UsageError(f"{part} seems to hold no text; choose one of {column_names(sample)} with --text_column")
        roles = {"text": text_at, "pair": pair_at, "label": label_at}
        counts.roles |= {role: name for role, name in roles.items() if name}
        no_label = ("", "-") if getattr(part, "format", None) in ("csv", "tsv") else ("",)
        for record in records:
            value = field_of(record, label_at)
            body = text_or_words(field_of(record, text_at), part, record)
            if not body:
                counts.skipped["empty"] += 1
            elif is_null(value) or (tag := _label(value, part, record)) in no_label:
                counts.skipped["without a label"] += 1
            else:
                second = as_text(field_of(record, pair_at) or "", part, record) if pair_at else None
                examples.append(Example(part.where(record), body, second, tag))
                counts.documents += 1
    check_not_empty(parts, counts)
    return examples


def as_number(label: object) -> float | None:
    """A decimal comma is read as a point, unless three digits follow it and it might group thousands."""
    if not isinstance(label, str):
        return None
    whole, comma, fraction = label.partition(",")
    try:
        value = float(f"{whole}.{fraction}" if comma and (len(fraction) != 3 or whole in ("0", "-0")) else label)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def label_warnings(names: Sequence[str]) -> list[str]:
    """Labels are taken as typed, so `pos` and `Pos.` are two classes; that is seldom meant."""
    spellings = defaultdict(list)
    for name in names:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    alike = [group for group in spellings.values() if len(group) > 1]
    return [f"the labels {group} are spelt nearly alike, and count as different" for group in alike]
