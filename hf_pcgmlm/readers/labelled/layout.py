"""Which columns of labelled data hold the text and the labels, and in which form."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from pcgmlm_runtime.settings import TAGGING, Settings
from pcgmlm_runtime.tags import NO_TYPE, entity_type
from pcgmlm_runtime.words import WordSplitter

from ...errors import UsageError
from .. import columns as known
from ..columns import column_names, find_column, is_prose, text_column
from ..lines import Record, plain_name
from ..sources import Part
from .cells import as_flag, as_number, as_probability, field_of, is_empty, parsed, probabilities_in
from .tags import holds_spans, with_prefix

_CLASS_NAMES = ("target", "class", "category", "sentiment")
_SPAN_NAMES, _POS_NAMES = ("entities", "ents", "spans"), ("pos", "upos", "postags")
_FILE_PATH = re.compile(r"(?i)(\S*[/\\].{1,200}|\S+)\.(txt|md|pdf|docx?|rtf|eml|json|png|jpe?g|wav|mp3)")
Columns = tuple[str | None, str | None, Sequence[str]]  # that the user named: of the text, a second text, the labels


@dataclass(frozen=True)
class Hints:
    """What the user's options or a trained model say about the data, before it is read."""

    problem_type: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # that the model was trained on, by role
    splitter: WordSplitter = field(default_factory=WordSplitter)  # of a text whose entities are character spans
    labels: Sequence[str] = ()  # of a trained model

    @classmethod
    def of_model(cls, settings: Settings, splitter: WordSplitter) -> "Hints":
        return cls(settings.task, settings.columns, splitter, settings.labels)

    def column(self, role: str, sample: Sequence[Record]) -> str | None:
        name = self.columns.get(role)
        return name if name and any(field_of(record, name) is not None for record in sample) else None

    def pair_column(self, sample: Sequence[Record], text: str | None, wanted: str | None, part: Part) -> str | None:
        """A model that was trained on pairs needs pairs. `text_pair` is the second text, unless one text was named."""
        usual = [] if text or self.columns.get("text") else _named(column_names(sample), ["textpair"])
        wanted = wanted or self.columns.get("pair") or next(iter(usual), None)
        return find_column(sample, wanted, part, "--text_pair_column") if wanted else None


@dataclass(frozen=True)
class ColumnLayout:
    """The form is that of one record: a text with its labels, lists of words and tags, a text with spans, or a word."""

    form: Literal["text", "lists", "spans", "word"]
    text: str
    label: str
    pair: str | None = None
    sentence_ids: Sequence[str] = ()  # the columns that say which sentence a word belongs to
    flags: Sequence[str] = ()  # the columns of 0 and 1 or of probabilities, where each label has one


def _cells(sample: Sequence[Record], column: str) -> list[object]:
    return [value for record in sample if not is_empty(value := field_of(record, column))]


def _named(names: Iterable[str], usual: Sequence[str]) -> list[str]:
    return [name for name in names if plain_name(name) in usual]


def split_tags(value: object) -> object:
    """A cell's list of tags, which may also be written with spaces or commas between them."""
    value = parsed(value)
    return re.split(r"[\s,]+", value.strip()) if isinstance(value, str) else value


def _entity_types(sample: Sequence[Record], column: str) -> set[str]:
    """Return the types of a column that cannot hold classes, since it has `O` and tags such as `B-PER`."""
    lists = [split_tags(value) for value in _cells(sample, column)]
    tags = {with_prefix(str(tag)) for tags in lists if isinstance(tags, list) for tag in tags}
    return set(filter(None, map(entity_type, tags))) - {NO_TYPE} if {"O", "o"} & tags else set()


def _label_columns(sample: Sequence[Record], part: Part, hints: Hints) -> list[str]:
    """Return the column of the labels, or a column for each label with 0 and 1 or with its probability."""
    names = column_names(sample)
    spans = [name for name in names if any(map(holds_spans, _cells(sample, name)))]
    tags = [name for name in names if (types := _entity_types(sample, name)) and "NP" not in types]  # not phrases
    if part.format == "conll" and (rivals := [n for n in tags if n.isdecimal() and n != names[-1]]):
        raise UsageError(f"{part} has tags in columns {rivals[0]} and {names[-1]}; choose one with --label_column")
    by_name = [_named(names, usual) for usual in (known.LABEL_NAMES[:2], known.LABEL_NAMES)]
    by_name.insert(1, [name for name in names if name.endswith(".responses")])  # Argilla's questions
    choices = [*by_name, spans, tags, *(_named(names, usual) for usual in (_SPAN_NAMES, known.TAG_NAMES, _POS_NAMES))]
    if hints.problem_type == TAGGING and spans:
        choices = [spans]
    elif "entities" in spans and "'score'" in repr(_cells(sample, "entities")) and any(by_name):
        choices = []  # `predict` wrote its entities beside the input's own labels
    if found := next(filter(None, choices), None):
        found = [name for name in found if name in spans + tags] or found
        others = [name for name in names if name not in found]
        rivals = found + [name for name in others if _is_another_opinion(sample, name, found[0])]
        if found[0] not in spans + tags and part.format != "conll":
            rivals += [name for name in others if _is_another_task(sample, name, found[0])]
            rivals += [] if hints.problem_type else spans
        return [_only_one(rivals, sample, part, hints)]
    candidates = [name for name in names if name in (hints.labels or names) and not _is_id(name)]
    shares = [name for name in candidates if _holds_probabilities(sample, name)]
    flags = [
        n for n in candidates if 2 * sum(as_flag(x) is not None for x in _cells(sample, n)) > len(_cells(sample, n))
    ]
    if len(shares) > 1:  # a class that is never likely may have only zeros
        return [name for name in candidates if name in shares + flags]
    if len(flags) > 1:
        return flags
    raise UsageError(f"cannot tell which column of {part} holds the labels; choose one of {names} with --label_column")


def _holds_probabilities(sample: Sequence[Record], column: str) -> bool:
    """Most cells suffice, so that a bad one is reported at its line, and does not make its class vanish."""
    cells = _cells(sample, column)
    numbers = [x for x in map(as_probability, cells) if x is not None]
    return 2 * len(numbers) > len(cells) and any(x not in (0, 1) for x in numbers)


def _is_another_opinion(sample: Sequence[Record], column: str, label: str) -> bool:
    """Return whether a column has the labels' names and gives some rows another, as `corrected_label` may.

    Numbers and flags are in many columns, so with those the column's own name must say so.
    """
    pairs = [(field_of(record, column), field_of(record, label)) for record in sample]
    pairs = [(one, other) for one, other in pairs if isinstance(one, str | int) and not is_empty(one)]
    if plain_name(column) == "inputlabel" or all(one == other for one, other in pairs):
        return False  # the first is what `predict` found beside its own answer
    own, labels = {str(one) for one, _ in pairs}, set(map(str, _cells(sample, label)))
    are_names = len(own) > 1 and all(as_flag(name) is None and as_number(name) is None for name in own)
    return (are_names or plain_name(label) in plain_name(column)) and 2 * len(own & labels) > len(own)


def _is_another_task(sample: Sequence[Record], column: str, label: str) -> bool:
    """Return whether a column is named as labels are too, and is more than the same classes under other names."""
    if plain_name(column) not in _CLASS_NAMES:
        return False
    pairs = {(str(field_of(record, column)), str(field_of(record, label))) for record in sample}
    own, labels = ({pair[side] for pair in pairs} for side in (0, 1))
    return len(own) > 1 and not len(pairs) == len(own) == len(labels)


def _only_one(columns: list[str], sample: Sequence[Record], part: Part, hints: Hints) -> str:
    """Return the one column that may hold the labels. A trained model's own labels can tell which that is."""
    columns = list(dict.fromkeys(columns))
    with_known = [name for name in columns if set(map(str, _cells(sample, name))) & set(hints.labels)]
    if len(columns := with_known or columns) > 1:
        raise UsageError(
            f"cannot tell which column of {part} holds the labels: {columns[0]!r} or {columns[1]!r}; "
            "choose one with --label_column"
        )
    return columns[0]


def _is_id(name: str) -> bool:
    return plain_name(name) in known.ID_NAMES or re.search(r"[\s_.-](?i:id|uuid)$|[a-z]I[Dd]$", name) is not None


def guess_text_column(sample: Sequence[Record], part: Part) -> str:
    """Return the column of the text. It is never one of ids, labels or codes, unless it has a text's usual name."""
    names = column_names(sample)
    others = [name for name in names if _is_id(name) or plain_name(name) in known.LABEL_NAMES]
    name = text_column([record.without(*others) for record in sample] if names != others else sample, None, part)
    are_codes = all(re.fullmatch(r"\S*\d\S*|[\W\d]+", str(value)[:99]) for value in _cells(sample, name))
    if plain_name(name) not in known.TEXT_NAMES and (name in others or are_codes):
        raise UsageError(f"{part} seems to hold no text; choose one of {names} with --text_column")
    return name


def _words_column(sample: Sequence[Record], names: Sequence[str], label: str, is_sure: bool) -> str | None:
    """Return the column that has a word for each tag, as a list or with spaces between the words."""
    tags = [len(each) if isinstance(each := split_tags(field_of(r, label)), list) else -1 for r in sample]
    usual = _named(names, known.WORD_NAMES) + _named(names, known.TEXT_NAMES)
    for name in usual + ([*names] if is_sure or not names[1:] else []):
        cells = [parsed(field_of(record, name)) for record in sample]
        words = [len(cell if isinstance(cell, list) else str(cell).split()) for cell in cells]
        sizes, are_lists = [a for a, b in zip(words, tags, strict=True) if a == b], list in map(type, cells)
        if (are_lists and not names[1:]) or (2 * len(sizes) > len(sample) and (are_lists or max(sizes) > 2 - is_sure)):
            return name
    return None


def _word_layout(sample: Sequence[Record], names: list[str], label: str, is_sure: bool) -> ColumnLayout | None:
    """Return the layout of a table with one word in each row, if this is one."""

    def is_sentence_id(name: str) -> bool:  # it is no prose, and stays the same or is left empty in the next row
        values = [field_of(record, name) for record in sample]
        return any(is_empty(b) or a == b for a, b in pairwise(values)) and not any(is_prose(str(x)) for x in values)

    ids = list(filter(is_sentence_id, _named(column_names(sample), known.SENTENCE_ID_NAMES)))
    ids = ids or list(filter(is_sentence_id, _named(column_names(sample), (["id"] if is_sure else []))))
    others, tags = [name for name in names if name not in ids], _cells(sample, label)
    usual = _named(others, known.WORD_NAMES) or ((_named(others, known.TEXT_NAMES) or others) if is_sure else [])
    has_gaps = sum(second.number > first.number + 1 for first, second in pairwise(sample)) > 1  # empty rows
    if not (usual and (is_sure or ids or has_gaps)) or any(isinstance(parsed(tag), list | dict) for tag in tags):
        return None
    words = _cells(sample, usual[0])
    single = sum(isinstance(word, str | int | float) and " " not in str(word).strip() for word in words)
    return ColumnLayout("word", usual[0], label, sentence_ids=ids) if single > 0.9 * len(words) else None


def _is_running_text(sample: Sequence[Record], name: str) -> bool:
    """Return whether most cells of a column are sentences, which vary more than labels do."""
    cells = [x for x in _cells(sample, name) if isinstance(x, str) and parsed(x) is x and is_prose(x) and len(x) > 12]
    cells = [x for x in cells if len(x.split()) > 3 or not x.isascii()]
    return 2 * len(cells) > len(sample) and 8 * len(set(cells)) > len(sample)


def _with_texts(column: str, sample: Sequence[Record], part: Part) -> str:
    """Return the column, unless it holds the paths of texts, as Label Studio's export of uploaded files does."""
    cells = _cells(sample, column)
    if cells and all(isinstance(value, str) and _FILE_PATH.fullmatch(value.strip()) for value in cells):
        raise UsageError(
            f"{part}: the column {column!r} holds file paths such as {cells[0]!r:.80}, not texts; "
            "put each file's text in its place"
        )
    return column


def find_layout(sample: Sequence[Record], part: Part, named: Columns, hints: Hints) -> ColumnLayout:
    if part.format in ("brat", "pubtator"):
        return ColumnLayout("spans", "text", "entities")
    text, wanted = named[0] or hints.column("text", sample), named[2] or filter(None, [hints.column("label", sample)])
    columns = [find_column(sample, name, part, "--label_column") for name in wanted]
    label, *more = columns = columns or _label_columns(sample, part, hints)
    pair = hints.pair_column(sample, text, named[1], part)
    others = [record.without(*columns, pair) for record in sample]
    text = text and find_column(others, text, part, "--text_column")
    names, labels = [text] if text else column_names(others), _cells(sample, label)
    is_tagging = hints.problem_type == TAGGING
    if any(map(holds_spans, labels)) or (is_tagging and all(parsed(x) in ([], {"entities": []}) for x in labels)):
        return ColumnLayout("spans", _with_texts(text or guess_text_column(others, part), sample, part), label)
    has_probabilities = any(probabilities_in(field_of(record, label), record) for record in sample)
    if (is_tagging or not hints.problem_type) and not (pair or more or has_probabilities):
        is_sure = is_tagging or bool(_entity_types(sample, label)) or 2 * labels.count("O") > len(labels)
        if words := _words_column(sample, names, label, is_sure):
            return ColumnLayout("lists", words, label)
        if layout := _word_layout(sample, names, label, is_sure):
            return layout
        if _entity_types(sample, label):
            raise UsageError(f"{sample[0].where}: {label!r} holds entity tags, but not one for each word")
    found = _with_texts(text or guess_text_column(others, part), sample, part)
    if not hints.labels and (second := next((n for n in names if n != found and _is_running_text(sample, n)), None)):
        remedy = f"pass --text_pair_column {second} to read both, or --text_column {found} to read one"
        raise UsageError(f"{part} has text in {found!r} and in {second!r}; {remedy}")
    return ColumnLayout("text", found, " and ".join(columns), pair, flags=(columns if more else []))
