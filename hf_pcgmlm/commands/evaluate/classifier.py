"""A saved classifier's scores on labelled files: what `pcgmlm eval` runs for a classifier."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from pcgmlm_runtime import Predictor
from pcgmlm_runtime.encoding import EncodedWords

from ...config.options import CLASSIFY_OPTIONS, ClassifyOptions, build, check_known
from ...config.reading import ReadOptions
from ...data.labelled.examples import Example, naming_lines, read_examples
from ...data.labelled.layout import Hints
from ...data.labelled.outcome import settle
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...tasks import task_named
from ...tasks.base import Task
from ...tasks.intervals import headline_interval
from ...tasks.results import ScoresByLabel
from ...utils.paths import Paths
from ..common.objects import Data, Model, as_data, as_models, restoring_process_state
from ..common.predictors import open_predictor, unknown_warnings

NO_TOKEN = -np.inf


class ClassifierReport(TypedDict):
    by_label: ScoresByLabel
    intervals: dict[str, list[float]]
    validation_examples: int
    documents: int
    rows: int  # the number of sequences
    row_length: int  # the maximum sequence length
    skipped: dict[str, int]
    warnings: list[str]


def example_logits(predictor: Predictor, examples: Sequence[Example], counts: Counter[str]) -> Iterator[Tensor]:
    """Yield each text's (labels,) logits, or a tagger's (words, labels). A word without a token gets `NO_TOKEN`."""
    with naming_lines(examples):
        for _, encoded in predictor.encode([example.as_input() for example in examples], counts):
            if isinstance(encoded, EncodedWords):
                found = predictor.word_logits(encoded)
                width = found.shape[1] or len(predictor.settings.labels)
                logits = np.full((len(encoded.spans), width), NO_TOKEN, np.float32)
                logits[encoded.first_tokens >= 0] = found.reshape(-1, width)
                yield from torch.from_numpy(logits).split(np.diff(encoded.word_offsets).tolist())
            else:
                yield from torch.from_numpy(predictor.logits(encoded))


def outcomes_of(
    task: Task, examples: Sequence[Example], logits: Iterable[Tensor], names: list[str], skipped: Counter[str]
) -> np.ndarray:
    """Compare `example_logits` with the examples' labels. `names` are the model's labels, and then any others."""
    ids, kept, gold = {name: i for i, name in enumerate(names)}, [], list[dict]()
    for example, found in zip(examples, logits, strict=True):
        labels = task.target(example, ids)
        if task.is_tagger:
            has_token = found[:, 0] != NO_TOKEN
            skipped["words without any token"] += int((~has_token).sum())
            found, labels = found[has_token], list(compress(labels, has_token.tolist()))
        if len(found):
            kept.append(found)
            gold.append({"labels": labels})
    if not kept:
        raise UsageError(f"{examples[0].where}: the model's tokenizer gives no token for any word of the data")
    return task.outcomes(kept, gold, names)


@restoring_process_state()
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
    (source,), data = as_models([model], options), as_data(files)
    check_known(options, *CLASSIFY_OPTIONS)
    settings, read = build(options, ClassifyOptions), build(options, ReadOptions)
    predictor = open_predictor(source, **settings.predictor_options())
    task, names, counts = task_named(predictor.settings.task), predictor.settings.labels, ReadCounts()
    task, hints = task.for_model(predictor.model.config), Hints.of_model(predictor.settings, predictor.splitter)
    examples = read_examples(file_parts(data, read, labelled=True), settings.columns(read), counts, hints)
    settle([examples], hints, settings.merge_labels, counts)
    task.prepare_for_model(examples, names)
    names = task.with_unknown_labels(examples, names, counts)
    outcomes = outcomes_of(task, examples, example_logits(predictor, examples, counts.skipped), names, counts.skipped)
    warnings = unknown_warnings(counts.skipped) + counts.warnings() + task.learning_warnings(outcomes, names)
    metrics = task.metrics(outcomes)
    report: ClassifierReport = {
        "by_label": task.by_label(outcomes, names),
        "intervals": {f"eval_{task.headline_metric}": headline_interval(task, outcomes)},
        "validation_examples": len(examples),
        "documents": len(examples),
        "rows": len(np.unique(outcomes[:, 0])),
        "row_length": predictor.max_seq_length,
        "skipped": dict(+counts.skipped),
        "warnings": warnings,
    }
    return cast(ClassifierReport, {f"eval_{name}": value for name, value in metrics.items()} | report)
