"""A teacher that has no head for the task is first fitted to what the user has: examples, or the classes' names."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import TrainerCallback, set_seed

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.encoding import Input
from pcgmlm_runtime.settings import SINGLE_LABEL

from ...errors import UsageError
from ...finetuning.data import ClassifierData, read_labelled, reading_fields, record_task
from ...finetuning.models import build_classifier, load_classifier
from ...finetuning.probe import Probe, fitted_probe, head_inputs, pools_by_mean, soft_targets_of, use_mean_pooling
from ...finetuning.recipe import default_length
from ...model.bert.checkpoint import in_saved_format
from ...model.checkpoint import Checkpoint
from ...options.base import ReadOptions, listed
from ...options.classifiers import DistillOptions
from ...readers.documents import names_of
from ...readers.labelled.examples import Example
from ...readers.labelled.labels import as_words, read_class_names
from ...readers.labelled.layout import Hints
from ...tasks import task_named
from ...tasks.base import ExampleEncoder, Tokenized
from ...training.devices import broadcast
from ...utils.atomic import model_directory
from ..finetune import finetune
from .labeller import Labeller

_PASSED_ON = (
    *ReadOptions.names(),
    *("train_file", "validation_file", "test_file", "text_pair_column", "label_column", "merge_labels", "labels"),
    *("truncate", "seed", "use_cpu", "gradient_checkpointing", "save_on_each_node", "disable_tqdm", "bf16", "fp16"),
)


def described_classes(options: DistillOptions) -> dict[str, str]:
    return read_class_names(list(map(str, listed(options.labels))), options.encoding) if options.labels else {}


def needs_fitting(source: Checkpoint, options: DistillOptions) -> bool:
    """Return whether the teacher must be given a head. Refuse one for which there is nothing to learn that from."""
    kind = source.description.kind
    if kind is Kind.PRETRAINED and not options.train_file:
        raise UsageError(
            f"{source} is not a classifier, so it needs examples to learn from; give them with --train_file. "
            "To start from --labels alone, the teacher must be a sentence embedder or an NLI model"
        )
    return kind is Kind.PRETRAINED or (kind is Kind.EMBEDDER and bool(options.train_file or options.labels))


def finetune_teacher(
    source: Checkpoint,
    options: DistillOptions,
    folder: Path,
    seconds: float,
    continues: bool,
    progress: TrainerCallback,
) -> None:
    """Fine-tune on all labelled examples that are not scored, for at most that long."""
    given = {name: value for name, value in options.as_dict().items() if name in _PASSED_ON}
    finetune(
        source,
        **given,
        budget=None if continues else f"{max(1, seconds):.0f}s",
        whole_budget=options.budget,
        how_to_continue=options.how_to_continue,
        output_dir=folder,
        resume_from_checkpoint="auto" if continues else None,
        overwrite_output_dir=True,
        validation_split_percentage=0.0,
        do_eval=False,
        scores_test=False,
        save_as="stock",
        callbacks=[progress],
    )


_CHUNK = 512


def _encoder_of(teacher: Labeller) -> ExampleEncoder:
    predictor = teacher.predictor
    return ExampleEncoder(teacher.names, teacher.tokenizer, predictor.max_seq_length, predictor.truncate, Counter())


def _vectors_of(teacher: Labeller, sequences: Tokenized) -> Tensor:
    with torch.autocast(teacher.model.device.type, torch.bfloat16, "bfloat16" in teacher.reduced_precisions()):
        return head_inputs(teacher.model, teacher.tokenizer, sequences)


def _vectors_and_targets(teacher: Labeller, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    sequences = teacher.task.encode(examples, _encoder_of(teacher), to_train=True)
    return _vectors_of(teacher, sequences), soft_targets_of(teacher.task, sequences, len(teacher.names))


def _nearest(vectors: Tensor, count: int) -> Tensor:
    """Return for each vector the indices of itself and of the `count` others that are most like it."""
    directions = F.normalize(vectors - vectors.mean(0))
    return torch.cat([(some @ directions.T).topk(1 + count).indices for some in directions.split(_CHUNK)])


def neighbour_agreement(vectors: Tensor, targets: Tensor) -> float:
    """Return Cohen's kappa between each example's class and that of its nearest neighbour: 0 by chance, at most 1."""
    from sklearn.metrics import cohen_kappa_score  # slow to import

    classes = targets.argmax(1)
    return float(cohen_kappa_score(classes, classes[_nearest(vectors, 1)[:, 1]]))


# Examples for each class. With many, fine-tuning beats a frozen embedder with self-training. With some, it does so
# only if the embedder does not already group the examples by class. With fewer, it gains nothing.
_MANY_EXAMPLES, _SOME_EXAMPLES = 20, 5
_AGREEMENT_OF_TOPICS = 0.5  # see `neighbour_agreement`


def frozen_teacher(source: Checkpoint, options: DistillOptions) -> Labeller | None:
    """Return an embedder as a classifier whose head is still to be fitted, or None if it is better fine-tuned."""
    if source.description.kind is not Kind.EMBEDDER:
        return None
    task, names, reading = task_named(SINGLE_LABEL), list(described_classes(options)), list[object]([None] * 3)
    train: Sequence[Example] = []
    examples_per_class = 0.0
    if options.train_file:
        given = read_labelled(options, source.tokenizer)
        if given.task.name != SINGLE_LABEL or given.train[0].pair is not None:
            return None
        train, seen = given.train, task.label_names(given.train)
        if set(names) <= set(seen):  # fine-tuning cannot learn a class from its name
            examples_per_class = len(train) / len(seen)
        if examples_per_class >= _MANY_EXAMPLES:
            return None
        names, reading = list(dict.fromkeys(names + seen)), reading_fields(given.hints, source.tokenizer, None)
        if len(names) < task.min_labels:
            raise UsageError(f"{names_of(given.parts[0])} has only the labels {names}; a classifier needs more")
    config = in_saved_format(source.copy_config(), "stock")
    record_task(config, task, names, default_length(config, task), reading)
    data = ClassifierData(task, source.tokenizer, names, names, False, [], [], {})
    set_seed(options.seed)
    model = build_classifier(source, config, data, None)
    if pools_by_mean(source):
        use_mean_pooling(model)
    teacher = Labeller(model, source.tokenizer, task, options.truncate)
    if examples_per_class < _SOME_EXAMPLES:
        return teacher
    agreement = broadcast(neighbour_agreement(*_vectors_and_targets(teacher, train)))
    return teacher if agreement >= _AGREEMENT_OF_TOPICS else None


_ROUNDS, _KEPT_SHARE, _PSEUDO_LABEL_WEIGHT = 4, 0.85, 0.15
_NEIGHBOURS, _NEIGHBOURS_SHARE = 10, 0.6  # the second: of a text's answer
_TEXTS_PER_NEIGHBOUR = 4  # in an average class, so that a text's neighbours are mostly of its own class
_MOST_TEXTS = 20_000


def _surest_of_each_class(probabilities: Tensor) -> Tensor:
    """Return the indices of the texts to learn from. A threshold for all would drop the classes that are hard."""
    sureness, answers = probabilities.max(1)
    order = sureness.argsort(descending=True, stable=True)
    of_class = [order[answers[order] == label] for label in range(probabilities.shape[1])]
    return torch.cat([each[: int(_KEPT_SHARE * len(each))] for each in of_class])


def self_train(probe: Probe, vectors: Tensor, targets: Tensor, unlabelled: Tensor) -> None:
    """Fit the probe again and again, to the examples and to its own surest answers for the unlabelled texts.

    A text's answer is blended with those of its nearest texts, and sharpened. The classes are then half evened out,
    since a large one would otherwise grow in every round. A text that is unlike every example probably belongs to no
    class, and gets little weight. Nothing is learnt from a handful of texts for each class.
    """
    count = min(_NEIGHBOURS, len(unlabelled) // (_TEXTS_PER_NEIGHBOUR * targets.shape[1]))
    if not count:
        return
    neighbours = _nearest(unlabelled, count)
    likeness = (F.normalize(unlabelled) @ F.normalize(vectors).T).amax(1, keepdim=True).clamp(min=1e-3).square()
    weights = _PSEUDO_LABEL_WEIGHT * likeness / likeness.mean()
    for _ in range(_ROUNDS):
        own = probe.logits(unlabelled).softmax(1)
        answers = F.normalize(own.lerp(own[neighbours].mean(1), _NEIGHBOURS_SHARE).square(), p=1)
        answers = F.normalize(answers / (weights * answers).sum(0).sqrt().clamp(min=1e-9), p=1)
        kept = _surest_of_each_class(answers)
        probe.fit(torch.cat([vectors, unlabelled[kept]]), torch.cat([targets, (weights * answers)[kept]]))


def fit_head(
    teacher: Labeller, train: Sequence[Example], descriptions: dict[str, str], pool: Sequence[Example], seconds: float
) -> None:
    """Fit an embedder's head to the examples and the classes' names, and self-train on the text that time allows."""
    ends_at, names, encoder = time.monotonic() + seconds, teacher.names, _encoder_of(teacher)
    texts = {name: descriptions.get(name) or as_words(name) for name in names}
    seen = {name for example in train for name in example.labels}
    named = [name for name in names if name not in seen or any(map(str.isalpha, texts[name]))]  # a number says nothing
    examples = [*train, *(Example("--labels", texts[name], None, name) for name in named)]
    vectors, targets = _vectors_and_targets(teacher, examples)
    chunks = list[Tensor]()
    for start in range(0, min(len(pool), _MOST_TEXTS), _CHUNK):
        if not chunks or time.monotonic() < ends_at:
            chunks.append(_vectors_of(teacher, encoder.tokenize(pool[start : start + _CHUNK])))
    loss = teacher.task.loss
    probe = fitted_probe(loss, vectors, targets) if train else Probe(loss, vectors).fit(vectors, targets)
    if chunks:
        self_train(probe, vectors, targets, torch.cat(chunks))
    probe.store_in(teacher.model)


def save_teacher(teacher: Labeller, folder: Path) -> None:
    with model_directory(folder) as staged:
        teacher.model.save_pretrained(staged)
        teacher.tokenizer.save_pretrained(staged)


_HYPOTHESIS = "This text is about {}."


class ZeroShotTeacher(Labeller):
    """An NLI model as a classifier: a class is as likely as the text entails a sentence about it (Yin et al., 2019)."""

    def __init__(self, nli: Labeller, descriptions: dict[str, str]) -> None:
        vars(self).update(vars(nli))
        self.entailment, self.has_states = self.entailment_label(nli.names), False
        self.task, self.names = task_named(SINGLE_LABEL), list(descriptions)
        self.hints = Hints(SINGLE_LABEL, splitter=nli.hints.splitter, labels=self.names)
        self.hypotheses = [x if x.endswith(".") else _HYPOTHESIS.format(x) for x in descriptions.values()]

    @staticmethod
    def entailment_label(names: Sequence[str]) -> int | None:
        return next((i for i, name in enumerate(names) if name.lower().startswith("entail")), None)

    def text_for_key(self, example: Example) -> object:
        return example.text, self.hypotheses

    def _logits(self, examples: Sequence[Example]) -> list[Tensor]:
        pairs = [replace(example, pair=hypothesis) for example in examples for hypothesis in self.hypotheses]
        return list(torch.stack(self._through(self.model, pairs))[:, self.entailment].view(len(examples), -1))

    def _answers(self, inputs: Sequence[Input]) -> object:
        return self._logits([Example("", each.text, None, "") for each in inputs])


def load_teacher(source: Checkpoint, options: DistillOptions, device: torch.device) -> Labeller:
    """Open a classifier or a tagger. With `--labels` that are not its own, it must be an NLI model."""
    model, tokenizer, task = load_classifier(source)
    teacher = Labeller(model if source.is_onnx else model.to(device), tokenizer, task, options.truncate)
    descriptions = described_classes(options)
    if not descriptions or set(descriptions) <= set(teacher.names):
        return teacher
    if ZeroShotTeacher.entailment_label(teacher.names) is None:
        raise UsageError(
            f"{source} has the labels {teacher.names[:100]}, and cannot teach others; "
            "drop --labels, or take a sentence embedder or an NLI model as the teacher"
        )
    return ZeroShotTeacher(teacher, descriptions)
