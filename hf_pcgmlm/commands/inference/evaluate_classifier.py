"""A saved classifier on labelled rows: what `pcgmlm eval` runs for one, and `finetune` for its test file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...config.options import CLASSIFY_OPTIONS, build, check_known
from ...data.labelled import read_examples
from ...data.reading.documents import ReadCounts
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...model.io.loading import check_tokenizer_fits, load_config, load_model, load_tokenizer, max_sequence_length
from ...tasks import saved_task
from ...tasks.base import ExampleEncoder, Task, stored_labels
from ...utils.paths import Paths, Source
from ..build.pretrained import accelerator_or_cpu, check_length, length_warnings
from .fill import eval_mode


def load_classifier(source: Source) -> tuple[Any, Any, Task]:
    config = load_config(source)
    if (task := saved_task(config)) is None:
        raise UsageError(f"{source} is not a classifier; make one of it with `pcgmlm finetune`")
    model, tokenizer = load_model(source, task.model_class, config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, config)
    return model.to(accelerator_or_cpu()), tokenizer, task


def logits_of(model: Any, tokenizer: Any, rows: Sequence[dict[str, Any]], size: int) -> Iterator[torch.Tensor]:
    """For each row: (labels,), or (tokens, labels) without its padding."""
    with eval_mode(model):
        for start in range(0, len(rows), size):
            some = [
                {k: v for k, v in row.items() if k in tokenizer.model_input_names} for row in rows[start : start + size]
            ]
            batch = tokenizer.pad(some, return_tensors="pt", return_attention_mask=True, verbose=False)
            real, logits = batch["attention_mask"] != 0, model(**batch.to(model.device)).logits.float().cpu()
            yield from (row[kept] if row.ndim > 1 else row for row, kept in zip(logits, real, strict=True))


def scores(model: Any, tokenizer: Any, task: Task, rows: Sequence[dict[str, Any]], size: int) -> tuple[Any, Any]:
    """The task's metrics, and its table by label."""
    decided = [task.decide(logits[None])[0] for logits in logits_of(model, tokenizer, rows, size)]
    told = [torch.tensor(row["labels"]) for row in rows]
    padded = (
        torch.nn.utils.rnn.pad_sequence(x, True, IGNORE) if x[0].ndim else torch.stack(x) for x in (decided, told)
    )
    predictions, labels = map(np.asarray, padded)
    return task.report(predictions, labels, rows, stored_labels(model.config))


def evaluate_classifier(model: Source, files: Paths, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm eval` on a classifier; each flag is a keyword."""
    check_known(options, *CLASSIFY_OPTIONS)
    settings, read = (build(options, kind) for kind in CLASSIFY_OPTIONS)
    (network, tokenizer, task), tally = load_classifier(model), ReadCounts()
    check_length(network.config, length := settings.max_seq_length or max_sequence_length(network.config))
    columns = read.text_column, settings.text_pair_column, settings.label_column
    task.settle(examples := read_examples(file_parts(files, read, labelled=True), *columns, tally))
    ids = {name: i for i, name in enumerate(stored_labels(network.config))}
    rows = task.rows(examples, ExampleEncoder(ids, tokenizer, length, settings.truncate, tally))
    metrics, by_label = scores(network, tokenizer, task, rows, settings.batch_size)
    return {
        **{f"eval_{name}": value for name, value in metrics.items()},
        "by_label": by_label,
        "documents": tally.documents,
        "rows": len(rows),
        "row_length": length,
        "skipped": dict(+tally.skipped),
        "warnings": length_warnings(network, max(len(row["input_ids"]) for row in rows)),
    }
