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
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.encoding import POOLED_LENGTH
from pcgmlm_runtime.settings import (
    READING_LENGTH,
    TAGGING,
    Settings,
    stored_labels,
    task_of,
)

from ..data.chunks import CHUNKS
from ..data.corpus.passages import Survey, choose
from ..data.tokenizing.encoder import TextEncoder, suitability_warnings, unknown_share
from ..errors import UsageError
from ..model.architectures import READING, forget_reading
from ..model.checkpoint import Checkpoint
from ..options.base import listed
from ..options.classifiers import FinetuneOptions
from ..pcg32 import permutation
from ..readers.documents import ReadCounts, names_of
from ..readers.labelled.examples import Example, read_examples
from ..readers.labelled.labels import normalize_labels, read_class_names
from ..readers.labelled.layout import Hints
from ..readers.labelled.tags import followed_scheme, learn_splitter
from ..readers.lines import plain_name
from ..readers.sources import Part, file_parts, saved_validation_parts
from ..tasks import find_task, task_named
from ..tasks.base import ExampleEncoder, SequenceTask, Task
from ..tasks.losses import TARGETS
from ..tasks.token_classification import tag_inner_words, word_pieces

MIN_EXAMPLES_TO_CHOOSE = 100  # with fewer, the best score is mostly luck, and the last step is the better model
_MANY_LABELS, MAX_LABELS = 20, 10_000
_USUAL_PERCENTILE, _SHORTEST_CHUNK = 75, 32
_FOUND_BY_ITSELF = {"text": ("text", "tokens"), "label": ("label", "labels"), "pair": ()}


def saved_hints(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Hints:
    """Return how a trained classifier's data was read, to read new data in the same way."""
    settings = Settings.of(config)
    return Hints.of_model(settings, settings.splitter or TextEncoder(tokenizer).default_splitter)


def reading_fields(hints: Hints, tokenizer: PreTrainedTokenizerBase, scheme: str | None) -> list[object]:
    """Return the value of each `READING` field for a new model that reads its data by these hints."""
    is_default = hints.splitter == TextEncoder(tokenizer).default_splitter
    return [dict(hints.columns) or None, None if is_default else hints.splitter.settings(), scheme]


def record_task(config: PreTrainedConfig, task: Task, names: list[str], chunk: int, reading: Sequence[object]) -> None:
    """Store in a classifier's config what `predict` and `eval` must know. `reading` has a value for each `READING`."""
    forget_reading(config)
    for field, value in zip(READING, reading, strict=True):
        if value is not None:
            setattr(config, field, value)
    setattr(config, READING_LENGTH, chunk)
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


def tagger_chunk_length(sequences: Sequence[dict], max_length: int) -> int:
    """Return the length of the chunks that a tagger reads: that of most of the sentences that it has learnt from."""
    usual = int(np.percentile([len(each["input_ids"]) for each in sequences], _USUAL_PERCENTILE))
    return min(max_length, max(_SHORTEST_CHUNK, usual))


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


@dataclass
class LabelledExamples:
    """The examples of `finetune` as they were read, and the task that they are for."""

    task: Task
    train: list[Example]
    validation: list[Example]  # only those that the user gave as such
    test: list[Example]
    parts: tuple[list[Part], list[Part], list[Part]]  # where those three came from
    hints: Hints  # how to read more of the kind
    counts: ReadCounts
    skipped_in_held_out: Counter[str]


def read_labelled(options: FinetuneOptions, tokenizer: PreTrainedTokenizerBase) -> LabelledExamples:
    read, counts = options.read, ReadCounts()
    train_parts = file_parts(options.train_file or (), read, labelled=True)
    validation_parts = file_parts(options.validation_file or (), read, validation=True, labelled=True)
    validation_parts = validation_parts or saved_validation_parts(options.train_file or ())
    test_parts = file_parts(options.test_file or (), read, validation=True, labelled=True)

    hints = Hints(options.problem_type, splitter=TextEncoder(tokenizer).default_splitter)
    if options.checkpoint and task_of(stored := Checkpoint(str(options.checkpoint)).config):
        hints = saved_hints(stored, tokenizer)  # a resumed run reads its data as it began to
    train = read_examples(train_parts, options.columns, counts, hints)
    if isinstance(train[0].text, list):
        splitter = learn_splitter(example.text for example in train if isinstance(example.text, list))
        splitter = replace(splitter, lexicon=hints.splitter.lexicon)
        hints = replace(hints, problem_type=hints.problem_type or TAGGING, splitter=splitter)
    held_out_counts = ReadCounts(notes=counts.notes, formats=counts.formats)
    validation, test = (
        read_examples(parts, options.columns, held_out_counts, hints) if parts else []
        for parts in (validation_parts, test_parts)
    )
    if options.labels:
        hints = replace(hints, labels=list(read_class_names(list(map(str, listed(options.labels))), read.encoding)))
    normalize_labels([train, validation, test], hints, options.merge_labels, counts)
    task = task_named(hints.problem_type) if hints.problem_type else find_task(train + validation)
    task.prepare_examples(train + validation)
    task.prepare_examples(test)

    found_unasked = _FOUND_BY_ITSELF | ({"text": ()} if options.text_column else {})
    columns = {  # a column given by its position has no name to store
        role: name
        for role, usual in found_unasked.items()
        if (name := counts.roles.get(role)) and plain_name(name) not in usual and not name.isdecimal()
    }
    parts, hints = (train_parts, validation_parts, test_parts), Hints(columns=columns, splitter=hints.splitter)
    return LabelledExamples(task, train, validation, test, parts, hints, counts, held_out_counts.skipped)


def _split(examples: LabelledExamples, options: FinetuneOptions, seed: int) -> tuple[list[Example], list[Example]]:
    """Return the examples to train on and those to validate on, which share no text."""
    train = _without(examples.train, [] if options.examples_as_read else examples.test, "test", examples.counts)
    if validation := examples.validation:
        train = _without(train, validation, "validation", examples.counts)
    else:
        survey = _hashes(train)
        validation = list(
            compress(train, np.isin(survey.hashes, choose(survey, options.validation_split_percentage / 100)))
        )
        if len(validation) < MIN_EXAMPLES_TO_CHOOSE and not options.asks_for_validation:
            validation = []  # they would teach more than their score could tell
        train = _without(train, validation, "validation", ReadCounts())
    if options.max_train_samples:  # for one seed, a larger sample contains every smaller one
        train = [train[i] for i in sorted(permutation(len(train), seed)[: options.max_train_samples])]
    return train, validation


class LabelledData(ClassifierData):
    """The examples of `finetune`, split and tokenized.

    Attributes:
        split: the examples to train on, and those to validate on.
        chunk_length: the length of the chunks in which the trained model reads a longer text.
    """

    def __init__(self, examples: LabelledExamples, options: FinetuneOptions, checkpoint: Checkpoint, seed: int) -> None:
        self.examples, self.task, self.tokenizer = examples, examples.task, checkpoint.tokenizer
        self._choose_labels(checkpoint.config, resuming=bool(options.checkpoint))
        self.has_trained_head = self.keeps_head and checkpoint.description.kind is Kind.CLASSIFIER
        task, length, counts = self.task, options.max_seq_length or 0, examples.counts
        encoder = ExampleEncoder(self.names, self.tokenizer, length, options.truncate, counts.skipped)
        self.split = train, validation = _split(examples, options, seed)
        self.train, self.chunk_length = task.encode(train, encoder, to_train=True), length
        if not self.train:
            raise UsageError(f"the model's tokenizer gives no token for any word of {names_of(examples.parts[0])}")
        if task.is_tagger and not options.examples_as_read:
            tag_inner_words(self.train, word_pieces(self.tokenizer), self.names)
            self.chunk_length = tagger_chunk_length(self.train, length)
        elif not (options.examples_as_read or "pair" in counts.roles or length < POOLED_LENGTH):
            self.train += key_passages(self.train, task, len(self.names), options.passage_lengths)
        encoder = replace(encoder, names=self.scored_names)
        reader = replace(encoder, max_length=self.chunk_length)
        self.validation, self.test = (
            task.encode(validation, reader),
            task.encode(examples.test if options.scores_test else [], reader),
        )
        self.mean_length = fmean(len(each["input_ids"]) for each in self.train)
        as_trained = task.encode(validation, replace(encoder, skipped=Counter()), to_train=True)
        self.summary = self._summary(
            len(train), len(validation), self._fingerprint(as_trained, options.dense_fingerprint)
        )

    def _choose_labels(self, config: PreTrainedConfig, resuming: bool) -> None:
        task, examples = self.task, self.examples
        names = task.label_names(examples.train)
        _check_labels(task, names, len(examples.train), examples.parts[0], resuming)
        if set(names) == set(config.id2label.values()):
            names = stored_labels(config)
        self.names = task.align(examples.test, task.align(examples.validation, names))
        self.keeps_head = task.name == "regression" or self.names == stored_labels(config)
        self.scored_names = task.with_unknown_labels(examples.validation + examples.test, self.names, examples.counts)

    def _summary(self, train_examples: int, validation_examples: int, fingerprint: str) -> dict[str, Any]:
        task, read, counts = self.task, self.examples, self.examples.counts
        ids = [i for each in self.train + self.validation for i in each["input_ids"]]
        unknown = unknown_share(np.bincount(ids, minlength=len(self.tokenizer)), self.tokenizer)
        some = read.train[:: 1 + len(read.train) // 2000]
        texts = [each.text if isinstance(each.text, str) else " ".join(each.text) for each in some]
        return {
            "problem_type": task.name,
            "file_format": ", ".join(sorted(counts.formats)),
            "columns": counts.roles,
            "labels": self.names,
            **task.describe_labels(read.train),
            "example": task.describe_example(read.train),
            "documents": len(read.train) + len(read.validation) + len(read.test),
            "tokens": len(ids),
            "train_examples": train_examples,
            "validation_examples": validation_examples,
            "test_examples": len(read.test),
            "train_rows": len(self.train),
            "validation_rows": len(self.validation),
            "skipped": dict(counts.skipped + read.skipped_in_held_out),
            "unknown_share": unknown,
            "fingerprint": fingerprint,
            "warnings": suitability_warnings(self.tokenizer, texts, unknown) + counts.warnings(),
        }

    def _fingerprint(self, validation: list[dict], has_dense_labels: bool) -> str:
        plain = [self.train, validation]
        if has_dense_labels and self.task.name == "multi_label_classification":
            dense = partial(self.task.targets, num_labels=len(self.names))
            plain = [[{**each, "labels": dense(each["labels"]).tolist()} for each in split] for split in plain]
        return hashlib.sha256(repr((self.names, *plain)).encode()).hexdigest()[:32]

    def record_in(self, config: PreTrainedConfig) -> None:
        scheme = followed_scheme([each.labels for each in self.examples.train]) if self.task.is_tagger else None
        reading = reading_fields(self.examples.hints, self.tokenizer, scheme)
        record_task(config, self.task, self.names, self.chunk_length, reading)
        self.task = self.task.for_model(config)


# Every token of a long document gets the gradient of its label, so a model memorizes a small training set through the
# many idle tokens before it finds the one sentence that decides. Shorter chunks do not help: the model then memorizes
# one chunk of each document. Counting finds the deciding token at once, and short passages around it teach the model.
_LONG = 4 * POOLED_LENGTH  # tokens
_LEAST_CHI_SQUARED = 25  # which one of 30,000 tokens reaches by chance less than once in 50 data sets
_MOST_LABELS = 100  # the commonest are looked at


def _chi_squared(sequences: list[dict], task: Task, num_labels: int) -> np.ndarray:
    """Return for each token id how strongly its presence in a document goes with any one label."""
    targets = torch.stack([task.targets(each["labels"], num_labels) for each in sequences])
    targets = (targets if targets.is_floating_point() else F.one_hot(targets)).view(len(sequences), -1).double()
    labels = targets[:, targets.sum(0).argsort(descending=True, stable=True)[:_MOST_LABELS]].numpy()
    distinct = [np.unique(each["input_ids"]) for each in sequences]
    ids, starts = np.concatenate(distinct), np.cumsum([0, *map(len, distinct)])
    presence, counts = csr_array((np.ones(len(ids)), ids, starts)), np.bincount(ids)
    covariances = presence.T @ ((labels - labels.mean(0)) / (labels.std(0) + 1e-12))
    return (covariances**2).max(1) / (counts * (1 - counts / len(sequences)) + 1) * (counts >= 5)


def key_passages(sequences: list[dict], task: Task, num_labels: int, lengths: Sequence[int]) -> list[dict]:
    """Return passages of these lengths from each long text, around the token that tells most about the labels.

    A text in which no token tells more than chance would gives none.
    """
    long = [each for each in sequences if len(each["input_ids"]) > _LONG]
    scores, passages = _chi_squared(sequences, task, num_labels) if long else np.zeros(0), []
    for number, each in enumerate(long):
        own = scores[each["input_ids"][1:-1]]
        if own.max() < _LEAST_CHI_SQUARED:
            continue
        inputs = {name: x for name, x in each.items() if name not in (CHUNKS, *TARGETS)}
        targets = {name: each[name] for name in TARGETS if name in each}
        for turn, length in enumerate(lengths):
            room, margin = length - 2, length // 16
            place = margin + 37 * (number + turn) % (room - 2 * margin)  # the token takes every place in turn
            start = 1 + int(np.clip(own.argmax() - place, 0, len(own) - room))
            passages.append({name: [x[0], *x[start : start + room], x[-1]] for name, x in inputs.items()} | targets)
    return passages
