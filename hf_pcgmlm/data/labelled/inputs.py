"""The records that a classifier predicts on: every one, in order, with its text as the user has it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate

from ...errors import UsageError
from ..reading.columns import TEXT_NAMES, WORD_NAMES, column_names, find_column
from ..reading.documents import ReadCounts, sampled
from ..reading.records import Record, plain_name
from ..reading.sources import FilePart, Part
from .cells import field_of, is_empty, parsed, text_or_words, verbatim_text
from .examples import Example
from .layout import Hints, guess_text_column
from .words import Span

Fields = dict[str, object]


def _words_column(sample: Sequence[Record]) -> str | None:
    names = (name for name in column_names(sample) if plain_name(name) in WORD_NAMES)
    return next((name for name in names if any(isinstance(parsed(field_of(r, name)), list) for r in sample)), None)


def _text_column(sample: Sequence[Record], part: Part, hints: Hints) -> str:
    """The column that the model was trained on, or the only one that holds text."""
    if name := hints.column("text", sample):
        return name
    names = column_names(sample)
    if not any(plain_name(name) in TEXT_NAMES for name in names) and (name := _words_column(sample)):
        return name
    name = guess_text_column(sample, part)
    values = [str(value) for record in sample if not is_empty(value := field_of(record, name))]
    are_codes = all(len(value.split()) == 1 and any(map(str.isdigit, value)) for value in values)
    if are_codes and plain_name(name) not in TEXT_NAMES and len(names) > 1:
        raise UsageError(f"the column {name!r} of {part} seems to hold ids; choose one of {names} with --text_column")
    return name


def _spans_of(words: list[str]) -> list[Span]:
    """Where each word stands once they are joined by spaces."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    return [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]


def _input(
    part: Part, record: Record, text_at: str, pair_at: str | None, words_at: str | None
) -> tuple[Example, Fields]:
    fields, form = dict(record.values), getattr(part, "format", None)
    if form in ("text", "paragraphs"):
        fields["text"] = fields["text"].removesuffix("\n")
    value = field_of(Record(record.number, fields), text_at)
    words = parsed(field_of(record, words_at)) if words_at else None
    if isinstance(value, list) or (text_at == words_at and isinstance(words, list)):
        words = text_or_words(value if isinstance(value, list) else words, part, record)
        value = " ".join(words)
        fields.setdefault("text", value)  # which the offsets index
    text = verbatim_text(value, part, record)
    example = Example(part.where(record), text, None, "")
    if pair_at:
        second = field_of(record, pair_at)
        is_list = isinstance(second, list)
        example.pair = " ".join(text_or_words(second, part, record)) if is_list else verbatim_text(second, part, record)
    if isinstance(words, list) and all(isinstance(word, str) for word in words) and " ".join(words) == text:
        example.word_spans = _spans_of(words)
    return example, {"text": text} if form == "conll" else fields


def read_inputs(
    parts: Sequence[Part],
    text: str | None,
    pair: str | None,
    hints: Hints,
    tags: Collection[str],
    skipped: Counter[str],
) -> Iterator[tuple[Example, Fields]]:
    """One example for each record, empty ones too, with the record's fields.

    Args:
        parts: the files or datasets.
        text: the column of the text. None takes the one that the model was trained on, or finds it.
        pair: the column of a second text.
        hints: what the model says about its data.
        tags: a tagger's tags. A text file is taken for CoNLL only if its last column holds these.
        skipped: counts the lines that are no records, such as a title above a table's header.
    """
    for given in parts:
        part = given.for_prediction(tags) if isinstance(given, FilePart) else given
        columns: tuple[str, str | None, str | None] = ("text", None, None)  # where every record is empty
        if sample := sampled(part, ReadCounts())[0]:
            pair_at = hints.pair_column(sample, pair, part)
            others = [record.without(pair_at) for record in sample]
            text_at = find_column(others, text, part, "--text_column") if text else _text_column(others, part, hints)
            columns = text_at, pair_at, _words_column(others)
        for record in part.records(skipped):
            yield _input(part, record, *columns)
