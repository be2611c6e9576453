"""A classifier's answer for each record of some files: what `pcgmlm predict` runs."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import cast

from torch import Tensor

from ..config.options import PREDICT_OPTIONS, ClassifyOptions, PredictOptions, build, check_known
from ..config.reading import ReadOptions
from ..data.labelled.inputs import Fields, Input, read_inputs
from ..data.reading.sources import file_parts
from ..errors import UsageError
from ..model.io.lengths import reading_length
from ..model.io.loading import ModelSource
from ..tasks.base import ExampleEncoder, Sequences, stored_labels
from ..tasks.results import Prediction
from ..training.classifier import sequence_logits
from ..utils.display import describe
from ..utils.paths import InMemory, Paths
from .common.objects import Data, Model, as_data, as_models, restoring_process_state
from .common.pretrained import check_length
from .evaluate.classifier import load_classifier
from .finetune.data import saved_hints

_CHUNK_RECORDS, _CHUNK_CHARACTERS = 1024, 1 << 18  # that are held in memory at a time
_UNKNOWN = "mostly tokens that the model does not know"


def _chunks(inputs: Iterable[Input], batch_size: int) -> Iterator[list[Input]]:
    """Each chunk but the last is a whole number of batches, unless its texts are very long."""
    chunk: list[Input] = []
    size = 0
    for example, fields in inputs:
        chunk.append((example, fields))
        size += len(example.text) + len(example.pair or "")
        is_full = len(chunk) >= _CHUNK_RECORDS or size >= _CHUNK_CHARACTERS
        if (is_full and len(chunk) % batch_size == 0) or size >= 8 * _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _with_fields(prediction: Prediction, fields: Fields) -> Prediction:
    """A field that has the name of one of the prediction's keys gets `input_` in front."""
    renamed = {}
    for name, value in fields.items():
        if str(name).casefold() in prediction:
            while name in fields or name in renamed:
                name = f"input_{name}"
        renamed[name] = value
    return cast(Prediction, {**renamed, **prediction})


def stream_predictions(model: ModelSource, files: Paths | InMemory, **options: object) -> Iterator[Prediction]:
    """What `predict` returns, one answer at a time, in memory that does not grow with the input."""
    check_known(options, *PREDICT_OPTIONS)
    settings, read = build(options, ClassifyOptions), build(options, ReadOptions)
    if settings.label_column:
        raise UsageError("predict reads no labels; to score against them, run `pcgmlm eval`")
    network, tokenizer, task = load_classifier(model)
    if (all_scores := build(options, PredictOptions).all_scores) and not task.name.endswith("label_classification"):
        raise UsageError(f"all_scores is for a model that gives labels to whole texts, and this one does {task.name}")
    check_length(network.config, length := settings.max_seq_length or reading_length(network.config, task.is_tagger))
    names, hints = stored_labels(network.config), saved_hints(network.config, task, tokenizer)
    encoder = ExampleEncoder(names, tokenizer, length, settings.truncate, Counter(), hints.splitter, all_scores)

    def forward(sequences: Sequences) -> Iterator[Tensor]:
        for ids in (sequence["input_ids"] for sequence in sequences):
            encoder.skipped[_UNKNOWN] += 2 * ids.count(tokenizer.unk_token_id) > max(0, len(ids) - 2)
        return sequence_logits(network, tokenizer, sequences, settings.batch_size)

    inputs = read_inputs(file_parts(files, read), read.text_column, settings.text_pair_column, hints, encoder.skipped)
    for chunk in _chunks(inputs, settings.batch_size):
        examples, fields = zip(*chunk, strict=True)
        yield from map(_with_fields, task.predict(examples, encoder, forward), fields)
    if unknown := encoder.skipped.pop(_UNKNOWN, 0):
        print(f"warning: {unknown:,} texts are {_UNKNOWN}, so their answers mean little", file=sys.stderr)
    if +encoder.skipped:
        print(f"warning: skipped {describe(encoder.skipped)}", file=sys.stderr)


@restoring_process_state()
def predict(model: Model, files: Paths | Data, **options: object) -> list[Prediction]:
    """Run `pcgmlm predict`: a classifier's or a tagger's answer for each record.

    Args:
        model: a classifier's directory, its name on the Hub, a model object or the result of `finetune`.
        files: files, folders, globs, `save_to_disk` directories, or data in memory.
        **options: the command's flags, such as `text_column`, `all_scores` or `truncate`.

    Returns:
        One dict for each record, in order, empty records too. It has the record's own fields, and then `label` and
        `score`, `labels`, `score` or `entities`, depending on the model's task.

    Examples:
        >>> predict("finetuned", "new.csv")[0]
        {'id': '17', 'text': 'A fine film.', 'label': 'pos', 'score': 0.97}
    """
    (source,), data = as_models([model], options), as_data(files)
    return list(stream_predictions(source, data, **options))
