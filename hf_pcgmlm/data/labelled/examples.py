"""Labelled examples for a classifier, from any source that the reader takes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ...errors import UsageError
from ..reading.documents import ReadCounts, as_text, check_not_empty, sampled
from ..reading.records import Record, plain_name
from ..reading.sources import Part
from .cells import field_of, is_empty, label_name, label_or_labels, parsed, text_or_words, verbatim_text
from .exports import Unwrap, unwrapper
from .layout import Hints, Layout, find_layout, split_tags
from .spans import holds_spans, read_annotations, tag_words
from .words import Span

_SAMPLE_SIZE = 100
_LABEL_HINTS = ("label", "labels", "class", "category", "sentiment", "target", "score")


@dataclass
class Example:
    where: str  # the file and the line, for messages
    text: str | list[str]  # words, for token classification
    pair: str | None
    label: str | list[str]
    word_spans: list[Span] = field(default_factory=list)  # of a text to predict on, if its words are given

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label


def _is_empty_record(record: Record) -> bool:
    return all(map(is_empty, record.values.values()))


def _unwrapped(part: Part, unwrap: Unwrap, skipped: Counter[str]) -> Iterator[Record]:
    return filter(None, (unwrap(record, skipped) for record in part.records(skipped)))


def _sample(part: Part, unwrap: Unwrap) -> list[Record]:
    """The first records. If they show no label, also the first one with spans: many texts have no entity."""
    records = (record for record in _unwrapped(part, unwrap, Counter()) if not _is_empty_record(record))
    sample = list(islice(records, _SAMPLE_SIZE))
    cells = [(name, value) for record in sample for name, value in record.values.items() if not is_empty(value)]
    if not any(holds_spans(value) or (plain_name(name) in _LABEL_HINTS and parsed(value)) for name, value in cells):
        sample += islice((record for record in records if any(map(holds_spans, record.values.values()))), 1)
    return sample


def _sentences(part: Part, records: Iterator[Record], layout: Layout, counts: ReadCounts) -> Iterator[Example]:
    """A sentence ends where its id changes or, without ids, at an empty row. An empty id repeats the one above."""
    rows: list[tuple[Record, str, str]] = []
    ids: list[object] = [None] * len(layout.sentence_ids)
    is_divided = False

    def sentence() -> Example:
        return Example(part.where(rows[0][0]), [word for _, word, _ in rows], None, [tag for _, _, tag in rows])

    for record in records:
        given = [field_of(record, name) for name in layout.sentence_ids]
        previous, ids = ids, [old if is_empty(new) else new for old, new in zip(ids, given, strict=True)]
        if rows and (ids != previous if layout.sentence_ids else _is_empty_record(record)):
            yield sentence()
            rows, is_divided = [], True
        word, tag = field_of(record, layout.text), field_of(record, layout.label)
        if is_empty(word):
            counts.skipped["empty"] += not _is_empty_record(record)
        elif is_empty(tag):
            raise UsageError(f"{part.where(record)}: the word {word!r} has no tag")
        else:
            rows.append((record, as_text(word, part, record), label_name(tag, part, record)))
    if not is_divided and all(map(is_empty, ids)) and len(rows) > _SAMPLE_SIZE:
        raise UsageError(
            f"{part} has one word in each row, and nothing says where a sentence ends; "
            "add a column called sentence_id, or an empty row after each sentence"
        )
    if rows:
        yield sentence()


def _from_spans(part: Part, record: Record, layout: Layout, hints: Hints, counts: ReadCounts) -> Example | None:
    """A text without spans has no entities."""
    where, spans = part.where(record), field_of(record, layout.label)
    if not (text := verbatim_text(field_of(record, layout.text), part, record)).strip():
        counts.skipped["empty"] += 1
        return None
    found = [] if is_empty(spans) else read_annotations(spans, where)
    annotations = [each._replace(label=label_name(each.label, part, record)) for each in found]
    words, tags = tag_words(text, annotations, hints.splitter, where, counts)
    return Example(where, words, None, tags)


def _from_cells(part: Part, record: Record, layout: Layout, counts: ReadCounts) -> Example | None:
    body, label = field_of(record, layout.text), field_of(record, layout.label)
    if layout.form == "lists" and not is_empty(label):
        body, label = parsed(body), split_tags(label)
        if isinstance(body, list) and ... in body:
            raise UsageError(f"{part.where(record)}: NumPy cut this list short with '...'; save it as JSON or Parquet")
        if isinstance(body, str) and re.match(r"""\W*\[['"]""", body):
            raise UsageError(f"{part.where(record)}: the list of words is damaged: {body!r:.80}")
        body = body.split() if isinstance(body, str) else body
    if not (text := text_or_words(body, part, record)):
        counts.skipped["empty"] += 1
    elif is_empty(label):
        counts.skipped["without a label"] += 1
    else:
        pair = as_text(field_of(record, layout.pair) or "", part, record) if layout.pair else None
        return Example(part.where(record), text, pair, label_or_labels(label, part, record))
    return None


def read_examples(
    parts: Sequence[Part],
    text: str | None,
    pair: str | None,
    label: str | None,
    counts: ReadCounts,
    hints: Hints | None = None,
) -> list[Example]:
    """Read every example. Entities become words and tags, whichever way they were written.

    Args:
        parts: the files or datasets.
        text: the column of the text or the words. None finds it.
        pair: the column of a second text, if there is one.
        label: the column of the labels. None finds it.
        counts: receives the columns that were taken, and all that was skipped or changed.
        hints: what the user's options or a trained model say about the data.
    """
    examples: list[Example] = []
    hints = hints or Hints()
    for part in parts:
        unwrap = unwrapper(part, sampled(part, ReadCounts())[0])
        records = _unwrapped(part, unwrap, counts.skipped)
        if not (sample := _sample(part, unwrap)):
            counts.skipped["empty"] += sum(1 for _ in records)
            continue
        layout = find_layout(sample, part, text, pair, label, hints)
        roles = {"text": layout.text, "pair": layout.pair, "label": layout.label}
        roles["sentence id"] = " and ".join(layout.sentence_ids)
        counts.roles |= {role: name for role, name in roles.items() if name}
        if layout.form == "word":
            examples += _sentences(part, records, layout, counts)
        elif layout.form == "spans":
            examples += filter(None, (_from_spans(part, record, layout, hints, counts) for record in records))
        else:
            examples += filter(None, (_from_cells(part, record, layout, counts) for record in records))
    counts.documents += len(examples)
    check_not_empty(parts, counts)
    return examples
