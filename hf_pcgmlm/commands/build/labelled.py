"""The labelled data of a fine-tuning run, and the classifier that is trained on it."""

import hashlib
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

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
from ...tasks.base import ExampleEncoder, SequenceTask, Task, stored_labels
from ...tasks.token_classification import CONTINUED
from ...utils.paths import Source

_MANY_LABELS = 20


def _split(train: list[Example], held: list[Example], share: float, counts: ReadCounts) -> tuple[list[Example], ...]:
    """The training and the validation examples. No text is in both."""
    surveys = [Survey.of(repr((e.text, e.pair)) for e in examples) for examples in (train, held)]
    is_held = np.isin(surveys[0].hashes, surveys[1].hashes if held else choose(surveys[0], share))
    if is_held.all():
        raise UsageError("every training example is also in the validation data; give other data, or none")
    if held:
        counts.skipped["also in the validation data"] = int(is_held.sum())
    return [train[i] for i in np.flatnonzero(~is_held)], held or [train[i] for i in np.flatnonzero(is_held)]


class LabelledData:
    """The task, the label names, the summary, and the `train`, `held` (validation) and `test` sequences of a run."""

    def __init__(
        self,
        settings: FinetuneOptions,
        run: RunOptions,
        read: ReadOptions,
        config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        resuming: bool,
    ) -> None:
        self.parts = file_parts(run.train_file or (), read, labelled=True)
        self.held_parts = file_parts(run.validation_file or (), read, validation=True, labelled=True)
        self.held_parts = self.held_parts or saved_validation_parts(run.train_file or ())
        columns, counts = (read.text_column, settings.text_pair_column, settings.label_column), ReadCounts()
        examples, held_counts = read_examples(self.parts, *columns, counts), ReadCounts()
        held = read_examples(self.held_parts, *columns, held_counts) if self.held_parts else []
        self.task = task = task_named(settings.problem_type) if settings.problem_type else find_task(examples + held)
        task.prepare_examples(examples + held)
        self.names = task.label_names(examples)
        if len(self.names) < task.min_labels:
            raise UsageError(f"{names_of(self.parts)} has only the labels {self.names}; a classifier needs more")
        too_many = len(self.names) > max(_MANY_LABELS, len(examples) / 2)
        if too_many and task.name == "single_label_classification" and not resuming:
            raise UsageError(
                f"{names_of(self.parts)} has {len(self.names):,} labels in {len(examples):,} examples, too few of "
                "each to learn. For queries and their answers, train an embedder instead: see examples/embedder.py"
            )
        if set(self.names) == set(config.id2label.values()):
            self.names = stored_labels(config)
        max_length = settings.max_seq_length or max_sequence_length(config)
        encoder = ExampleEncoder(self.names, tokenizer, max_length, settings.truncate, counts.skipped)
        splits = _split(examples, held, run.validation_split_percentage / 100, counts)
        self.train, self.held = (task.encode(split, encoder) for split in splits)
        test_parts = file_parts(settings.test_file or (), read, validation=True, labelled=True)
        tested = read_examples(test_parts, *columns, held_counts) if test_parts else []
        task.prepare_examples(tested)
        self.test = task.encode(tested, encoder)
        plain = [[{k: v for k, v in s.items() if k != CONTINUED} for s in split] for split in (self.train, self.held)]
        ids = np.bincount([i for each in self.train + self.held for i in each["input_ids"]], minlength=len(tokenizer))
        unknown, some = unknown_share(ids, tokenizer), examples[:: 1 + len(examples) // 2000]
        found = measure(tokenizer, [e.text if isinstance(e.text, str) else " ".join(e.text) for e in some])
        self.summary: dict[str, Any] = {
            "problem_type": task.name,
            "columns": counts.roles,
            "labels": self.names,
            "documents": counts.documents + held_counts.documents,
            "tokens": int(ids.sum()),
            "train_rows": len(self.train),
            "validation_rows": len(self.held),
            "skipped": dict(counts.skipped + held_counts.skipped),
            "unknown_share": unknown,
            "fingerprint": hashlib.sha256(repr((self.names, *plain)).encode()).hexdigest()[:32],
            "warnings": loss_warnings(found, trained=False) + tokenizer_warnings(unknown) + label_warnings(self.names),
        }


def build_classifier(source: Source, config: PreTrainedConfig, task: Task, names: list[str]) -> PreTrainedModel:
    """A head that the checkpoint has is kept if the task can use it, and replaced if not."""
    keeps_head = task.name == "regression" or names == stored_labels(config)
    config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    config.problem_type = task.name if isinstance(task, SequenceTask) else None
    model = load_model(source, task.model_class, config, new_head=True)
    if not keeps_head and not any(name.startswith("classifier.") for name in model.fresh_tensors):
        for name, parameter in model.named_parameters():
            if name.startswith("classifier."):
                parameter.data.normal_(0, 0.02 if parameter.ndim > 1 else 0)
    return model
