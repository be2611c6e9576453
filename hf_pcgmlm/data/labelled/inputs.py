"""The records that a classifier predicts on: every one, in order, with its text as the user has it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from pcgmlm_runtime.settings import TAGGING

from ...errors import UsageError
from ..reading.columns import TEXT_NAMES, WORD_NAMES, column_names, find_column
from ..reading.documents import ReadCounts, sampled
from ..reading.lines import read_lines
from ..reading.records import Record, plain_name
from ..reading.sources import FilePart, Part
from .cells import field_of, parsed, text_or_words, verbatim_text
from .examples import Example, spans_when_joined
from .layout import Hints, guess_text_column
from .tags import with_prefix

Fields = dict[str, object]
Row = tuple[Example, Fields]


def _words_column(sample: Sequence[Record]) -> str | None:
    names = (name for name in column_names(sample) if plain_name(name) in WORD_NAMES)
    return next((name for name in names if any(isinstance(parsed(field_of(r, name)), list) for r in sample)), None)


def _text_column(sample: Sequence[Record], part: Part, hints: Hints) -> str:
    """Return the column that the model was trained on, or the only one that holds text."""
    has_text = any(plain_name(name) in TEXT_NAMES for name in column_names(sample))
    return hints.column("text", sample) or (not has_text and _words_column(sample)) or guess_text_column(sample, part)


def _with_every_record(file: FilePart, text: str | None, hints: Hints) -> FilePart:
    """A text file is CoNLL if its last column has the model's tags, and a table if it has a header with tabs."""
    if file.format == "text" and not file.options.file_format and file.path.with_suffix(".ann").is_file():
        return replace(file, format="document")  # as in brat, whose offsets count in the whole file
    others = {part.format: part for part in replace(file, every_row=True).candidates()[1:]}
    with suppress(UsageError):
        records = others["conll"].records(Counter()) if others and hints.problem_type == TAGGING else ()
        tags = [with_prefix(tag) for record in islice(records, 50) for tag in record.values["labels"]]
        if sum(tag in hints.labels for tag in tags) > 0.8 * len(tags):
            return others["conll"]
    lines = (line for _, line in read_lines(file.path, file.options.encoding) if line.strip())
    header = next(lines, "").split("\t") if "tsv" in others else []
    has_header = header[1:] and plain_name(text or hints.columns.get("text", "text")) in map(plain_name, header)
    return others["tsv"] if has_header else replace(file, every_row=True)


def _input(record: Record, form: str, hints: Hints, text_at: str, pair_at: str | None, words_at: str | None) -> Row:
    fields = dict(record.values)
    if form in ("text", "paragraphs"):
        fields["text"] = fields["text"].removesuffix("\n")
    value = field_of(Record(record.number, fields), text_at)
    words = parsed(field_of(record, words_at)) if words_at else None
    if isinstance(value, list) or (text_at == words_at and isinstance(words, list)):
        words = text_or_words(value if isinstance(value, list) else words, record)
        value = " ".join(words)
        fields.setdefault("text", value)  # which the offsets index
    text = verbatim_text(value, record)
    example = Example(record.where, text, None, "")
    if pair_at:
        second = field_of(record, pair_at)
        is_list = isinstance(second, list)
        example.pair = " ".join(text_or_words(second, record)) if is_list else verbatim_text(second, record)
    if isinstance(words, list) and all(isinstance(word, str) for word in words) and " ".join(words) == text:
        example.word_spans = spans_when_joined(words, hints.splitter)
    return example, {"text": text} if form == "conll" else fields


def _columns(
    sample: Sequence[Record], part: Part, text: str | None, pair: str | None, hints: Hints
) -> tuple[str, str | None, str | None]:
    """Return the columns of the text, of a second text and of a list of words."""
    if not sample:  # every record is empty
        return "text", None, None
    pair_at = hints.pair_column(sample, text, pair, part)
    others = [record.without(pair_at) for record in sample]
    text_at = find_column(others, text, part, "--text_column") if text else _text_column(others, part, hints)
    return text_at, pair_at, _words_column(others)


def read_piped_inputs(part: Part, text: str | None, pair: str | None, hints: Hints) -> Iterator[Row]:
    """Do what `read_inputs` does for a part that can be read only once. Its first record shows the columns."""
    columns = None
    for record in part.records(Counter()):
        columns = columns or _columns([record], part, text, pair, hints)
        yield _input(record, part.format, hints, *columns)


def read_inputs(
    parts: Sequence[Part], text: str | None, pair: str | None, hints: Hints, skipped: Counter[str]
) -> Iterator[Row]:
    """Yield an example and its fields for each record, empty ones too. `text` and `pair` are the user's columns."""
    for given in parts:
        part = _with_every_record(given, text, hints) if isinstance(given, FilePart) else given
        columns = _columns(sampled(part, ReadCounts())[0], part, text, pair, hints)
        named = {"file": str(part)} if part.format == "document" else {}
        for record in part.records(skipped):
            example, fields = _input(record, part.format, hints, *columns)
            yield example, named | fields
