"""A saved classifier's scores on labelled files: what `pcgmlm eval` runs for a classifier."""

from collections.abc import Iterator
from typing import NamedTuple, TypedDict, cast

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from ...config.options import CLASSIFY_OPTIONS, ClassifyOptions, build, check_known
from ...config.reading import ReadOptions
from ...data.labelled import read_examples
from ...data.labelled.labels import without_dashes
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...model.io.loading import check_tokenizer_fits, load_config, load_tokenizer, max_sequence_length
from ...tasks import saved_task
from ...tasks.base import ExampleEncoder, Sequences, Task, stored_labels
from ...tasks.results import ScoresByLabel
from ...utils.paths import Paths, Source
from ..build.labelled import saved_hints
from ..build.pretrained import check_length, length_warnings, load_for_inference
from ..objects import Data, Model, library_call
from .fill import eval_mode


class ClassifierReport(TypedDict):
    by_label: ScoresByLabel
    documents: int
    rows: int  # the number of sequences
    row_length: int  # the maximum sequence length
    skipped: dict[str, int]
    warnings: list[str]


class ExampleStatistics(NamedTuple):
    task: Task
    statistics: np.ndarray  # a row for each example: `task.headline_score` turns any choice of them into the metric
    report: ClassifierReport


def load_classifier(source: Source) -> tuple[PreTrainedModel, Tokenizer, Task]:
    config = load_config(source)
    if (task := saved_task(config)) is None:
        raise UsageError(f"{source} is not a classifier; make one of it with `pcgmlm finetune`")
    model, tokenizer = load_for_inference(source, task.model_class, config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, config)
    return model, tokenizer, task


def sequence_logits(model: PreTrainedModel, tokenizer: Tokenizer, data: Sequences, size: int) -> Iterator[torch.Tensor]:
    """The logits of each sequence, from batches of `size`: (labels,), or (tokens, labels) without the padding."""
    with eval_mode(model):
        for at in range(0, len(data), size):
            some = [{k: v for k, v in s.items() if k in tokenizer.model_input_names} for s in data[at : at + size]]
            batch = tokenizer.pad(some, return_tensors="pt", return_attention_mask=True, verbose=False)
            real, logits = batch["attention_mask"] != 0, model(**batch.to(model.device)).logits.float().cpu()
            yield from (each[kept] if each.ndim > 1 else each for each, kept in zip(logits, real, strict=True))


def _stacked(rows: list[torch.Tensor]) -> np.ndarray:
    """One array, padded as `Trainer` pads the predictions and the labels of a tagger."""
    return (pad_sequence(rows, True, IGNORE) if rows[0].ndim else torch.stack(rows)).numpy()


def predictions_and_labels(
    model: PreTrainedModel, tokenizer: Tokenizer, task: Task, data: Sequences, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The two arrays that a task scores."""
    predictions = [task.decode(logits) for logits in sequence_logits(model, tokenizer, data, batch_size)]
    return _stacked(predictions), _stacked([torch.tensor(sequence["labels"]) for sequence in data])


def example_statistics(model: Source, files: Paths, **options: object) -> ExampleStatistics:
    """What `evaluate_classifier` reports, with each example's share in the headline metric, for a bootstrap."""
    check_known(options, *CLASSIFY_OPTIONS)
    settings, read = build(options, ClassifyOptions), build(options, ReadOptions)
    network, tokenizer, task = load_classifier(model)
    check_length(network.config, length := settings.max_seq_length or max_sequence_length(network.config))
    columns, counts = (read.text_column, settings.text_pair_column, settings.label_column), ReadCounts()
    names, hints = stored_labels(network.config), saved_hints(network.config, task, tokenizer)
    examples = read_examples(file_parts(files, read, labelled=True), *columns, counts, hints)
    task.prepare_examples(examples := without_dashes(examples, names, counts.skipped))
    names = task.align(examples, names)
    sequences = task.encode(examples, ExampleEncoder(names, tokenizer, length, settings.truncate, counts.skipped))
    if not sequences:
        raise UsageError(f"{examples[0].where}: the model's tokenizer gives no token for any word of the data")

    predictions, labels = predictions_and_labels(network, tokenizer, task, sequences, settings.batch_size)
    metrics, by_label = task.score(predictions, labels, sequences, names)
    warnings = length_warnings(network, max(len(sequence["input_ids"]) for sequence in sequences))
    report: ClassifierReport = {
        "by_label": by_label,
        "documents": len(examples),
        "rows": len(sequences),
        "row_length": length,
        "skipped": dict(+counts.skipped),
        "warnings": warnings + counts.warnings() + task.learning_warnings(predictions, labels, names),
    }
    report = cast(ClassifierReport, {f"eval_{name}": value for name, value in metrics.items()} | report)
    statistics = task.statistics(predictions, labels, sequences, names).astype(np.float64)
    missing = len(examples) - len(statistics)  # the last sentences have no token
    return ExampleStatistics(task, np.pad(statistics, ((0, missing), (0, 0))), report)


@library_call(data=("files",), models=("model",))
def evaluate_classifier(model: Model, files: Paths | Data, **options: object) -> ClassifierReport:
    """Run `pcgmlm eval` on a classifier or a tagger.

    Args:
        model: a classifier's directory, its name on the Hub, a model object or the result of `finetune`.
        files: labelled files, folders, globs, `save_to_disk` directories, or data in memory.
        **options: the command's flags, such as `label_column`, `batch_size` or `truncate`.

    Returns:
        Each of the task's metrics under `eval_` and its name, each label's scores, and what was read and skipped.

    Examples:
        >>> evaluate_classifier("finetuned", "test.conll")["eval_entity_f1"]
        0.84
    """
    model, files = cast(Source, model), cast(Paths, files)  # `library_call` has turned objects into these
    return example_statistics(model, files, **options).report
