"""A model as a labeller of texts, which is how `distill` sees its teacher and its finished student; and its cache."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import PartialState
from accelerate.utils import gather_object
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.decoding import spread_over_parts
from pcgmlm_runtime.encoding import Input

from ...data.tokenizing.matching import old_pieces
from ...errors import UsageError, as_usage_error
from ...finetuning.models import NO_TOKEN, example_logits, outcomes_of, predictor_of
from ...finetuning.predictors import items_per_second
from ...migrations import migrated_labels
from ...model.backends import OnnxModel, TorchBackend
from ...model.heads import output_layer
from ...readers.documents import ReadCounts
from ...readers.labelled.examples import Example, text_of
from ...readers.labelled.layout import Hints
from ...tasks.base import Task
from ...tasks.sequence_classification import Regression
from ...training.devices import broadcast, cpu_has_bfloat16, has_native_bfloat16
from ...utils.atomic import replace_file
from .states import Outputs, WithStates, principal_axes

_LEAST_SPREAD = 1.0  # of a trained head's logits. A new head's have about half of that, or much less
_HAS_INT8_PRODUCT = torch.cpu.get_capabilities().get("avx512_vnni", False)
_BATCH_CHARACTERS_TIMES_WIDTH = 1_000_000  # so that a batch's activations stay in a CPU's cache
_MOST_ERROR = 0.01  # the mean squared error that a faster precision may cause, as a share of the outputs' variance


def _zero_if_missing(values: Tensor) -> Tensor:
    return values.masked_fill(values == NO_TOKEN, 0)


class Labeller:
    """A classifier or a tagger. A tagger's examples hold words."""

    embeds, has_states = False, True
    prompts: Sequence[str] = ("",)  # what an embedder's users put before a text
    axes: Tensor | None = None  # if set, the outputs have the hidden states along these

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, task: Task, truncate: bool) -> None:
        self.model, self.tokenizer, self.task, self.precision = model, tokenizer, task, "float32"
        self.predictor = predictor_of(model.eval(), tokenizer, task, truncate=truncate)
        # An old tagger's lexicon lists names from its training data, so its student's words are single characters.
        self.hints = Hints.of_model(self.predictor.settings, replace(self.predictor.splitter, lexicon=""))
        self.names, self.has_states = self.predictor.settings.labels, not isinstance(model, OnnxModel)

    @property
    def parameters(self) -> int:
        """An ONNX model counts as the encoder that it was exported from."""
        return sum(map(torch.numel, self.model.parameters())) or self.model.base_model.num_parameters()

    def as_input(self, example: Example) -> Example:
        """Split a raw text into words, for a tagger."""
        if not self.task.is_tagger or isinstance(text := example.text, list):
            return example
        spans = self.hints.splitter.split(text)
        return replace(example, text=[text[start:end] for start, end in spans], word_spans=spans, whole_text=text)

    def text_for_key(self, example: Example) -> object:
        """Return all of an example that decides its outputs."""
        reads_spaces = self.task.is_tagger and not self.predictor.settings.encodes_words_alone
        return example.as_input() if reads_spaces else (example.text, example.pair)

    def _through(self, model: nn.Module, examples: Sequence[Example]) -> list[Tensor]:
        """Return `example_logits` of this model or of a wrapper of it."""
        predictor = copy.copy(self.predictor)
        if not isinstance(model, OnnxModel):
            predictor.model = replace(predictor.model, backend=TorchBackend(model, self.tokenizer))
            if self.model.device.type == "cpu":
                characters = 1 + sum(len(text_of(each)) for each in examples) / max(1, len(examples))
                fitting = _BATCH_CHARACTERS_TIMES_WIDTH / (characters * self.model.config.hidden_size)
                predictor.batch_size = min(predictor.batch_size, math.ceil(fitting))
        if not predictor.splitter.lexicon:
            return list(example_logits(predictor, examples, Counter()))
        joined, sizes = zip(*map(self._in_known_words, examples), strict=True)
        outputs = zip(example_logits(predictor, joined, Counter()), sizes, strict=True)
        return [torch.from_numpy(spread_over_parts(each.numpy(), parts, self.names)) for each, parts in outputs]

    def _in_known_words(self, example: Example) -> tuple[Example, np.ndarray]:
        """Join an example's words by the lexicon. Also returns how many of them each new word has."""
        text, _, given = example.as_input()
        spans = np.array(given).reshape(-1, 2)
        bounds = np.append(np.flatnonzero(self.predictor.splitter.known_word_starts(text, spans)), len(spans))
        words = list(zip(spans[bounds[:-1], 0].tolist(), spans[bounds[1:] - 1, 1].tolist(), strict=True))
        return replace(example, word_spans=words, whole_text=text), np.diff(bounds)

    def with_states(self, examples: Sequence[Example], axes: Tensor | None) -> list[Outputs]:
        """Return outputs with the hidden states along these axes, or whole. A text in several chunks has none."""
        outputs, count = self._through(model := WithStates(self.model, axes), examples), len(self.names)
        if self.task.is_tagger:
            return [Outputs(each[:, :count], each[:, count:]) for each in outputs]
        groups = self.predictor.encode([each.as_input() for each in examples])
        ids = (tuple(own.tolist()) for _, group in groups for own in np.split(group.ids, group.offsets[1:-1]))
        return [Outputs(logits, model.of_sequence.get(own)) for logits, own in zip(outputs, ids, strict=True)]

    def _logits(self, examples: Sequence[Example]) -> list[Tensor]:
        return self._through(self.model, examples)

    def outputs(self, examples: Sequence[Example]) -> list[Outputs]:
        """Return each text's outputs. A word without a token gets zeros."""
        with torch.autocast(self.model.device.type, torch.bfloat16, self.precision == "bfloat16"):
            found = map(Outputs, self._logits(examples)) if self.axes is None else self.with_states(examples, self.axes)
            return [
                Outputs(_zero_if_missing(logits), None if states is None else _zero_if_missing(states).half())
                for logits, states in found
            ]

    def embedding_matrix(self) -> Tensor:
        if isinstance(self.model, OnnxModel):
            return self.model.embedding_matrix()
        with as_usage_error("the teacher has no embeddings to inherit, so give a --student", NotImplementedError):
            return self.model.get_input_embeddings().weight

    def token_vectors(self, tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """Return this model's embedding of each token of a tokenizer, or else the mean of those that spell it."""
        pieces = old_pieces(self.tokenizer, tokenizer)
        ids, starts = torch.tensor(list(chain(*pieces))), torch.tensor([0, *map(len, pieces[:-1])]).cumsum(0)
        return F.embedding_bag(ids, self.embedding_matrix().detach().cpu().float(), starts, mode="mean")

    def timed_outputs(self, examples: Sequence[Example]) -> tuple[list[Tensor], float]:
        """Return the logits, and the texts per second."""
        runs: list[list[Outputs]] = []
        speed = items_per_second(lambda some: runs.append(self.outputs(some)), examples)
        return [each.logits for each in runs[-1]], speed

    def prediction_speed(self, examples: Sequence[Example]) -> float:
        """Return the texts per second from raw text to answers, as `predict` gives them."""
        return items_per_second(self._answers, [each.as_input()._replace(words=None) for each in examples])

    def _answers(self, inputs: Sequence[Input]) -> object:
        return self.predictor.answers(inputs)

    def reduced_precisions(self) -> list[str]:
        device, found = self.model.device, []
        if cpu_has_bfloat16() if device.type == "cpu" else has_native_bfloat16(device):
            found.append("bfloat16")
        if device.type == "cpu" and not isinstance(self.model, OnnxModel):
            found.append("int8")
        return found

    def in_precision(self, precision: str, examples: Sequence[Example]) -> "Labeller":
        """Return this model in that precision, calibrated on the examples, or as it is if this machine cannot."""
        if precision in self.reduced_precisions():
            candidate = copy.copy(self)
            candidate.precision = precision
            with suppress(RuntimeError, AttributeError):  # this processor or this torch has no such kernel
                if precision == "int8":
                    shared = {id(parameter): parameter for parameter in self.model.parameters()}
                    candidate.model = copy.deepcopy(self.model, shared)
                    quantize(candidate.model)
                candidate.outputs(examples[:8])
                return candidate
        return self

    def fastest_precision(self, examples: Sequence[Example], cached: str | None) -> str:
        """Return the fastest precision that gives nearly the same outputs. One with `cached` labels is the fastest."""
        (exact, speed), best = self.timed_outputs(examples), self.precision
        for precision in self.reduced_precisions():
            candidate = self.in_precision(precision, examples)
            found, its_speed = candidate.timed_outputs(examples)
            one, other = torch.vstack(exact), torch.vstack(found)
            if (one - other).square().mean() < _MOST_ERROR * one.var(0).mean():
                if candidate.precision == cached:
                    return cached
                if its_speed > speed:
                    best, speed = candidate.precision, its_speed
        return best

    def outcomes(self, examples: Sequence[Example]) -> np.ndarray:
        names = self.task.with_unknown_labels(examples, self.names, ReadCounts())
        return outcomes_of(self.task, examples, self._logits(examples), names, Counter())

    def scores(self, outcomes: np.ndarray) -> dict[str, float]:
        return self.task.metrics(outcomes)

    def agreement(self, examples: Sequence[Example], teachers: Sequence[Tensor]) -> tuple[dict[str, float], list[str]]:
        """Return the task's metrics with the teacher's answers as the labels, and a warning if they are at chance."""
        labels = (self.task.label_of(each, self.names) for each in teachers)
        outcomes = self.outcomes([replace(each, label=label) for each, label in zip(examples, labels, strict=True)])
        if answer := self.only_answer(teachers):
            how: str | None = f"is measured only on texts to which the teacher gives the answer {answer}"
        else:
            how = self.task.why_not_learnt(outcomes, self.names)
        warning = f"against its teacher, the student {how}; give it a longer --budget, or text like the teacher's own"
        return self.task.metrics(outcomes), [warning] if how else []

    def only_answer(self, outputs: Sequence[Tensor]) -> str | None:
        """Return the answer that all these outputs give, if they all give the same."""
        if isinstance(self.task, Regression):  # its numbers differ from batch to batch by rounding
            stacked = torch.stack(list(outputs))
            if not torch.allclose(stacked, stacked[0], rtol=1e-4, atol=1e-6):
                return None
            return "of one vector" if self.embeds else f"{float(stacked[0]):.4g}"
        labels = [self.task.label_of(each, self.names) for each in outputs]
        answers = set(np.concatenate(labels).tolist() if self.task.is_tagger else map(str, labels))
        return answers.pop() if len(answers) == 1 else None

    def has_untrained_head(self, outputs: Sequence[Tensor]) -> bool:
        """Return whether the head is as new: its bias is zero, and its outputs hardly vary.

        A zero bias alone shows nothing, because a loss on the differences of scores, as a reranker has, never moves it.
        """
        if self.embeds or isinstance(self.model, OnnxModel):
            return False
        bias, spread = output_layer(self.model).bias, torch.vstack(list(outputs)).std(0).max()
        return bias is not None and not bias.any() and bool(spread < _LEAST_SPREAD)


class Int8Linear(nn.Module):
    """Scales each token by itself, and moves the first batch's outlier channels into the weights (SmoothQuant)."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = linear.weight.detach()
        self.packed: Any = None
        self.bias = self.weight.new_zeros(len(self.weight)) if linear.bias is None else linear.bias.detach()

    def _calibrate(self, x: Tensor) -> None:
        self.smoothing = (self.weight.abs().amax(0).clamp(min=1e-5) / x.abs().amax(0).clamp(min=0.1)).sqrt()
        weight = self.weight / self.smoothing
        self.steps = weight.abs().amax(1).clamp(min=1e-9) / 127
        if _HAS_INT8_PRODUCT:
            self.packed = (weight / self.steps[:, None]).round().to(torch.int8).T
            return
        with warnings.catch_warnings(action="ignore"):  # torch has deprecated this, and has no other for AVX2
            quantized = torch.quantize_per_channel(weight, self.steps, torch.zeros(len(weight)).long(), 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(quantized, None)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        if self.packed is None:
            self._calibrate(rows)
        rows = rows * self.smoothing
        scale = rows.abs().amax(1, keepdim=True).clamp(min=1e-9)
        if _HAS_INT8_PRODUCT:
            y = torch._int_mm(rows.mul_(127 / scale).round_().to(torch.int8), self.packed) * (self.steps / 127)
        else:
            y = torch.ops.quantized.linear_dynamic(rows.div_(scale), self.packed, True)
        return torch.addcmul(self.bias, y, scale, out=y).unflatten(0, x.shape[:-1])


def quantize(model: nn.Module) -> None:
    """Replace the linear layers inside a model's stack of layers. The embeddings and the head stay as they are."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for owner in [inner for stack in stacks for inner in stack.modules()]:
        for name, child in owner.named_children():
            if type(child) is nn.Linear:
                setattr(owner, name, Int8Linear(child))


_AXES, _STATES = "axes", ".states"  # the second follows a text's hash


class TeacherLabels:
    """A folder of files with each text's logits and states, named by its hash. The first process alone uses the folder.

    Outputs in a reduced precision are kept in a subfolder of its name, so that none is taken for a float32 one.
    """

    def __init__(self, teacher: Labeller, folder: Path) -> None:
        self.teacher, self.folder, self.processes = teacher, folder, PartialState()
        self._known, self._salt = self._read(), b""

    def _read(self) -> dict[str, Tensor]:
        known: dict[str, Tensor] = {}
        for path in sorted(self.folder.glob("*.safetensors")) if self.processes.is_main_process else ():
            with as_usage_error(f"{path} is damaged; delete it, and its texts are labelled again", SafetensorError):
                known |= load(path.read_bytes())
        return broadcast(migrated_labels(known, len(self.teacher.names), _STATES))

    def cached_precision(self) -> str | None:
        """Return the reduced precision in which an earlier run has labelled, if one has."""
        return broadcast(next((path.parent.name for path in sorted(self.folder.glob("*/*.safetensors"))), None))

    def switch_to(self, teacher: Labeller) -> None:
        """From here on, label with the same teacher in another precision. The float32 outputs so far stay in use."""
        self.teacher = teacher
        if teacher.precision != "float32":
            self.folder /= teacher.precision
            self._known = self._read() | self._known

    def include_states(self, sample: Sequence[Example]) -> None:
        """Have the teacher add its hidden states. The axes are part of each text's hash, so that no run mixes two."""
        if _AXES not in self._known:
            found = [each.states for each in self.teacher.with_states(sample, None) if each.states is not None]
            if not found:  # all texts are read in several chunks
                return
            states = torch.vstack(found)
            self._store({_AXES: broadcast(principal_axes(states[states[:, 0] != NO_TOKEN]))})
        self.teacher.axes = self._known[_AXES]
        self._salt = blake2b(self._known[_AXES].numpy().tobytes()).digest()

    def _key(self, example: Example) -> str:
        content = ascii(self.teacher.text_for_key(example)).encode()
        return blake2b(content, digest_size=12, key=self._salt).hexdigest()

    def _store(self, found: dict[str, Tensor]) -> None:
        if not all(map(torch.all, map(torch.isfinite, found.values()))):
            raise UsageError("the teacher's outputs are not finite, so its weights are damaged")
        self._known |= found
        if self.processes.is_main_process:
            advice = "; free some space, or choose another --cache_dir"
            replace_file(self.folder / f"{next(iter(found))}.safetensors", save(found), advice)

    def has(self, examples: Sequence[Example]) -> bool:
        return all(self._key(example) in self._known for example in examples)

    def __call__(self, examples: Sequence[Example]) -> list[Outputs]:
        """Return the teacher's outputs. Every process must call this, and labels its share of the new texts."""
        keys = list(map(self._key, examples))
        if new := [*{key: each for key, each in zip(keys, examples, strict=True) if key not in self._known}.items()]:
            own = dict(new[self.processes.process_index :: self.processes.num_processes])
            tensors = []
            for key, outputs in zip(own, self.teacher.outputs(list(own.values())) if own else [], strict=True):
                tensors.append((key, outputs.logits.clone()))
                if outputs.states is not None:
                    tensors.append((key + _STATES, outputs.states.clone()))
            self._store(dict(gather_object(tensors)))
        return [Outputs(self._known[key], self._known.get(key + _STATES)) for key in keys]

    def logits(self, examples: Sequence[Example]) -> list[Tensor]:
        return [each.logits for each in self(examples)]
