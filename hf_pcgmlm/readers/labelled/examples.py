"""Examples for a classifier, from any source that the reader takes: with labels, or as records to predict on."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice

from pcgmlm_runtime.encoding import Input
from pcgmlm_runtime.settings import TAGGING
from pcgmlm_runtime.words import Span, WordSplitter

from ...errors import TextError, UsageError
from ..columns import LABEL_NAMES, TEXT_NAMES, WORD_NAMES, column_names, find_column
from ..documents import ReadCounts, as_text, check_not_empty, is_null, sampled
from ..lines import Record, plain_name, read_lines
from ..sources import TABLE_FORMATS, FilePart, Part
from .cells import (
    as_flag,
    as_number,
    as_probability,
    field_of,
    is_empty,
    label_name,
    label_or_labels,
    parsed,
    probabilities_in,
    text_or_words,
    verbatim_text,
)
from .exports import Unwrap, unwrapper
from .layout import ColumnLayout, Columns, Hints, find_layout, guess_text_column, split_tags
from .tags import ENDS_INSIDE, STARTS_INSIDE, holds_spans, read_annotations, tag_words, with_prefix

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
    probabilities: dict[str, float] | list[float] | None = None  # of the classes; `normalize_labels` names a list's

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

    @property
    def mentioned_labels(self) -> list[str]:
        """Its labels, and the other classes to which it gives a probability."""
        return [*self.labels, *(self.probabilities if isinstance(self.probabilities, dict) else ())]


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


def _sentences(part: Part, records: Iterator[Record], layout: ColumnLayout, counts: ReadCounts) -> Iterator[Example]:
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


def _from_spans(record: Record, layout: ColumnLayout, hints: Hints, counts: ReadCounts) -> Example | None:
    """A text without spans has no entities."""
    where, spans = record.where, field_of(record, layout.label)
    if not (text := verbatim_text(field_of(record, layout.text), record)).strip():
        counts.skipped["empty"] += 1
        return None
    found = [] if is_empty(spans) else read_annotations(spans, where)
    annotations = [each._replace(label=label_name(each.label, record)) for each in found]
    spans, tags = tag_words(text, annotations, hints.splitter, where, counts)
    return Example(where, [text[start:end] for start, end in spans], None, tags, spans, whole_text=text)


def _from_label_columns(record: Record, layout: ColumnLayout) -> list[str] | dict[str, float] | None:
    """Return the labels whose columns hold 1, or each one's probability, or None if all are empty."""
    cells = {name: value for name in layout.flags if not is_empty(value := field_of(record, name))}
    values = {name: float(flag) if (flag := as_flag(x)) is not None else as_probability(x) for name, x in cells.items()}
    numbers = {name: value for name, value in values.items() if value is not None}
    if cells and len(numbers) < len(layout.flags):
        raise UsageError(
            f"{record.where}: expected 0, 1 or a probability for each of {layout.label}, found {cells!r:.200}"
        )
    if all(value.is_integer() for value in numbers.values()):
        return [name for name, value in numbers.items() if value] if cells else None
    return numbers


def _from_cells(record: Record, layout: ColumnLayout, hints: Hints, counts: ReadCounts) -> Example | None:
    body = field_of(record, layout.text)
    label = _from_label_columns(record, layout) if layout.flags else field_of(record, layout.label)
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
        if layout.form == "text" and (probabilities := probabilities_in(label, record)):
            return Example(record.where, text, pair, "", probabilities=probabilities)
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
    needed = [layout.text, *(layout.flags or [layout.label])] if part.format in TABLE_FORMATS else []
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
        raise UsageError(errors[name] + (f" (read as {name}; see --file_format)" if len(errors) > 1 else ""))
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


_LEAST_SUMMED, _LEAST_AVERAGED = 3, 10  # rows. Fewer add up to the next one by chance
_MOST_WORDS = 3  # in the text of a row with a mean, which an ordinary row's value could equal by chance
_CLOSING_ROWS = 3  # a table may end in a sum, a mean and so on


def _is_rounded(label: str, value: float, terms: int = 1) -> bool:
    """Return whether a label is this value, up to the rounding of that many terms to the label's own decimals."""
    decimals = len(label.replace(",", ".").partition(".")[2])
    return math.isclose(as_number(label) or 0.0, value, rel_tol=1e-9, abs_tol=0.5 * math.sqrt(terms) * 10**-decimals)


class _Run:
    """The numbers of some rows in a row."""

    def __init__(self) -> None:
        self.terms, self.total, self.largest = 0, 0.0, 0.0

    def add(self, number: float) -> None:
        self.terms += number != 0
        self.total += number
        self.largest = max(self.largest, abs(number))

    def sums_to(self, label: str, largest_of_all: float) -> bool:
        """A sum must stand out from the ordinary rows, or small numbers such as ratings would match by chance."""
        stands_out = abs(self.total) > max(self.largest, largest_of_all) and self.terms >= _LEAST_SUMMED
        return stands_out and _is_rounded(label, self.total, self.terms if "." in label or "," in label else 1)


def summary_rows(rows: Sequence[tuple[object, object]]) -> set[int]:
    """Return the positions of the (text, label) rows that hold a total or a subtotal, or a closing mean."""
    numbered = [(at, str(label), x) for at, (_, label) in enumerate(rows) if (x := as_number(label)) is not None]
    if 2 * len(numbered) <= len(rows):
        return set()
    found, whole, since_subtotal, with_sums = set[int](), _Run(), _Run(), _Run()
    sizes = sorted(abs(number) for *_, number in numbered)
    usual = sizes[int(0.75 * len(sizes))]
    at, label, _ = numbered[0]
    rest = _Run()
    for *_, number in numbered[1:]:
        rest.add(number)
    if rest.sums_to(label, usual):  # it stands above the rows that it sums
        return {at}
    for place, (at, label, number) in enumerate(numbered):
        is_closing, count = place >= len(numbered) - _CLOSING_ROWS, place - len(found)
        is_named = len(str(rows[at][0]).split()) <= _MOST_WORDS
        is_total = is_closing and (whole.sums_to(label, usual) or with_sums.sums_to(label, usual))
        with_sums.add(number)  # a careless formula adds up the subtotals too
        if is_total or (is_named and since_subtotal.sums_to(label, usual)):
            found.add(at)
            since_subtotal = _Run()
        elif is_closing and is_named and count >= _LEAST_AVERAGED and _is_mean(label, whole.total / count):
            found.add(at)
        else:
            whole.add(number)
            since_subtotal.add(number)
    is_lone_subtotal = len(found) == 1 and min(found) < len(rows) - _CLOSING_ROWS
    return set() if is_lone_subtotal else found


def _is_mean(label: str, mean: float) -> bool:
    """A mean must have three digits or more, with a fraction, since an ordinary row may well equal a rounder one."""
    has_fraction = not (as_number(label) or 0.0).is_integer()
    return has_fraction and sum(map(str.isdigit, label.lstrip("-0.,"))) >= 3 and _is_rounded(label, mean)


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


def text_of(example: Example) -> str:
    text = example.text if isinstance(example.text, str) else " ".join(example.text)
    return text if example.pair is None else f"{text}\n{example.pair}"
