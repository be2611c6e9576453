"""The labelled data of a fine-tuning run, and the classifier that is trained on it."""

import hashlib
from typing import Any

import numpy as np

from ...config.options import FinetuneOptions, RunOptions
from ...config.reading import ReadOptions
from ...data.corpus.holdout import Survey, choose
from ...data.corpus.prepare import tokenizer_warnings, unknown_share
from ...data.labelled import Example, label_warnings, read_examples
from ...data.reading.documents import ReadCounts, names_of
from ...data.reading.sources import file_parts, saved_validation_parts
from ...data.tokenizing.coverage import loss_warnings, measure
from ...errors import UsageError
from ...model.io.loading import load_model, max_sequence_length
from ...tasks import find_task, task_named
from ...tasks.base import ExampleEncoder, Task, stored_labels
from ...tasks.token_classification import GOES_ON
from ...utils.paths import Source

_MANY_LABELS = 20


def _split(
    train: list[Example], held: list[Example], share: float, tally: ReadCounts
) -> tuple[list[Example], list[Example]]:
    """No held-out text stays in the training examples."""
    surveys = [Survey.of(repr((e.text, e.pair)) for e in examples) for examples in (train, held)]
    is_held = np.isin(surveys[0].hashes, surveys[1].hashes if held else choose(surveys[0], share))
    if is_held.all():
        raise UsageError("every training example is also in the validation data; give other data, or none")
    if held:
        tally.skipped["also in the validation data"] = int(is_held.sum())
    return [train[i] for i in np.flatnonzero(~is_held)], held or [train[i] for i in np.flatnonzero(is_held)]


class LabelledData:
    """A plan's data: its task, its labels, its rows and their summary."""

    def __init__(
        self, settings: FinetuneOptions, run: RunOptions, read: ReadOptions, config: Any, tokenizer: Any, resuming: bool
    ) -> None:
        self.parts = file_parts(run.train_file or (), read, labelled=True)
        self.held_parts = (
            file_parts(run.validation_file, read, validation=True, labelled=True)
            if run.validation_file
            else saved_validation_parts(run.train_file or ())
        )
        columns, tally = (read.text_column, settings.text_pair_column, settings.label_column), ReadCounts()
        examples, held_tally = read_examples(self.parts, *columns, tally), ReadCounts()
        held = read_examples(self.held_parts, *columns, held_tally) if self.held_parts else []
        self.task = task = task_named(settings.problem_type) if settings.problem_type else find_task(examples + held)
        task.settle(examples + held)
        self.names = task.label_names(examples)
        if len(self.names) < task.fewest_labels:
            raise UsageError(f"{names_of(self.parts)} has only the labels {self.names}; a classifier needs more")
        if len(self.names) > max(_MANY_LABELS, len(examples) / 2) and task is task_named(Task.name) and not resuming:
            raise UsageError(
                f"{names_of(self.parts)} has {len(self.names):,} labels in {len(examples):,} examples, too few "
                "of each to learn. If these are queries and their answers, train an embedder or a reranker: see "
                "examples/embedder.py"
            )
        if set(self.names) == set(config.id2label.values()):
            self.names = stored_labels(config)
        ids = {name: i for i, name in enumerate(self.names)}
        maker = ExampleEncoder(
            ids, tokenizer, settings.max_seq_length or max_sequence_length(config), settings.truncate, tally
        )
        splits = _split(examples, held, run.validation_split_percentage / 100, tally)
        self.train, self.held = (task.rows(split, maker) for split in splits)
        tested = (
            read_examples(file_parts(settings.test_file, read, True, True), *columns, held_tally)
            if settings.test_file
            else []
        )
        task.settle(tested)
        self.test = task.rows(tested, maker)
        plain = [[{k: v for k, v in row.items() if k != GOES_ON} for row in rows] for rows in (self.train, self.held)]
        counts = np.bincount([i for row in self.train + self.held for i in row["input_ids"]], minlength=len(tokenizer))
        unknown, some = unknown_share(counts, tokenizer), examples[:: 1 + len(examples) // 2000]
        found = measure(tokenizer, [e.text if isinstance(e.text, str) else " ".join(e.text) for e in some])
        self.summary: dict[str, Any] = {
            "problem_type": task.name,
            "columns": tally.roles,
            "labels": self.names,
            "documents": tally.documents + held_tally.documents,
            "tokens": int(counts.sum()),
            "train_rows": len(self.train),
            "validation_rows": len(self.held),
            "skipped": dict(tally.skipped + held_tally.skipped),
            "unknown_share": unknown,
            "fingerprint": hashlib.sha256(repr((self.names, *plain)).encode()).hexdigest()[:32],
            "warnings": loss_warnings(found, trained=False) + tokenizer_warnings(unknown) + label_warnings(self.names),
        }


def build_classifier(source: Source, config: Any, task: Task, names: list[str]) -> Any:
    """A head that the checkpoint has is kept if the task can use it, and replaced if not."""
    keeps_head = task.keeps_head(names, stored_labels(config))
    config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    config.problem_type = task.problem_type
    model = load_model(source, task.model_class, config, new_head=True)
    if not keeps_head and not any(name.startswith("classifier.") for name in model.fresh_tensors):
        for name, parameter in model.named_parameters():
            if name.startswith("classifier."):
                parameter.data.normal_(0, 0.02 if parameter.ndim > 1 else 0)
    return model
