"""A saved classifier on labelled rows: what `pcgmlm eval` runs for one, and `finetune` for its test file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..data.labelled import read_examples
from ..data.reading.documents import Tally
from ..data.reading.sources import file_parts
from ..masking.recipe import IGNORE
from ..model.loading import check_fit, longest_row, open_config, open_model, open_tokenizer
from ..paths import Paths, Source
from ..tasks import saved_task
from ..tasks.base import RowMaker, Task, stored_labels
from .inference import in_eval_mode
from .models import accelerator_or_cpu, check_length, length_warnings
from .settings import CLASSIFY_SETTINGS, build, check_known


def open_classifier(source: Source) -> tuple[Any, Any, Task]:
    config = open_config(source)
    if (task := saved_task(config)) is None:
        raise ValueError(f"{source} is not a classifier; make one of it with `pcgmlm finetune`")
    model, tokenizer = open_model(source, task.model_class, config), open_tokenizer(source)
    check_fit(tokenizer, config)
    return model.to(accelerator_or_cpu()), tokenizer, task


def logits_of(model: Any, tokenizer: Any, rows: Sequence[dict[str, Any]], size: int) -> Iterator[torch.Tensor]:
    """For each row: (labels,), or (tokens, labels) without its padding."""
    with in_eval_mode(model):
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
    check_known(options, *CLASSIFY_SETTINGS)
    settings, read = (build(options, kind) for kind in CLASSIFY_SETTINGS)
    (network, tokenizer, task), tally = open_classifier(model), Tally()
    check_length(network.config, length := settings.max_seq_length or longest_row(network.config))
    columns = read.text_column, settings.text_pair_column, settings.label_column
    task.settle(examples := read_examples(file_parts(files, read, labelled=True), *columns, tally))
    ids = {name: i for i, name in enumerate(stored_labels(network.config))}
    rows = task.rows(examples, RowMaker(ids, tokenizer, length, settings.truncate, tally))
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
