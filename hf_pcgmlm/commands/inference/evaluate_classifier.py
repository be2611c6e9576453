"""A saved classifier's scores on labelled files: what `pcgmlm eval` runs for a classifier."""

from collections.abc import Iterator
from typing import TypedDict, cast

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from ...config.options import CLASSIFY_OPTIONS, ClassifyOptions, build, check_known
from ...config.reading import ReadOptions
from ...data.labelled import read_examples
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...model.io.loading import check_tokenizer_fits, load_config, load_tokenizer, max_sequence_length
from ...tasks import saved_task
from ...tasks.base import ExampleEncoder, Sequences, Task, stored_labels
from ...tasks.results import Scores, ScoresByLabel
from ...utils.paths import Paths, Source
from ..build.pretrained import check_length, length_warnings, load_for_inference
from ..objects import library_call
from .fill import eval_mode


class ClassifierReport(TypedDict):
    by_label: ScoresByLabel
    documents: int
    rows: int  # the number of sequences
    row_length: int  # the maximum sequence length
    skipped: dict[str, int]
    warnings: list[str]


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


def scores(model: PreTrainedModel, tokenizer: Tokenizer, task: Task, data: Sequences, size: int) -> Scores:
    decoded = [task.decode(logits) for logits in sequence_logits(model, tokenizer, data, size)]
    sides = decoded, [torch.tensor(sequence["labels"]) for sequence in data]
    predictions, labels = (pad_sequence(x, True, IGNORE) if x[0].ndim else torch.stack(x) for x in sides)
    return task.score(predictions.numpy(), labels.numpy(), data, stored_labels(model.config))


@library_call(data=("files",), models=("model",))
def evaluate_classifier(model: Source, files: Paths, **options: object) -> ClassifierReport:
    """Run `pcgmlm eval` on a classifier; each flag is a keyword. Each metric is added under `eval_` and its name."""
    check_known(options, *CLASSIFY_OPTIONS)
    settings, read = build(options, ClassifyOptions), build(options, ReadOptions)
    network, tokenizer, task = load_classifier(model)
    check_length(network.config, length := settings.max_seq_length or max_sequence_length(network.config))
    columns, counts = (read.text_column, settings.text_pair_column, settings.label_column), ReadCounts()
    task.prepare_examples(examples := read_examples(file_parts(files, read, labelled=True), *columns, counts))
    encoder = ExampleEncoder(stored_labels(network.config), tokenizer, length, settings.truncate, counts.skipped)
    sequences = task.encode(examples, encoder)
    metrics, by_label = scores(network, tokenizer, task, sequences, settings.batch_size)
    warnings = length_warnings(network, max(len(sequence["input_ids"]) for sequence in sequences))
    sizes = {"documents": counts.documents, "rows": len(sequences), "row_length": length}
    report = {**{f"eval_{name}": value for name, value in metrics.items()}, "by_label": by_label, **sizes}
    return cast(ClassifierReport, {**report, "skipped": dict(+counts.skipped), "warnings": warnings})
