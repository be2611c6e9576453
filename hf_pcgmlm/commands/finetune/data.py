"""The labelled data of a fine-tuning run."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from statistics import fmean
from typing import Any

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from pcgmlm_runtime.encoding import POOLED_LENGTH
from pcgmlm_runtime.settings import (
    COLUMNS,
    READING_LENGTH,
    TAG_SCHEME,
    TAGGER_LENGTH,
    TAGGING,
    WORD_RULES,
    Settings,
    stored_labels,
    task_of,
)

from ...config.resolve import FinetuneConfig
from ...data.corpus.holdout import Survey, choose
from ...data.corpus.prepare import unknown_share
from ...data.labelled.examples import Example, read_examples
from ...data.labelled.layout import Hints
from ...data.labelled.outcome import settle
from ...data.labelled.tags import followed_scheme
from ...data.labelled.words import learn_splitter
from ...data.reading.documents import ReadCounts, names_of
from ...data.reading.records import plain_name
from ...data.reading.sources import Part, file_parts, saved_validation_parts
from ...data.tokenizing.coverage import suitability_warnings
from ...data.tokenizing.encoder import TextEncoder
from ...errors import UsageError
from ...model.io.loading import load_config
from ...pcg32 import permutation
from ...tasks import find_task, task_named
from ...tasks.base import ExampleEncoder, SequenceTask, Task
from ...tasks.token_classification import tag_inner_words
from .passages import key_passages

_MANY_LABELS, MAX_LABELS = 20, 10_000
_USUAL_PERCENTILE, _SHORTEST_WINDOW = 75, 32
_FOUND_BY_ITSELF = {"text": ("text", "tokens"), "label": ("label", "labels"), "pair": ()}
READING = (COLUMNS, WORD_RULES, TAG_SCHEME)  # fields of a classifier's config, each written only where it is needed


def saved_hints(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Hints:
    """Return how a trained classifier's data was read, to read new data in the same way."""
    settings = Settings.of(config)
    return Hints.of_model(settings, settings.splitter or TextEncoder(tokenizer).default_splitter)


def reading_fields(hints: Hints, tokenizer: PreTrainedTokenizerBase, scheme: str | None) -> list[object]:
    """Return the value of each `READING` field for a new model that reads its data by these hints."""
    is_default = hints.splitter == TextEncoder(tokenizer).default_splitter
    return [dict(hints.columns) or None, None if is_default else hints.splitter.settings(), scheme]


def forget_reading(config: PreTrainedConfig) -> None:
    """Remove how an earlier classifier read its data. An old tagger's word rules list names from that data."""
    for field in READING:
        vars(config).pop(field, None)


def record_task(config: PreTrainedConfig, task: Task, names: list[str], window: int, reading: Sequence[object]) -> None:
    """Store in a classifier's config what `predict` and `eval` must know. `reading` has a value for each `READING`."""
    forget_reading(config)
    for field, value in zip(READING, reading, strict=True):
        if value is not None:
            setattr(config, field, value)
    setattr(config, READING_LENGTH, window)
    config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    config.problem_type = task.name if isinstance(task, SequenceTask) else None


def _hashes(examples: list[Example]) -> Survey:
    return Survey.of(repr((example.text, example.pair)) for example in examples)


def _without(train: list[Example], held_out: list[Example], name: str, counts: ReadCounts) -> list[Example]:
    """Leave out and count the training examples whose text is also held out."""
    kept = list(compress(train, ~np.isin(_hashes(train).hashes, _hashes(held_out).hashes))) if held_out else train
    if not kept:
        raise UsageError(f"every training example is also in the {name} data; give other data, or none")
    counts.skipped[f"also in the {name} data"] += len(train) - len(kept)
    return kept


def _check_labels(task: Task, names: list[str], examples: int, parts: Sequence[Part], resuming: bool) -> None:
    if len(names) < task.min_labels:
        raise UsageError(f"{names_of(parts)} has only the labels {names}; a classifier needs more")
    if len(names) > MAX_LABELS and not resuming:
        raise UsageError(f"{names_of(parts)} has {len(names):,} labels, and the limit is {MAX_LABELS:,}")
    if len(names) > max(_MANY_LABELS, examples / 2) and task.name == "single_label_classification" and not resuming:
        raise UsageError(
            f"{names_of(parts)} has {len(names):,} labels in {examples:,} examples, too few of each to learn. "
            "If these are queries and their answers, train an embedder or a reranker: see examples/embedder.py"
        )


def tagger_window(sequences: Sequence[dict], max_length: int) -> int:
    """Return the length of the windows that a tagger reads: that of most of the sentences that it has learnt from."""
    usual = int(np.percentile([len(each["input_ids"]) for each in sequences], _USUAL_PERCENTILE))
    return min(max_length, max(_SHORTEST_WINDOW, usual))


@dataclass
class ClassifierData:
    task: Task
    tokenizer: PreTrainedTokenizerBase
    names: list[str]  # the model's labels, in the order of their ids
    scored_names: list[str]  # the same, followed by the labels that only the validation or the test set has
    keeps_head: bool  # whether a head that the checkpoint has suits these labels
    train: list[dict]
    validation: list[dict]
    summary: dict[str, Any]  # what was understood, as `finetune` reports it


class LabelledData(ClassifierData):
    """The data of `finetune`. `window` is the length of the windows in which the trained model reads a longer text."""

    def __init__(
        self, options: FinetuneConfig, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, seed: int
    ) -> None:
        settings, run, read, resuming = options.task, options.run, options.read, bool(options.checkpoint)
        is_older = options.sources.from_older_release
        self.tokenizer = tokenizer
        self.parts = file_parts(run.train_file or (), read, labelled=True)
        self.validation_parts = file_parts(run.validation_file or (), read, validation=True, labelled=True)
        self.validation_parts = self.validation_parts or saved_validation_parts(run.train_file or ())
        self.test_parts = file_parts(settings.test_file or (), read, validation=True, labelled=True)
        columns, counts = settings.columns(read), ReadCounts()
        hints = Hints(settings.problem_type, splitter=TextEncoder(tokenizer).default_splitter)
        if options.checkpoint and task_of(stored := load_config(options.checkpoint)):
            hints = saved_hints(stored, tokenizer)  # a resumed run reads its data as it began to
        examples = read_examples(self.parts, columns, counts, hints)
        if isinstance(examples[0].text, list):
            splitter = learn_splitter(example.text for example in examples if isinstance(example.text, list))
            splitter = replace(splitter, lexicon=hints.splitter.lexicon)
            hints = replace(hints, problem_type=hints.problem_type or TAGGING, splitter=splitter)
        validation_counts = ReadCounts(notes=counts.notes, formats=counts.formats)
        given_validation, tested = (
            read_examples(parts, columns, validation_counts, hints) if parts else []
            for parts in (self.validation_parts, self.test_parts)
        )
        settle([examples, given_validation, tested], hints, settings.merge_labels, counts)
        self._columns = {  # a column given by its position has no name to store
            role: name
            for role, usual in (_FOUND_BY_ITSELF | ({"text": ()} if read.text_column else {})).items()
            if (name := counts.roles.get(role)) and plain_name(name) not in usual and not name.isdecimal()
        }
        self._splitter, problem_type = hints.splitter, hints.problem_type
        self.task = task = task_named(problem_type) if problem_type else find_task(examples + given_validation)
        task.prepare_examples(examples + given_validation)
        task.prepare_examples(tested)
        self.names = task.label_names(examples)
        _check_labels(task, self.names, len(examples), self.parts, resuming)
        if set(self.names) == set(config.id2label.values()):
            self.names = stored_labels(config)
        self.names = task.align(tested, task.align(given_validation, self.names))
        self.keeps_head = task.name == "regression" or self.names == stored_labels(config)
        self.scored_names = task.with_unknown_labels(given_validation + tested, self.names, counts)

        max_length = options.max_seq_length
        if task.is_tagger and "max_seq_length" not in options.sources.flags and not is_older:
            max_length = min(max_length, TAGGER_LENGTH)
        encoder = ExampleEncoder(self.scored_names, tokenizer, max_length, settings.truncate, counts.skipped)
        training = _without(examples, [] if is_older else tested, "test", counts)
        if not (validation := given_validation):
            survey = _hashes(training)
            chosen = np.isin(survey.hashes, choose(survey, run.validation_split_percentage / 100))
            validation = list(compress(training, chosen))
        training = _without(training, validation, "validation", counts if given_validation else ReadCounts())
        if settings.max_train_samples:  # for one seed, a larger sample contains every smaller one
            training = [training[i] for i in sorted(permutation(len(training), seed)[: settings.max_train_samples])]
        self.train, self.window = task.encode(training, encoder, to_train=True), max_length
        if task.is_tagger and self.train and not is_older:  # it reads in windows as long as most of its sentences
            tag_inner_words(self.train, tokenizer, self.names)
            self.window = tagger_window(self.train, max_length)
        elif not (is_older or "pair" in counts.roles or max_length < POOLED_LENGTH):
            self.train += key_passages(self.train, task, len(self.names))
        reader = replace(encoder, max_length=self.window)
        self.validation, self.test = task.encode(validation, reader), task.encode(tested, reader)
        self._scheme = followed_scheme([each.labels for each in examples]) if task.is_tagger else None
        if not self.train:
            raise UsageError(f"the model's tokenizer gives no token for any word of {names_of(self.parts)}")
        self.mean_length = fmean(len(each["input_ids"]) for each in self.train)
        ids = np.bincount(
            [i for each in self.train + self.validation for i in each["input_ids"]], minlength=len(tokenizer)
        )
        unknown, some = unknown_share(ids, tokenizer), examples[:: 1 + len(examples) // 2000]
        texts = [e.text if isinstance(e.text, str) else " ".join(e.text) for e in some]
        warnings = suitability_warnings(tokenizer, texts, unknown)
        as_trained = task.encode(validation, replace(encoder, skipped=Counter()), to_train=True)
        self.summary = {
            "problem_type": task.name,
            "file_format": ", ".join(sorted(counts.formats)),
            "columns": counts.roles,
            "labels": self.names,
            **task.describe_labels(examples),
            "example": task.describe_example(examples),
            "documents": len(examples) + len(given_validation) + len(tested),
            "tokens": int(ids.sum()),
            "train_examples": len(training),
            "validation_examples": len(validation),
            "test_examples": len(tested),
            "train_rows": len(self.train),
            "validation_rows": len(self.validation),
            "skipped": dict(counts.skipped + validation_counts.skipped),
            "unknown_share": unknown,
            "fingerprint": self._fingerprint(as_trained, is_older),
            "warnings": warnings + counts.warnings(),
        }

    def _fingerprint(self, validation: list[dict], is_older: bool) -> str:
        """Hash the sequences. Older releases hashed several labels as a vector with a place for each."""
        plain = [self.train, validation]
        if is_older and self.task.name == "multi_label_classification":
            dense = partial(self.task.targets, num_labels=len(self.names))
            plain = [[{**each, "labels": dense(each["labels"]).tolist()} for each in split] for split in plain]
        return hashlib.sha256(repr((self.names, *plain)).encode()).hexdigest()[:32]

    def record_in(self, config: PreTrainedConfig) -> None:
        hints = Hints(columns=self._columns, splitter=self._splitter)
        record_task(config, self.task, self.names, self.window, reading_fields(hints, self.tokenizer, self._scheme))
        self.task = self.task.for_model(config)
