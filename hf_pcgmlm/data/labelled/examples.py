"""Labelled examples for a classifier, from any source that the reader takes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, islice

from pcgmlm_runtime.encoding import Input
from pcgmlm_runtime.words import Span, WordSplitter

from ...errors import TextError, UsageError
from ..reading.columns import LABEL_NAMES
from ..reading.documents import ReadCounts, as_text, check_not_empty, is_null, sampled
from ..reading.lines import read_lines
from ..reading.records import Record, plain_name
from ..reading.sources import TABLE_FORMATS, FilePart, Part
from .cells import as_flag, field_of, is_empty, label_name, label_or_labels, parsed, text_or_words, verbatim_text
from .exports import Unwrap, unwrapper
from .layout import Columns, Hints, Layout, find_layout, split_tags
from .spans import ENDS_INSIDE, STARTS_INSIDE, holds_spans, read_annotations, tag_words
from .totals import summary_rows

_SAMPLE_SIZE, MAX_CELL_CHARS = 100, 1 << 22
_TOO_LONG = f"a cell of over {MAX_CELL_CHARS:,} characters, the limit for labelled data; split it"


def spans_when_joined(words: Sequence[str], splitter: WordSplitter | None = None) -> list[Span]:
    """Return where the words lie once spaces join them. With a splitter, return the parts that it makes of each."""
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    parts = (splitter.split_word(word) if splitter else [(0, len(word))] for word in words)
    return [(at + start, at + end) for at, own in zip(starts, parts, strict=False) for start, end in own]


@contextmanager
def naming_lines(examples: "Sequence[Example]") -> Iterator[None]:
    """Have the runtime's error about one of these examples name its file and line."""
    try:
        yield
    except TextError as error:
        raise UsageError(f"{examples[error.index].where}: {error.reason}") from None


@dataclass
class Example:
    where: str  # the file and the line, for messages
    text: str | list[str]  # words, for token classification
    pair: str | None
    label: str | list[str]
    word_spans: list[Span] = field(default_factory=list)  # where the words lie in the text, or in `whole_text`
    lines: Sequence[int] = ()  # of each word, where each has a line of its own
    whole_text: str | None = None  # that the words were split from, if that is not simply them with spaces between

    def as_input(self) -> Input:
        """Return the text or the words as the runtime takes them."""
        if isinstance(self.text, str):
            return Input(self.text, self.pair, self.word_spans or None)
        if self.whole_text is not None:
            return Input(self.whole_text, None, self.word_spans)
        return Input(" ".join(self.text), None, spans_when_joined(self.text))

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label


def _is_empty_record(record: Record) -> bool:
    return all(map(is_empty, record.values.values()))


def _unwrapped(part: Part, unwrap: Unwrap, skipped: Counter[str], needed: Sequence[str] = ()) -> Iterator[Record]:
    for record in part.records(skipped):
        if any(isinstance(value, str) and len(value) > MAX_CELL_CHARS for value in record.values.values()):
            raise UsageError(f"{record.where}: {_TOO_LONG}")
        if (missing := [name for name in needed if name not in record.values]) and not _is_empty_record(record):
            raise UsageError(f"{record.where}: the row has no cell for {missing[0]!r}")
        if found := unwrap(record, skipped):
            yield found


def _sample(part: Part, unwrap: Unwrap) -> list[Record]:
    """The first records. If they show no label, also the first one with spans: many texts have no entity."""
    records = (record for record in _unwrapped(part, unwrap, Counter()) if not _is_empty_record(record))
    sample = list(islice(records, _SAMPLE_SIZE))
    cells = [(name, value) for record in sample for name, value in record.values.items() if not is_empty(value)]
    if not any(holds_spans(value) or (plain_name(name) in LABEL_NAMES and parsed(value)) for name, value in cells):
        sample += islice((record for record in records if any(map(holds_spans, record.values.values()))), 1)
    return sample


def _sentences(part: Part, records: Iterator[Record], layout: Layout, counts: ReadCounts) -> Iterator[Example]:
    """A sentence ends where its id changes or, without ids, at an empty row. An empty id repeats the one above."""
    rows: list[tuple[Record, str, str]] = []
    ids: list[object] = [None] * len(layout.sentence_ids)
    is_divided = False

    def sentence() -> Example:
        found, words, tags = zip(*rows, strict=True)
        return Example(found[0].where, [*words], None, [*tags], lines=[record.number for record in found])

    for record in records:
        given = [field_of(record, name) for name in layout.sentence_ids]
        previous, ids = ids, [old if is_empty(new) else new for old, new in zip(ids, given, strict=True)]
        if rows and (ids != previous if layout.sentence_ids else _is_empty_record(record)):
            yield sentence()
            rows, is_divided = [], True
        word, tag = field_of(record, layout.text), field_of(record, layout.label)
        if is_null(word) or (is_empty(word) and is_empty(tag)):
            counts.skipped["empty"] += not _is_empty_record(record)
        elif is_empty(tag):
            raise UsageError(f"{record.where}: the word {word!r} has no tag")
        else:
            rows.append((record, as_text(word, record), label_name(tag, record)))
    if not is_divided and all(map(is_empty, ids)) and len(rows) > _SAMPLE_SIZE:
        raise UsageError(f"{part} has one word in each row; mark its sentences by empty rows or a column sentence_id")
    if rows:
        yield sentence()


def _from_spans(record: Record, layout: Layout, hints: Hints, counts: ReadCounts) -> Example | None:
    """A text without spans has no entities."""
    where, spans = record.where, field_of(record, layout.label)
    if not (text := verbatim_text(field_of(record, layout.text), record)).strip():
        counts.skipped["empty"] += 1
        return None
    found = [] if is_empty(spans) else read_annotations(spans, where)
    annotations = [each._replace(label=label_name(each.label, record)) for each in found]
    spans, tags = tag_words(text, annotations, hints.splitter, where, counts)
    return Example(where, [text[start:end] for start, end in spans], None, tags, spans, whole_text=text)


def _from_cells(record: Record, layout: Layout, hints: Hints, counts: ReadCounts) -> Example | None:
    body, label = field_of(record, layout.text), field_of(record, layout.label)
    flags = {name: value for name in layout.flags if not is_empty(value := field_of(record, name))}
    if flags and sum(as_flag(flag) is not None for flag in flags.values()) < len(layout.flags):
        raise UsageError(f"{record.where}: expected 0 or 1 for each of {layout.label}, found {flags!r:.200}")
    label = [name for name, flag in flags.items() if as_flag(flag)] if flags else label
    if layout.form == "lists" and not is_empty(label):
        body, label = parsed(body), split_tags(label)
        if isinstance(body, list) and ... in body:
            raise UsageError(f"{record.where}: NumPy cut this list short with '...'; save it as JSON or Parquet")
        if isinstance(body, str) and re.match(r"""\W*\[['"]""", body):
            raise UsageError(f"{record.where}: the list of words is damaged: {body!r:.80}")
        body = body.split() if isinstance(body, str) else body
    if not (text := text_or_words(body, record)):
        counts.skipped["empty"] += 1
    elif is_empty(label):
        counts.skipped["without a label"] += 1
    else:
        pair = as_text(field_of(record, layout.pair) or "", record) if layout.pair else None
        return Example(record.where, text, pair, label_or_labels(label, record), lines=record.lines)
    return None


def _read_as(part: Part, columns: Columns, hints: Hints) -> tuple[list[Example], ReadCounts]:
    unwrap, counts = unwrapper(sampled(part, ReadCounts())[0], columns[2]), ReadCounts(formats={part.format})
    if not (sample := _sample(part, unwrap)):
        counts.skipped["empty"] += sum(1 for _ in _unwrapped(part, unwrap, counts.skipped))
        return [], counts
    layout = find_layout(sample, part, columns, hints)
    ids = " and ".join(layout.sentence_ids)
    roles = {"text": layout.text, "pair": layout.pair, "label": layout.label, "sentence id": ids}
    counts.roles = {role: name for role, name in roles.items() if name}
    needed = [layout.text, *(layout.flags or [layout.label])] * (part.format in TABLE_FORMATS)
    records = _unwrapped(part, unwrap, counts.skipped, needed)
    if layout.form == "word":
        return list(_sentences(part, records, layout, counts)), counts
    read = _from_spans if layout.form == "spans" else _from_cells
    examples = [example for record in records if (example := read(record, layout, hints, counts))]
    if layout.form == "text" and part.format in TABLE_FORMATS:
        for position in sorted(summary_rows([(each.text, each.label) for each in examples]), reverse=True):
            counts.note("rows hold the sum or the mean of other rows, and are left out", examples.pop(position).where)
            counts.skipped["sums or means of other rows"] += 1
    return examples, counts


def _read(given: Part, columns: Columns, hints: Hints) -> tuple[list[Example], ReadCounts]:
    """Read a file in each format that it may have. Exactly one reading must remain."""
    readings, errors = {}, {}
    if isinstance(given, FilePart) and given.format in ("text", "csv", "tsv", "conll"):  # before any reader splits it
        lines = read_lines(given.path, given.options.encoding)
        if number := next((number for number, line in lines if len(line) > MAX_CELL_CHARS), 0):
            raise UsageError(f"{given}, line {number}: {_TOO_LONG}")
    for part in given.candidates() if isinstance(given, FilePart) else [given]:
        try:
            readings[part.format] = _read_as(part, columns, hints)
        except UsageError as error:
            errors[part.format] = str(error)
    if not readings:  # report the format that fitted the most lines. An error without a line came after the last
        name = max(errors, key=lambda name: float([*re.findall(r", line (\d+):", errors[name]), "inf"][0]))
        raise UsageError(errors[name] + f" (read as {name}; see --file_format)" * (len(errors) > 1))
    if len(readings) > 1 and len({repr([(e.text, e.label) for e in x]) for x, _ in readings.values()}) > 1:
        raise UsageError(f"{given} can be read as {' or as '.join(readings)}; choose one with --file_format")
    return next(iter(readings.values()))


def read_examples(parts: Sequence[Part], columns: Columns, counts: ReadCounts, hints: Hints) -> list[Example]:
    """Read every example, and count what is skipped or changed. Entities become words and tags, however written."""
    examples, own = list[Example](), ReadCounts()
    for found, its_counts in (_read(part, columns, hints) for part in parts):
        examples += found
        own.add(its_counts)
    (starts, where), (ends, _) = (own.notes.get(note, (0, "")) for note in (STARTS_INSIDE, ENDS_INSIDE))
    spans = sum(tag.startswith("B-") for example in examples for tag in example.labels) if starts else 0
    if 2 * (starts + ends) > spans and 4 * starts > spans:  # Korean's entities often end inside a word
        raise UsageError(f"{where}: most spans miss the words' boundaries; their offsets must count characters from 0")
    counts.add(own)
    counts.documents += len(examples)
    check_not_empty(parts, counts)
    return examples
