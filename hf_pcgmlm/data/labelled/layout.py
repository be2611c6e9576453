"""Which columns of labelled data hold the text and the labels, and in which form."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from ...errors import UsageError
from ..reading.columns import (
    SENTENCE_ID_NAMES,
    TAG_NAMES,
    TEXT_NAMES,
    WORD_NAMES,
    column_names,
    find_column,
    is_prose,
    text_column,
)
from ..reading.records import Record, plain_name
from ..reading.sources import Part
from .cells import field_of, is_empty, parsed
from .spans import holds_spans
from .tags import are_surely_entity_tags
from .words import WordSplitter

TAGGING = "token_classification"
_ID_NAMES = ("id", "idx", "index", "uid", "guid", "uuid", "key")
_LABEL_NAMES = ("label", "labels", "tags", "nertags", "target", "class", "category", "sentiment", "score")
_SPAN_NAMES = ("entities", "ents", "spans")
_PART_OF_SPEECH_NAMES = ("pos", "upos", "postags")


@dataclass(frozen=True)
class Hints:
    """What is known about the data before it is read.

    Attributes:
        problem_type: the task, if the user named it or a model is trained for it.
        columns: the columns that the model was trained on, by role. They are taken where the data has them.
        splitter: splits a text into words, for entities that are given as character spans.
    """

    problem_type: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    splitter: WordSplitter = field(default_factory=WordSplitter)

    def column(self, role: str, sample: Sequence[Record]) -> str | None:
        name = self.columns.get(role)
        return name if name and any(field_of(record, name) is not None for record in sample) else None

    def pair_column(self, sample: Sequence[Record], wanted: str | None, part: Part) -> str | None:
        """A model that was trained on pairs needs pairs."""
        wanted = wanted or self.columns.get("pair")
        return find_column(sample, wanted, part, "--text_pair_column") if wanted else None


@dataclass(frozen=True)
class Layout:
    """The form is that of one record: a text with its labels, lists of words and tags, a text with spans, or a word."""

    form: Literal["text", "lists", "spans", "word"]
    text: str
    label: str
    pair: str | None = None
    sentence_ids: tuple[str, ...] = ()  # the columns that say which sentence a word belongs to


def _cells(sample: Sequence[Record], column: str) -> list[object]:
    return [value for record in sample if not is_empty(value := field_of(record, column))]


def _named(names: Iterable[str], usual: Sequence[str]) -> list[str]:
    return [name for name in names if plain_name(name) in usual]


def split_tags(value: object) -> object:
    """A cell's list of tags, which may also be written with spaces or commas between them."""
    value = parsed(value)
    return re.split(r"[\s,]+", value.strip()) if isinstance(value, str) else value


def _holds_entity_tags(sample: Sequence[Record], column: str) -> bool:
    lists = [split_tags(value) for value in _cells(sample, column)]
    return are_surely_entity_tags({str(tag) for tags in lists if isinstance(tags, list) for tag in tags})


def _label_column(sample: Sequence[Record], part: Part, problem_type: str | None) -> str:
    names = column_names(sample)
    spans = [name for name in names if any(map(holds_spans, _cells(sample, name)))]
    by_name = [_named(names, usual) for usual in (_LABEL_NAMES[:2], _LABEL_NAMES)]
    if problem_type == TAGGING and spans:
        choices = [spans]
    elif "entities" in spans and "'score'" in repr(_cells(sample, "entities")) and any(by_name):
        choices = []  # `predict` wrote its entities beside the input's own labels
    else:
        tags = [name for name in names if _holds_entity_tags(sample, name)]
        other_names = [_named(names, usual) for usual in (_SPAN_NAMES, TAG_NAMES, _PART_OF_SPEECH_NAMES)]
        choices = [*by_name, spans, tags, *other_names]
    for found in choices:
        if len(found) == 1:
            return found[0]
    raise UsageError(f"cannot tell which column of {part} holds the labels; choose one of {names} with --label_column")


def is_id_name(name: str) -> bool:
    return plain_name(name) in _ID_NAMES or re.search(r"[\s_.-](?i:id|uuid)$|[a-z]I[Dd]$", name) is not None


def guess_text_column(sample: Sequence[Record], part: Part) -> str:
    """The column of the text, which is never one of ids or of numbers unless it has a text's usual name."""
    names = column_names(sample)
    ids = [name for name in names if is_id_name(name)]
    name = text_column([record.without(*ids) for record in sample] if len(ids) < len(names) else sample, None, part)
    has_letters = any(character.isalpha() for value in _cells(sample, name) for character in str(value))
    if plain_name(name) not in TEXT_NAMES and (name in ids or not has_letters):
        raise UsageError(f"{part} seems to hold no text; choose one of {names} with --text_column")
    return name


def _column_of_word_lists(sample: Sequence[Record], names: Sequence[str], label: str) -> str | None:
    """The column that has a word for each tag."""
    tags = [parsed(field_of(record, label)) for record in sample]
    for name in sorted(names, key=lambda name: plain_name(name) not in WORD_NAMES):
        cells = [field_of(record, name) for record in sample]
        pairs = [(a, b) for a, b in zip(map(parsed, cells), tags, strict=True) if isinstance(a, list)]
        matching = sum(isinstance(b, list) and len(a) == len(b) for a, b in pairs)
        is_named = plain_name(name) in WORD_NAMES or len(names) == 1
        are_real_lists = any(isinstance(value, list) for value in cells) and any(isinstance(b, list) for b in tags)
        if is_named and (are_real_lists or 2 * matching > len(sample)):
            return name
        if plain_name(name) in TEXT_NAMES and 2 * matching > len(sample):
            return name
    return None


def _sentence_id_columns(sample: Sequence[Record], names: Sequence[str]) -> tuple[str, ...]:
    """The columns whose value is no prose, and stays the same or is left empty from one row to the next."""
    for usual in (SENTENCE_ID_NAMES, ("id",)):
        found = []
        for name in _named(names, usual):
            values = [field_of(record, name) for record in sample]
            repeats = any(is_empty(second) or first == second for first, second in pairwise(values))
            found += [name] if repeats and not any(is_prose(str(value)) for value in values) else []
        if found:
            return tuple(found)
    return ()


def _word_layout(sample: Sequence[Record], names: list[str], label: str, is_tagging: bool) -> Layout | None:
    """The layout of a table with one word in each row, if this is one."""
    tags = _cells(sample, label)
    if any(isinstance(parsed(tag), list | dict) for tag in tags):
        return None
    is_sure = is_tagging or are_surely_entity_tags({str(tag).strip() for tag in tags})
    ids = _sentence_id_columns(sample, [name for name in column_names(sample) if name != label])
    others = [name for name in names if name not in ids]
    usual = _named(others, WORD_NAMES) or (is_sure and (_named(others, TEXT_NAMES) or others))
    if not usual or not (is_sure or (ids and plain_name(ids[0]) != "id")):
        return None
    words = _cells(sample, usual[0])
    single = sum(isinstance(word, str | int | float) and len(str(word).split()) == 1 for word in words)
    return Layout("word", usual[0], label, sentence_ids=ids) if single > 0.9 * len(words) else None


def find_layout(
    sample: Sequence[Record], part: Part, text: str | None, pair: str | None, label: str | None, hints: Hints
) -> Layout:
    """`text`, `pair` and `label` are the columns that the user named."""
    label, text = label or hints.column("label", sample), text or hints.column("text", sample)
    label = find_column(sample, label, part, "--label_column") if label else None
    label = label or _label_column(sample, part, hints.problem_type)
    pair = hints.pair_column(sample, pair, part)
    others = [record.without(label, pair) for record in sample]
    text = text and find_column(others, text, part, "--text_column")
    names = [text] if text else column_names(others)
    labels, is_tagging = _cells(sample, label), hints.problem_type == TAGGING
    if any(map(holds_spans, labels)):
        return Layout("spans", text or guess_text_column(others, part), label)
    if words := _column_of_word_lists(sample, names, label):
        return Layout("lists", words, label, pair)
    if (is_tagging or hints.problem_type is None) and not pair:
        if is_tagging and all(parsed(value) in ([], {"entities": []}) for value in labels):
            return Layout("spans", text or guess_text_column(others, part), label)
        if layout := _word_layout(sample, names, label, is_tagging):
            return layout
        has_several = any(isinstance(tags := split_tags(value), list) and tags[1:] for value in labels)
        if has_several and (is_tagging or _holds_entity_tags(sample, label)):
            text = text or next(iter(_named(names, WORD_NAMES)), None)
            return Layout("lists", text or guess_text_column(others, part), label)
    return Layout("text", text or guess_text_column(others, part), label, pair)
