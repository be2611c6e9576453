"""The student: its pretraining, and what it learns from."""

import copy
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, TrainingArguments

from pcgmlm_runtime.settings import REGRESSION, TAG_SCHEME, TAGGING, check_length, stored_labels

from ...data.chunks import CHUNKS
from ...data.tokenizing.matching import ignores_case
from ...data.tokenizing.trim import trim_tokenizer
from ...finetuning.data import ClassifierData, reading_fields, record_task
from ...finetuning.models import build_classifier, predictor_of, sequence_logits
from ...finetuning.predictors import items_per_second
from ...finetuning.recipe import default_length
from ...masking.recipe import IGNORE
from ...model.architectures import dropout_values, forget_reading
from ...model.bert.checkpoint import in_saved_format
from ...model.checkpoint import Checkpoint, check_tokenizer_fits
from ...model.modernbert.models import PCGModernBertModel
from ...options.classifiers import DistillOptions
from ...options.defaults import BUDGET_PRESETS, SEQUENCE_LENGTH
from ...options.pretraining import PretrainOptions
from ...pretraining.config import InitialCheckpoints, build_model_config
from ...pretraining.recipe import with_defaults
from ...pretraining.sizing import estimate_tokens_per_second
from ...readers.labelled.examples import Example
from ...readers.labelled.layout import Hints
from ...tasks import task_named
from ...tasks.base import ExampleEncoder
from ...tasks.losses import LABELS, SOFT_TARGETS, TEACHER_STATES
from ...tasks.token_classification import tag_inner_words, word_pieces
from ...training.evaluation import eval_mode
from ...training.run import Run
from ...utils.paths import InMemory
from ..pretrain import pretrain
from .embedder import Embedder, EmbeddingModel, SquaredDistance
from .labeller import Labeller, TeacherLabels
from .progress import Progress
from .states import TagsAndStates, add_states_head

_PRETRAINING_SHARE = 0.4  # of the time that is left when it begins
_TEACHER_TIMES = 20  # the teacher is at least this many times as large as any student but the smallest
# An inherited matrix has at most this many, so that the student stays under a twentieth of a base-size model.
_EMBEDDING_PARAMETERS, _FEWEST_TOKENS, _CHARACTERS_TO_TRIM_BY = 4_600_000, 16_000, 4_000_000
_STEP_COST = 3.5  # of a training step, in forward passes
_RERANKER_SETTINGS = ("sbert_ce_default_activation_function", "sentence_transformers")
_PASSED_ON = (
    "cache_dir",
    "seed",
    "use_cpu",
    "gradient_checkpointing",
    "save_on_each_node",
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
        options, initial = PretrainOptions.of({"train_file": [], "size": wide.size}), InitialCheckpoints()
        tokens = seconds * estimate_tokens_per_second(with_defaults(options, initial), initial, args)
        preset = wide if tokens >= wide.min_tokens else preset
    return {"size": preset.size, "num_layers": preset.num_layers}


def pretrain_student(
    run: Run[DistillOptions], folder: Path, documents: list[str], teacher: Labeller, progress: Progress
) -> None:
    """Pretrain a new student into `folder`, or continue that."""
    options = run.options
    if not (continues := "pretraining" in progress.done):
        seconds = max(1.0, _PRETRAINING_SHARE * progress.seconds_left())
        shape = {} if options.size else _shape(teacher, sum(map(len, documents)), seconds, run.args)
        keeps_case = teacher.task.is_tagger and not ignores_case(teacher.tokenizer)
        progress.save(pretraining={"budget": f"{seconds:.0f}s", "do_lower_case": not keeps_case, **shape})
    given = progress.done["pretraining"] | {name: x for name, x in options.flags().items() if name in _PASSED_ON}
    if continues:
        given |= {"resume_from_checkpoint": "auto", "overwrite_output_dir": True}
    result = pretrain(
        train_file=InMemory("<unlabelled_text>", documents),  # type: ignore[arg-type]
        output_dir=folder,
        validation_split_percentage=1.0,
        eval_strategy="no",
        max_eval_samples=256,
        callbacks=[progress],
        whole_budget=options.budget,
        how_to_continue=options.how_to_continue,
        **given,
    )
    progress.save(pretrained_tokens=result["plan"]["tokens_to_read"])


def untrained_student(teacher: Labeller, documents: list[str], options: DistillOptions) -> Checkpoint:
    """Return an embedder's new encoder, with the teacher's tokenizer, trimmed if its embeddings would be too large.

    The teacher's vectors teach it more than pretraining. Width helps it, and depth does not.
    """
    layers = options.num_layers or (None if options.size else 1)
    shape = PretrainOptions(
        size=options.size or "mini", num_layers=layers, model_type="modernbert", max_seq_length=SEQUENCE_LENGTH
    )
    tokenizer = copy.deepcopy(teacher.tokenizer)
    most_tokens = max(_FEWEST_TOKENS, _EMBEDDING_PARAMETERS // shape.preset.width)
    if len(tokenizer) > most_tokens:
        sample = documents[:: 1 + sum(map(len, documents)) // _CHARACTERS_TO_TRIM_BY]
        tokenizer = trim_tokenizer(tokenizer, [*teacher.prompts, *sample], most_tokens)
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    encoder = PCGModernBertModel(build_model_config(shape, InitialCheckpoints(), tokenizer))
    return Checkpoint("<student>", held=encoder, tokenizer=tokenizer)


class Passes(NamedTuple):
    """Over a student's texts: the fewest and the usual number that it must have time for, and the most."""

    fewest: int
    usual: int
    most: int


class Student:
    """A pretrained model with a head for the teacher's task, and the sequences that it is to learn."""

    passes, highest_learning_rate = Passes(3, 8, 40), 2e-3

    def __init__(
        self,
        source: Checkpoint,
        labels: TeacherLabels,
        options: DistillOptions,
        sample: Sequence[Example],
        hints: Hints,
    ) -> None:
        teacher, self.tokenizer, self._hints = labels.teacher, source.load_tokenizer(), hints
        self.task, self.config = teacher.task, in_saved_format(source.copy_config(), "stock")
        check_tokenizer_fits(self.tokenizer, self.config)
        length = options.max_seq_length or default_length(self.config, self.task)
        check_length(self.config, length)
        truncates = teacher.embeds or options.truncate
        self.encoder = ExampleEncoder(teacher.names, self.tokenizer, length, truncates, Counter())
        keeps_head = teacher.names == stored_labels(self.config)
        self.data = ClassifierData(self.task, self.tokenizer, teacher.names, teacher.names, keeps_head, [], [], {})
        self.own_dropout, self._digest = dropout_values(self.config), hashlib.sha256()
        self.remove_states_head: Callable[[], None] = lambda: None
        self._components, self._word_pieces = 0, word_pieces(self.tokenizer)  # the first: of the teacher's states
        self.model = self._build(source, teacher, labels(sample), options.dropout)

    def _build(self, source: Checkpoint, teacher: Labeller, sample: list[Tensor], dropout: float | None) -> nn.Module:
        """Return the model, and set the loss that it learns by."""
        reading = reading_fields(self._hints, self.tokenizer, getattr(teacher.model.config, TAG_SCHEME, None))
        for name in _RERANKER_SETTINGS:  # which say whether sentence-transformers applies a sigmoid to the score
            vars(self.config).pop(name, None)
            if hasattr(teacher.model.config, name):
                setattr(self.config, name, getattr(teacher.model.config, name))
        record_task(self.config, self.task, teacher.names, self.encoder.max_length, reading)
        model = build_classifier(source, self.config, self.data, dropout)
        self.loss = self.task.loss
        if teacher.teaches_states:
            self.loss, self._components = TagsAndStates(), sample[0].shape[-1] - len(teacher.names)
            self.remove_states_head = add_states_head(model, self._components)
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

    def add_labelled(self, examples: Sequence[Example]) -> None:
        """Add examples whose own labels have a probability of 1."""
        for sequence in self.task.encode(examples, self.encoder, to_train=True):
            if self.task.is_tagger:
                self._add_tagged(sequence, None)
                continue
            labels = self.task.targets(sequence.pop(LABELS), len(self.data.names))
            certain = labels.reshape(-1) if labels.is_floating_point() else F.one_hot(labels, len(self.data.names))
            self._add({**sequence, SOFT_TARGETS: certain.float().numpy()})

    def add_taught(self, examples: Sequence[Example], outputs: Sequence[Tensor]) -> None:
        """Add texts with the teacher's outputs. A tagger's long sentence continues in another sequence."""
        for sequence, output in zip(self.task.encode_unlabelled(examples, self.encoder), outputs, strict=True):
            if not self.task.is_tagger:
                self._add({**sequence, SOFT_TARGETS: self.task.soft_targets(output).numpy()})
                continue
            tags = output[:, : len(self.data.names)].argmax(-1).tolist()
            for part in _parts(sequence):
                words = [word for word in part[LABELS] if word != IGNORE]
                self._add_tagged({**part, LABELS: [i if i == IGNORE else tags[i] for i in part[LABELS]]}, output[words])

    def _add_tagged(self, sequence: dict, outputs: Tensor | None) -> None:
        """Give each word's first token the teacher's outputs, if there are any, and its other tokens the word's tag."""
        count, is_first = len(self.data.names), np.array(sequence[LABELS]) != IGNORE
        tag_inner_words([sequence], self._word_pieces, self.data.names)
        tags = np.array(sequence.pop(LABELS))
        dtype = np.float16 if self._components else np.float32  # to save memory
        soft, states = np.zeros((len(tags), count), dtype), np.zeros((len(tags), self._components), dtype)
        soft[tags != IGNORE, tags[tags != IGNORE]] = 1
        if outputs is not None:
            soft[is_first] = self.task.soft_targets(outputs[:, :count].float()).numpy()
            states[is_first] = outputs[:, count:].numpy()
        self._add({**sequence, SOFT_TARGETS: soft, **({TEACHER_STATES: states} if self._components else {})})

    def _add(self, sequence: dict) -> None:
        self.data.train.append(sequence)
        self._digest.update(repr(sequence["input_ids"]).encode())
        self.data.summary["fingerprint"] = self._digest.hexdigest()[:32]


class EmbedderStudent(Student):
    """A pretrained encoder that learns the teacher's vectors."""

    suits_muon, inherits_embeddings = False, False

    def _build(self, source: Checkpoint, teacher: Labeller, sample: list[Tensor], dropout: float | None) -> nn.Module:
        assert isinstance(teacher, Embedder)
        vectors = torch.stack(sample)
        self.loss = SquaredDistance(label_variance=float(vectors.var(0).sum()))
        self.encoder.max_length = min(self.encoder.max_length, teacher.model.max_seq_length)
        self.config.update(dropout_values(self.config, dropout))
        forget_reading(self.config)
        inherited = teacher.token_vectors(self.tokenizer) if self.inherits_embeddings else None
        return EmbeddingModel(source.load(AutoModel, self.config, new_head=True), teacher, vectors, inherited)


class NewEmbedder(EmbedderStudent):
    """An embedder's student that is not pretrained, and inherits the teacher's embeddings."""

    passes, highest_learning_rate, inherits_embeddings = Passes(3, 4, 40), 3e-3, True


def _parts(sequence: dict) -> list[dict]:
    if CHUNKS not in sequence:
        return [sequence]
    first, last, room, _ = sequence.pop(CHUNKS)
    spans = [slice(start, min(start + room, last)) for start in range(first, last, room)]
    return [{name: [*x[:first], *x[span], *x[last:]] for name, x in sequence.items()} for span in spans]
