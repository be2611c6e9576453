"""The student, and the sequences that it learns from."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from pcgmlm_runtime.settings import REGRESSION, TAG_SCHEME, TAGGING, check_length, stored_labels

from ...data.chunks import CHUNKS
from ...finetuning.data import ClassifierData, reading_fields, record_task
from ...finetuning.models import build_classifier, predictor_of, sequence_logits
from ...finetuning.predictors import items_per_second
from ...finetuning.recipe import default_batch_size, default_learning_rate, default_length
from ...masking.recipe import IGNORE
from ...model.architectures import dropout_values, forget_reading
from ...model.bert.checkpoint import in_saved_format
from ...model.checkpoint import Checkpoint, check_tokenizer_fits
from ...model.initialization import init_matching_heads
from ...options.base import Values
from ...options.classifiers import DistillOptions
from ...options.training import MUON
from ...readers.labelled.examples import Example
from ...readers.labelled.layout import Hints
from ...tasks import task_named
from ...tasks.base import ExampleEncoder
from ...tasks.losses import LABELS, SOFT_TARGETS, TEACHER_STATES
from ...tasks.token_classification import tag_inner_words, word_pieces
from ...training.evaluation import eval_mode
from .embedder import Embedder, EmbeddingModel, SquaredDistance
from .inheriting import inherit_embeddings
from .labeller import Labeller, TeacherLabels
from .states import Outputs, add_states_head

_STEP_COST = 3.5  # of a training step, in forward passes
_RERANKER_SETTINGS = ("sbert_ce_default_activation_function", "sentence_transformers")


class Passes(NamedTuple):
    """Over a student's texts: the fewest and the usual number that it must have time for, and the most."""

    fewest: int
    usual: int
    most: int


class Student:
    """An encoder with a head for the teacher's task, and the sequences that it is to learn.

    Args:
        source: the encoder.
        is_new: whether that is untrained. It then inherits the teacher's embeddings.
        labels: the teacher, with its cache.
        options: those of the run.
        sample: some texts, from whose outputs an embedder's student takes its scale.
        hints: how the student is to read its input.
    """

    def __init__(
        self,
        source: Checkpoint,
        is_new: bool,
        labels: TeacherLabels,
        options: DistillOptions,
        sample: Sequence[Example],
        hints: Hints,
    ) -> None:
        teacher, self.tokenizer, self.is_new = labels.teacher, source.load_tokenizer(), is_new
        self.reads_pairs = bool(hints.columns.get("pair"))
        self.task, self.config = teacher.task, in_saved_format(source.copy_config(), "stock")
        check_tokenizer_fits(self.tokenizer, self.config)
        length = options.max_seq_length or default_length(self.config, self.task)
        check_length(self.config, length)
        truncates = teacher.embeds or options.truncate
        self.encoder = ExampleEncoder(teacher.names, self.tokenizer, length, truncates, Counter())
        keeps_head = teacher.names == stored_labels(self.config)
        self.data = ClassifierData(self.task, self.tokenizer, teacher.names, teacher.names, keeps_head, [], [], {})
        self.own_dropout, self._digest = dropout_values(self.config), hashlib.sha256()
        self._word_pieces, self.loss = word_pieces(self.tokenizer), self.task.loss
        self.passes = Passes(2, 2, 40) if teacher.embeds else Passes(3, 8, 40)
        self.model: Any
        if isinstance(teacher, Embedder):
            self.model = self._embedder(source, teacher, torch.stack(labels.logits(sample)), options.dropout)
        else:
            self.model = self._classifier(source, teacher, hints, options.dropout)

        self._components, self._finishing_steps = 0 if teacher.axes is None else len(teacher.axes) - 1, []
        if is_new:
            inherited = teacher.token_vectors(self.tokenizer)
            self._finishing_steps.append(inherit_embeddings(self.model.base_model, inherited))
        if is_new and self.reads_pairs:
            init_matching_heads(self.model)
        if self._components:
            self._finishing_steps.append(add_states_head(self.model, self._components))

    def _classifier(self, source: Checkpoint, teacher: Labeller, hints: Hints, dropout: float | None) -> nn.Module:
        reading = reading_fields(hints, self.tokenizer, getattr(teacher.model.config, TAG_SCHEME, None))
        for name in _RERANKER_SETTINGS:  # which say whether sentence-transformers applies a sigmoid to the score
            vars(self.config).pop(name, None)
            if hasattr(teacher.model.config, name):
                setattr(self.config, name, getattr(teacher.model.config, name))
        record_task(self.config, self.task, teacher.names, self.encoder.max_length, reading)
        return build_classifier(source, self.config, self.data, dropout)

    def _embedder(self, source: Checkpoint, teacher: Embedder, vectors: Tensor, dropout: float | None) -> nn.Module:
        self.loss = SquaredDistance(label_variance=float(vectors.var(0).sum()))
        self.encoder.max_length = min(self.encoder.max_length, teacher.model.max_seq_length)
        self.config.update(dropout_values(self.config, dropout))
        forget_reading(self.config)
        return EmbeddingModel(source.load(AutoModel, self.config, new_head=True), teacher, vectors)

    def finish(self) -> None:
        """Remove what only training needs, so that the model is an ordinary one."""
        self.model.config.update(self.own_dropout)
        for step in self._finishing_steps:
            step()

    @property
    def mean_length(self) -> float:
        return fmean(len(each["input_ids"]) for each in self.data.train)

    def recipe(self) -> Values:
        """Return the defaults of learning."""
        length, embeds = self.mean_length, isinstance(self.model, EmbeddingModel)
        # A vector, a number or a pair's label depends on every token. One text's label survives the loss of a few.
        labels_one_text = self.task.name.endswith("label_classification") and not self.reads_pairs
        may_mask = self.task.is_tagger or (self.is_new and labels_one_text)
        can_mask = may_mask and self.tokenizer.mask_token_id is not None
        recipe: dict[str, object] = {
            "per_device_train_batch_size": max(default_batch_size(length), int(1024 / length)),
            "learning_rate": 3e-3 if self.is_new else min(2e-3, 3 * default_learning_rate(self.config)),
            "token_dropout": 0.1 if can_mask else 0.0,
            "standardize_labels": self.task.name == "regression",
        }
        if self.config.model_type == "modernbert" and not embeds:  # one wide layer learns as well with AdamW
            recipe["optim"] = MUON
        return recipe

    def seconds_per_text(self, examples: Sequence[Example], device: torch.device) -> float:
        """Estimate what a pass over one text costs in training."""
        sequences, model = self.task.encode_unlabelled(examples, self.encoder), self.model.to(device)
        predictor = predictor_of(model, self.tokenizer, task_named(TAGGING if self.task.is_tagger else REGRESSION))
        with eval_mode(model):
            return _STEP_COST / items_per_second(lambda some: list(sequence_logits(predictor, some)), sequences)

    def add_labelled(self, examples: Sequence[Example]) -> None:
        """Add examples with their own probabilities, or with a probability of 1 for their labels."""
        for sequence in self.task.encode(examples, self.encoder, to_train=True):
            if self.task.is_tagger:
                self._add_tagged(sequence, None)
                continue
            labels = self.task.targets(sequence.pop(LABELS), len(self.data.names))
            certain = labels.reshape(-1) if labels.is_floating_point() else F.one_hot(labels, len(self.data.names))
            self._add_whole(sequence, torch.as_tensor(sequence.get(SOFT_TARGETS, certain)).float(), None)

    def add_taught(self, examples: Sequence[Example], outputs: Sequence[Outputs]) -> None:
        """Add texts with the teacher's outputs. A tagger's long sentence continues in another sequence."""
        for sequence, (logits, states) in zip(
            self.task.encode_unlabelled(examples, self.encoder), outputs, strict=True
        ):
            if not self.task.is_tagger:
                self._add_whole(sequence, self.task.soft_targets(logits), states)
                continue
            tags = logits.argmax(-1).tolist()
            for part in _parts(sequence):
                words = [word for word in part[LABELS] if word != IGNORE]
                own = Outputs(logits[words], None if states is None else states[words])
                self._add_tagged({**part, LABELS: [i if i == IGNORE else tags[i] for i in part[LABELS]]}, own)

    def _add_whole(self, sequence: dict, targets: Tensor, states: Tensor | None) -> None:
        """Add a text with one target. It gets the teacher's states only if both read it as the same tokens."""
        if states is None or len(states) != len(sequence["input_ids"]) or CHUNKS in sequence:
            states = torch.zeros(0, self._components)
        self._add({**sequence, SOFT_TARGETS: targets.numpy()}, states.numpy())

    def _add_tagged(self, sequence: dict, outputs: Outputs | None) -> None:
        """Give each word's first token the teacher's outputs, if there are any, and its other tokens the word's tag."""
        count, is_first = len(self.data.names), np.array(sequence[LABELS]) != IGNORE
        tag_inner_words([sequence], self._word_pieces, self.data.names)
        tags = np.array(sequence.pop(LABELS))
        soft, states = np.zeros((len(tags), count), np.float16), np.zeros((len(tags), self._components), np.float16)
        soft[tags != IGNORE, tags[tags != IGNORE]] = 1
        if outputs is not None:
            soft[is_first] = self.task.soft_targets(outputs.logits).numpy()
            if outputs.states is not None:
                states[is_first] = outputs.states.numpy()
        self._add({**sequence, SOFT_TARGETS: soft}, states)

    def _add(self, sequence: dict, states: np.ndarray) -> None:
        self.data.train.append({**sequence, TEACHER_STATES: states} if self._components else sequence)
        self._digest.update(repr(sequence["input_ids"]).encode())
        self.data.summary["fingerprint"] = self._digest.hexdigest()[:32]


def _parts(sequence: dict) -> list[dict]:
    if CHUNKS not in sequence:
        return [sequence]
    first, last, room, _ = sequence.pop(CHUNKS)
    spans = [slice(start, min(start + room, last)) for start in range(first, last, room)]
    return [{name: [*x[:first], *x[span], *x[last:]] for name, x in sequence.items()} for span in spans]
