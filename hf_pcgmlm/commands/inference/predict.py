"""A classifier's answer for each record of some files: what `pcgmlm predict` runs."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ...config.options import CLASSIFY_OPTIONS, build, check_known
from ...data.labelled import Example, field_of
from ...data.reading.columns import find_column, text_column
from ...data.reading.documents import ReadCounts, as_text, is_null, sampled
from ...data.reading.records import Record
from ...data.reading.sources import Part, file_parts
from ...errors import UsageError
from ...model.io.loading import max_sequence_length
from ...tasks.base import ExampleEncoder, stored_labels
from ...utils.display import describe
from ...utils.paths import Paths, Source
from ..build.pretrained import TRAINED_LENGTH, check_length, length_warnings
from .evaluate_classifier import load_classifier, logits_of


def _text(part: Part, record: Record, column: str | None) -> str:
    """As it stands in the file, so that offsets count from its start."""
    value = field_of(record, column) if column else None
    if isinstance(value, list):
        return " ".join(as_text(word, part, record) for word in value)
    plain = "" if is_null(value) else as_text(value, part, record)
    return value.removesuffix("\n") if isinstance(value, str) else plain


def _examples(parts: Sequence[Part], text: str | None, pair: str | None) -> Iterator[Example]:
    for part in parts:
        sample = sampled(part, ReadCounts())[0]
        second = pair and sample and find_column(sample, pair, part, "--text_pair_column")
        others = [Record(number, {k: v for k, v in values.items() if k != second}) for number, values in sample]
        first = text_column(others, text, part) if sample else None
        for record in part.records(Counter()):
            yield Example(
                part.where(record), _text(part, record, first), _text(part, record, second) if second else None, ""
            )


def predict(model: Source, files: Paths, **options: Any) -> list[dict[str, Any]]:
    """Run `pcgmlm predict`; each flag is a keyword. Returns one answer for each record, in order, blank ones too."""
    check_known(options, *CLASSIFY_OPTIONS)
    settings, read = (build(options, kind) for kind in CLASSIFY_OPTIONS)
    if settings.label_column:
        raise UsageError("predict reads no labels; to score against them, run `pcgmlm eval`")
    network, tokenizer, task = load_classifier(model)
    length = max_sequence_length(network.config)
    if task.splits_long_texts:  # so no row need be longer than those that it learnt from
        length = getattr(network.config, TRAINED_LENGTH, length)
    check_length(network.config, length := settings.max_seq_length or length)
    examples = list(_examples(file_parts(files, read, labelled=True), read.text_column, settings.text_pair_column))
    maker, longest = ExampleEncoder({}, tokenizer, length, settings.truncate, ReadCounts()), [0]

    def run(rows: Sequence[dict[str, Any]]) -> Iterator[Any]:
        longest.extend(len(row["input_ids"]) for row in rows)
        return logits_of(network, tokenizer, rows, settings.batch_size)

    answers = task.answers(examples, maker, run, stored_labels(network.config))
    cut = [f"skipped {describe(maker.tally.skipped)}"] if +maker.tally.skipped else []
    for warning in (*cut, *length_warnings(network, max(longest))):
        print(f"warning: {warning}", file=sys.stderr)
    return answers
