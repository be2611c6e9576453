"""A classifier's answer for each record of some files: what `pcgmlm predict` runs."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import Tensor

from ...config.options import CLASSIFY_OPTIONS, ClassifyOptions, build, check_known
from ...config.reading import ReadOptions
from ...data.labelled import Example, field_of, text_or_words
from ...data.reading.columns import find_column, text_column
from ...data.reading.documents import ReadCounts, sampled
from ...data.reading.records import Record
from ...data.reading.sources import Part, file_parts
from ...errors import UsageError
from ...model.io.loading import max_sequence_length
from ...tasks.base import ExampleEncoder, Sequences, stored_labels
from ...tasks.results import Prediction
from ...utils.display import describe
from ...utils.paths import Paths, Source
from ..build.pretrained import TRAINED_LENGTH, check_length, length_warnings
from ..objects import library_call
from .evaluate_classifier import load_classifier, sequence_logits


def _text(part: Part, record: Record, column: str | None) -> str:
    """A record's text as it stands in the file, so that offsets count from its start."""
    value = field_of(record, column) if column else None
    if isinstance(plain := text_or_words(value, part, record), list):
        return " ".join(plain)
    return value.removesuffix("\n") if isinstance(value, str) else plain


def _examples(parts: Sequence[Part], text: str | None, pair: str | None) -> Iterator[Example]:
    for part in parts:
        sample = sampled(part, ReadCounts())[0]
        second = find_column(sample, pair, part, "--text_pair_column") if pair and sample else None
        first = text_column([record.without(second) for record in sample], text, part) if sample else None
        for record in part.records(Counter()):
            second_text = _text(part, record, second) if second else None
            yield Example(part.where(record), _text(part, record, first), second_text, "")


@library_call(data=("files",), models=("model",))
def predict(model: Source, files: Paths, **options: object) -> list[Prediction]:
    """Run `pcgmlm predict`; each flag is a keyword. Returns one answer for each record, in order, empty ones too."""
    check_known(options, *CLASSIFY_OPTIONS)
    settings, read = build(options, ClassifyOptions), build(options, ReadOptions)
    if settings.label_column:
        raise UsageError("predict reads no labels; to score against them, run `pcgmlm eval`")
    network, tokenizer, task = load_classifier(model)
    length = max_sequence_length(network.config)
    if task.splits_long_texts:  # no sequence has to be longer than those that the model was trained on
        length = getattr(network.config, TRAINED_LENGTH, length)
    check_length(network.config, length := settings.max_seq_length or length)
    examples = list(_examples(file_parts(files, read, labelled=True), read.text_column, settings.text_pair_column))
    encoder = ExampleEncoder(stored_labels(network.config), tokenizer, length, settings.truncate, Counter())
    lengths = {0}

    def forward(sequences: Sequences) -> Iterator[Tensor]:
        lengths.update(len(sequence["input_ids"]) for sequence in sequences)
        return sequence_logits(network, tokenizer, sequences, settings.batch_size)

    answers = task.predict(examples, encoder, forward)
    cut = [f"skipped {describe(encoder.skipped)}"] if +encoder.skipped else []
    for warning in (*cut, *length_warnings(network, max(lengths))):
        print(f"warning: {warning}", file=sys.stderr)
    return answers
