"""The student: its pretraining, and what it learns from."""

import hashlib
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel, TrainingArguments

from pcgmlm_runtime.settings import REGRESSION, TAG_SCHEME, TAGGER_LENGTH, TAGGING, check_length, stored_labels

from ...config.options import PRETRAIN_OPTIONS, ModelOptions
from ...config.presets import BUDGET_PRESETS, SEQUENCE_LENGTH
from ...config.resolve import DistillConfig, Sources
from ...data.corpus.prepare import tokenizer_for
from ...data.labelled.examples import Example
from ...data.labelled.layout import Hints
from ...data.tokenizing.kinds import TokenizerSpec, suitable_kind
from ...data.tokenizing.matching import ignores_case
from ...data.tokenizing.vocabulary import special_ids, spellings
from ...data.windows import WINDOWS
from ...masking.recipe import IGNORE
from ...model.io.lengths import classifier_length
from ...model.io.loading import ModelSource, check_tokenizer_fits, load_config, load_model, load_tokenizer
from ...model.modernbert.models import PCGModernBertModel
from ...tasks import task_named
from ...tasks.base import ExampleEncoder
from ...tasks.token_classification import tag_inner_words
from ...training.classifier import predictor_of, sequence_logits
from ...training.evaluation import eval_mode
from ...utils.paths import InMemory
from ..budget.fit import as_part_of
from ..budget.timing import estimate_tokens_per_second
from ..common.predictors import items_per_second
from ..common.pretrained import dropout_values, in_saved_format
from ..finetune.data import ClassifierData, forget_reading, reading_fields, record_task
from ..finetune.train import build_classifier
from ..pretrain.command import run_pretraining
from ..pretrain.config import resolve_pretraining
from ..pretrain.model import build_model_config
from .embedder import Embedding
from .embedding_model import EmbeddingModel
from .labeller import Labeller
from .labels import TeacherLabels
from .progress import Progress
from .states import TagsAndStates

_PRETRAINING_SHARE = 0.4  # of the time that is left when it begins
_TEACHER_TIMES = 20  # the teacher is at least this many times as large as any student but the smallest
_STEP_COST = 3.5  # of a training step, in forward passes
_PASSED_ON = (
    "cache_dir",
    "seed",
    "use_cpu",
    "disable_tqdm",
    "bf16",
    "fp16",
    "overwrite_output_dir",
    "size",
    "num_layers",
)


def _shape(teacher: Labeller, characters: int, seconds: float, args: TrainingArguments) -> dict[str, object]:
    """Choose the preset with 4 layers of width 128, or the next if the teacher, the text and the time all allow it."""
    preset, wide = BUDGET_PRESETS[1:3]
    if teacher.parameters >= _TEACHER_TIMES * wide.parameters and characters >= wide.min_tokens:
        sources = Sources.read("train", {"train_file": [], "size": wide.size}, PRETRAIN_OPTIONS)
        tokens = seconds * estimate_tokens_per_second(resolve_pretraining(sources), args)
        preset = wide if tokens >= wide.min_tokens else preset
    return {"size": preset.size, "num_layers": preset.num_layers}


def pretrain_student(
    folder: Path,
    documents: list[str],
    teacher: Labeller,
    config: DistillConfig,
    args: TrainingArguments,
    progress: Progress,
) -> None:
    """Pretrain a new student into `folder`, or continue that."""
    if not (continues := "pretraining" in progress.done):
        seconds = max(1.0, _PRETRAINING_SHARE * progress.seconds_left())
        shape = {} if config.distill.size else _shape(teacher, sum(map(len, documents)), seconds, args)
        keeps_case = teacher.task.is_tagger and not ignores_case(teacher.tokenizer)
        progress.save(pretraining={"budget": f"{seconds:.0f}s", "do_lower_case": not keeps_case, **shape})
    options = progress.done["pretraining"] | {k: v for k, v in config.sources.user.items() if k in _PASSED_ON}
    options |= {"train_file": InMemory("<unlabelled_text>", documents), "output_dir": str(folder)}
    options |= {"validation_split_percentage": 1.0, "eval_strategy": "no", "max_eval_samples": 256}
    options |= {"resume_from_checkpoint": "auto", "overwrite_output_dir": True} if continues else {}
    with as_part_of(config.distill.budget):
        result = run_pretraining(options, time.monotonic(), {"callbacks": [progress]})
    progress.save(pretrained_tokens=result["plan"]["tokens_to_read"])


def untrained_student(documents: list[str], config: DistillConfig) -> InMemory:
    """Return an embedder's new encoder, with a tokenizer for this text.

    The teacher's vectors teach it more than pretraining. Width helps it, and depth does not.
    """
    preset, options = BUDGET_PRESETS[2], config.distill
    layers = options.num_layers or (None if options.size else 1)
    spec = TokenizerSpec(preset.vocab_size, suitable_kind(documents[:: 1 + len(documents) // 100], preset.vocab_size))
    tokenizer = tokenizer_for(documents, sum(map(len, documents)), spec)
    shape = ModelOptions(size=options.size or preset.size, num_layers=layers, model_type="modernbert")
    encoder = PCGModernBertModel(build_model_config(shape, tokenizer, SEQUENCE_LENGTH, {}))
    return InMemory("<student>", encoder, tokenizer)


class Passes(NamedTuple):
    """Over a student's texts: the fewest and the usual number that it must have time for, and the most."""

    fewest: int
    usual: int
    most: int


class Student:
    """A pretrained model with a head for the teacher's task, and the sequences that it is to learn."""

    passes, highest_learning_rate = Passes(3, 8, 40), 2e-3

    def __init__(
        self, source: ModelSource, labels: TeacherLabels, config: DistillConfig, sample: Sequence[Example], hints: Hints
    ) -> None:
        teacher, self.tokenizer, self._hints = labels.teacher, load_tokenizer(source), hints
        self.task, self.config = teacher.task, in_saved_format(load_config(source), "stock", None, {})
        check_tokenizer_fits(self.tokenizer, self.config)
        usual = min(classifier_length(self.config), TAGGER_LENGTH if self.task.is_tagger else math.inf)
        check_length(self.config, length := config.task.max_seq_length or int(usual))
        truncates = teacher.embeds or config.task.truncate
        self.encoder = ExampleEncoder(teacher.names, self.tokenizer, length, truncates, Counter())
        keeps_head = teacher.names == stored_labels(self.config)
        self.data = ClassifierData(self.task, self.tokenizer, teacher.names, teacher.names, keeps_head, [], [], {})
        self.own_dropout, self._digest = dropout_values(self.config), hashlib.sha256()
        self.remove_states_head: Callable[[], None] = lambda: None
        outputs = labels(sample)
        self._width = outputs[0].shape[-1]  # of a target
        self.model = self._build(source, teacher, outputs, config.task.dropout)

    def _build(self, source: ModelSource, teacher: Labeller, sample: list[Tensor], dropout: float | None) -> nn.Module:
        """Return the model, and give `data` the task that it learns."""
        reading = reading_fields(self._hints, self.tokenizer, getattr(teacher.model.config, TAG_SCHEME, None))
        record_task(self.config, self.task, teacher.names, self.encoder.max_length, reading)
        model = build_classifier(source, self.config, self.data, dropout)
        if teacher.teaches_states:
            self.data.task = task = TagsAndStates(len(teacher.names), self._width - len(teacher.names))
            self.remove_states_head = task.add_head(model)
        return model

    @property
    def mean_length(self) -> float:
        return fmean(len(each["input_ids"]) for each in self.data.train)

    @property
    def suits_muon(self) -> bool:
        """`train` pretrains a ModernBERT with it. A tagger learns no better than with AdamW, whose steps cost less."""
        return self.config.model_type == "modernbert" and not self.task.is_tagger

    def seconds_per_text(self, examples: Sequence[Example], device: torch.device) -> float:
        """Estimate what a pass over one text costs in training."""
        sequences, model = self.task.encode_unlabelled(examples, self.encoder), self.model.to(device)
        predictor = predictor_of(model, self.tokenizer, task_named(TAGGING if self.task.is_tagger else REGRESSION))
        with eval_mode(model):
            return _STEP_COST / items_per_second(lambda some: list(sequence_logits(predictor, some)), sequences)

    def initialize(self) -> None:
        """Set the weights that learning starts from, once all texts are added. A pretrained model has them."""

    def add_labelled(self, examples: Sequence[Example]) -> None:
        sequences = self.task.encode(examples, self.encoder, to_train=True)
        self._add(sequences, [None] * len(sequences))

    def add_taught(self, examples: Sequence[Example], outputs: Sequence[Tensor]) -> None:
        """Add texts with the teacher's outputs. A tagger's long sentence continues in another sequence."""
        sequences, targets = list[dict](), list[Tensor | None]()
        for sequence, logits in zip(self.task.encode_unlabelled(examples, self.encoder), outputs, strict=True):
            for part in _parts(sequence) if self.task.is_tagger else [sequence]:
                words = [word for word in part.get("labels", ()) if word != IGNORE]
                targets.append(self.data.task.soft_targets(logits[words] if self.task.is_tagger else logits))
                tags = logits[..., : len(self.data.names)].argmax(-1).tolist()
                sequences.append({**part, "labels": [i if i == IGNORE else tags[i] for i in part.get("labels", ())]})
        self._add(sequences, targets)

    def _add(self, sequences: list[dict], taught: Sequence[Tensor | None]) -> None:
        """Give each sequence an array of targets: the teacher's, or else its own labels with a probability of 1."""
        certain = np.eye(len(self.data.names) + 1, self._width, dtype=np.float32)
        certain[-1] = IGNORE
        firsts = [np.array(each["labels"]) != IGNORE for each in sequences]
        if self.task.is_tagger:
            tag_inner_words(sequences, self.tokenizer, self.data.names)
        for sequence, targets, first in zip(sequences, taught, firsts, strict=True):
            if self.task.is_tagger:
                labels = certain[np.maximum(sequence["labels"], -1)]
                labels[first] = labels[first] if targets is None else targets.numpy()
                labels = labels.astype(np.float16 if self._width > len(self.data.names) else np.float32)
            elif targets is None:
                own = self.task.targets(sequence["labels"], len(self.data.names))
                labels = own.reshape(-1).numpy() if own.is_floating_point() else certain[int(own)]
            else:
                labels = targets.numpy()
            self.data.train.append({**sequence, "labels": labels})
            self._digest.update(repr(sequence["input_ids"]).encode())
        self.data.summary["fingerprint"] = self._digest.hexdigest()[:32]


class EmbedderStudent(Student):
    """A pretrained encoder that learns the teacher's vectors."""

    suits_muon = False

    def _build(self, source: ModelSource, teacher: Labeller, sample: list[Tensor], dropout: float | None) -> nn.Module:
        self.task = self.data.task = Embedding(torch.stack(sample).mean(0))
        self.config.update(dropout_values(self.config, dropout))
        forget_reading(self.config)
        return EmbeddingModel(load_model(source, AutoModel, self.config, new_head=True), self._width)


class NewEmbedder(EmbedderStudent):
    """An embedder's student that is not pretrained, and starts from token vectors that are fitted to its texts."""

    # Longer learning makes its similarities worse than those of its fitted token vectors.
    passes, most_texts, highest_learning_rate = Passes(1, 1, 1), 70_000, 5e-4
    model: EmbeddingModel

    def __init__(
        self, source: ModelSource, labels: TeacherLabels, config: DistillConfig, sample: Sequence[Example], hints: Hints
    ) -> None:
        super().__init__(source, labels, config, sample, hints)
        tokens = [Example("", text, None, "") for text in spellings(self.tokenizer)]
        self._token_targets = self.task.soft_targets(torch.stack(labels(tokens)))

    def initialize(self) -> None:
        self.model.fit_token_vectors(self.data.train, self._token_targets, special_ids(self.tokenizer))


def _parts(sequence: dict) -> list[dict]:
    if WINDOWS not in sequence:
        return [sequence]
    first, last, room, _ = sequence.pop(WINDOWS)
    spans = [slice(start, min(start + room, last)) for start in range(first, last, room)]
    return [{name: [*x[:first], *x[span], *x[last:]] for name, x in sequence.items()} for span in spans]
