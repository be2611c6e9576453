"""A saved classifier's scores on labelled files: what `pcgmlm eval` runs for a classifier."""

from typing import TypedDict, cast

from transformers import PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from ...config.options import CLASSIFY_OPTIONS, ClassifyOptions, build, check_known
from ...config.reading import ReadOptions
from ...data.labelled.examples import read_examples
from ...data.labelled.outcome import settle
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...model.io.description import Kind, describe_model
from ...model.io.lengths import reading_length
from ...model.io.loading import ModelSource, check_tokenizer_fits, load_config, load_tokenizer
from ...tasks import saved_task
from ...tasks.base import ExampleEncoder, Task, stored_labels
from ...tasks.intervals import headline_interval
from ...tasks.results import ScoresByLabel
from ...training.classifier import sequence_logits
from ...utils.paths import Paths
from ..common.objects import Data, Model, as_data, as_models, restoring_process_state
from ..common.pretrained import check_length, load_for_inference
from ..finetune.data import saved_hints


class ClassifierReport(TypedDict):
    by_label: ScoresByLabel
    intervals: dict[str, list[float]]
    validation_examples: int
    documents: int
    rows: int  # the number of sequences
    row_length: int  # the maximum sequence length
    skipped: dict[str, int]
    warnings: list[str]


def load_classifier(source: ModelSource) -> tuple[PreTrainedModel, Tokenizer, Task]:
    describe_model(source).require(Kind.CLASSIFIER, Kind.TAGGER, wanted="a classifier")
    config = load_config(source)
    if (task := saved_task(config)) is None:
        raise UsageError(f"the config of {source} has the unknown problem_type {config.problem_type!r}")
    model, tokenizer = load_for_inference(source, task.model_class, config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, config)
    return model, tokenizer, task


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
    network, tokenizer, task = load_classifier(source)
    check_length(network.config, length := settings.max_seq_length or reading_length(network.config, task.is_tagger))
    names, hints, counts = stored_labels(network.config), saved_hints(network.config, task, tokenizer), ReadCounts()
    examples = read_examples(file_parts(data, read, labelled=True), settings.columns(read), counts, hints)
    settle([examples], hints, settings.merge_labels, counts)
    task.prepare_for_model(examples, names)
    names = task.with_unknown_labels(examples, names, counts)
    sequences = task.encode(examples, ExampleEncoder(names, tokenizer, length, settings.truncate, counts.skipped))
    if not sequences:
        raise UsageError(f"{examples[0].where}: the model's tokenizer gives no token for any word of the data")

    outcomes = task.outcomes(sequence_logits(network, tokenizer, sequences, settings.batch_size), sequences, names)
    metrics = task.metrics(outcomes)
    report: ClassifierReport = {
        "by_label": task.by_label(outcomes, names),
        "intervals": {f"eval_{task.headline_metric}": headline_interval(task, outcomes)},
        "validation_examples": len(examples),
        "documents": len(examples),
        "rows": len(sequences),
        "row_length": length,
        "skipped": dict(+counts.skipped),
        "warnings": counts.warnings() + task.learning_warnings(outcomes, names),
    }
    return cast(ClassifierReport, {f"eval_{name}": value for name, value in metrics.items()} | report)
