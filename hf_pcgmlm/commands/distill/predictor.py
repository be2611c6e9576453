"""A teacher or a student at work: its outputs, its scores and its speed."""

import copy
import time
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ...data.labelled.examples import Example
from ...data.reading.documents import ReadCounts
from ...masking.recipe import IGNORE
from ...model.io.lengths import reading_length
from ...model.io.onnx_runtime import OnnxModel
from ...model.ops.int8 import quantize
from ...model.output_scale import output_layer
from ...tasks.base import ExampleEncoder, Task, stored_labels
from ...tasks.decoding import spread_over_parts
from ...tasks.regression import Regression
from ...training.classifier import sequence_logits
from ...utils.devices import cpu_has_bfloat16, has_native_bfloat16
from ..finetune.data import saved_hints
from .states import WithStates, principal_axes
from .text import text_of

_BATCH_SIZE = 32
_LEAST_SPREAD = 1.0  # of a trained head's logits. A new head's have about half of that, or much less
_MOST_ERROR = 0.01  # the mean squared error that a faster precision may cause, as a share of the outputs' variance


class Predictor:
    """A classifier or a tagger. A tagger's examples hold words."""

    embeds = False
    axes: Tensor | None = None  # of the hidden states that follow a teacher's logits

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, task: Task, truncate: bool) -> None:
        self.model, self.tokenizer, self.task, self.precision = model, tokenizer, task, "float32"
        self.names, self.hints = stored_labels(model.config), saved_hints(model.config, task, tokenizer)
        # An old tagger's lexicon lists names from its training data, so its student's words are single characters.
        self._own_splitter, splitter = self.hints.splitter, replace(self.hints.splitter, lexicon="")
        self.hints = replace(self.hints, splitter=splitter)
        length = reading_length(model.config, task.is_tagger)
        self.encoder = ExampleEncoder(self.names, tokenizer, length, truncate, Counter(), self._own_splitter)
        self._forward = partial(sequence_logits, tokenizer=tokenizer, size=_BATCH_SIZE)

    @property
    def parameters(self) -> int:
        """An ONNX model counts as the encoder that it was exported from."""
        return sum(map(torch.numel, self.model.parameters())) or self.model.base_model.num_parameters()

    def as_input(self, example: Example) -> Example:
        """Split a raw text into words, for a tagger."""
        if not self.task.is_tagger or isinstance(text := example.text, list):
            return example
        return replace(example, text=[text[start:end] for start, end in self.hints.splitter.split(text)])

    def _through(self, model: nn.Module, examples: Sequence[Example]) -> list[Tensor]:
        if not self._own_splitter.lexicon:
            return self._on_own_words(model, examples)
        groups = [self._own_splitter.group(each.text) for each in examples]
        joined = [replace(each, text=list(map("".join, words))) for each, words in zip(examples, groups, strict=True)]
        outputs = zip(self._on_own_words(model, joined), groups, strict=True)
        return [
            torch.from_numpy(spread_over_parts(x.numpy(), list(map(len, words)), self.names)) for x, words in outputs
        ]

    def _on_own_words(self, model: nn.Module, examples: Sequence[Example]) -> list[Tensor]:
        sequences = self.task.encode_unlabelled(examples, self.encoder)
        outputs = list(self._forward(model, data=sequences))
        for i, sequence in enumerate(sequences) if self.task.is_tagger else ():
            words, by_word = torch.tensor(sequence["labels"]), torch.zeros(len(examples[i].text), outputs[i].shape[1])
            outputs[i] = by_word.index_copy(0, words[words != IGNORE], outputs[i][words != IGNORE])
        return outputs

    def _outputs(self, examples: Sequence[Example]) -> list[Tensor]:
        if self.axes is None:
            return self._through(self.model, examples)
        return [each.half() for each in self._through(WithStates(self.model, self.axes), examples)]  # to save memory

    @property
    def teaches_states(self) -> bool:
        return self.task.is_tagger and not isinstance(self.model, OnnxModel)

    def find_axes(self, examples: Sequence[Example]) -> Tensor:
        return principal_axes(torch.vstack(self._through(WithStates(self.model, None), examples))[:, len(self.names) :])

    def logits(self, outputs: Tensor) -> Tensor:
        """Return outputs without the hidden states that may follow the logits."""
        return outputs[..., : len(self.names)].float() if self.task.is_tagger else outputs

    def outputs(self, examples: Sequence[Example]) -> list[Tensor]:
        """Return each text's logits, or those of each of its words. A word without a token gets zeros."""
        with torch.autocast(self.model.device.type, torch.bfloat16, self.precision == "bfloat16"):
            return self._outputs(examples)

    def timed_outputs(self, examples: Sequence[Example]) -> tuple[list[Tensor], float]:
        """Also return the texts per second."""
        self.outputs(examples[:8])  # loads the kernels
        start = time.perf_counter()
        return self.outputs(examples), len(examples) / (time.perf_counter() - start)

    def prediction_speed(self, examples: Sequence[Example]) -> float:
        """Return the texts per second from raw text to answers, as `predict` gives them."""
        texts = [replace(each, text=text_of(each)) if self.task.is_tagger else each for each in examples]
        for some in (texts[:8], texts):  # the first is a warm-up
            start = time.perf_counter()
            deque(self._answers(some), maxlen=0)
        return len(texts) / (time.perf_counter() - start)

    def _answers(self, texts: Sequence[Example]) -> Sequence[object]:
        return self.task.predict(texts, self.encoder, lambda data: self._forward(self.model, data=data))

    def _reduced_precisions(self) -> list[str]:
        device, found = self.model.device, []
        if cpu_has_bfloat16() if device.type == "cpu" else has_native_bfloat16(device):
            found.append("bfloat16")
        if device.type == "cpu" and not isinstance(self.model, OnnxModel):
            found.append("int8")
        return found

    def in_precision(self, precision: str, examples: Sequence[Example]) -> "Predictor":
        """Return this model in that precision, calibrated on the examples, or as it is if this machine cannot."""
        if precision in self._reduced_precisions():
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
        for precision in self._reduced_precisions():
            candidate = self.in_precision(precision, examples)
            found, its_speed = candidate.timed_outputs(examples)
            one, other = (self.logits(torch.vstack(each)) for each in (exact, found))
            if (one - other).square().mean() < _MOST_ERROR * one.var(0).mean():
                if candidate.precision == cached:
                    return cached
                if its_speed > speed:
                    best, speed = candidate.precision, its_speed
        return best

    def outcomes(self, examples: Sequence[Example]) -> np.ndarray:
        names = self.task.with_unknown_labels(examples, self.names, ReadCounts())
        encoder = replace(self.encoder, names=names)
        if self._own_splitter.lexicon:
            labels = [{"labels": encoder.label_ids(each)} for each in examples]
            return self.task.outcomes(self._through(self.model, examples), labels, names)
        sequences = self.task.encode(examples, encoder)
        return self.task.outcomes(self._forward(self.model, data=sequences), sequences, names)

    def scores(self, examples: Sequence[Example]) -> dict[str, float]:
        return self.task.metrics(self.outcomes(examples))

    def agreement(self, examples: Sequence[Example], teachers: Sequence[Tensor]) -> tuple[dict[str, float], list[str]]:
        """Return the task's metrics with the teacher's answers as the labels, and a warning if they are at chance."""
        labels = (self.task.label_of(self.logits(each), self.names) for each in teachers)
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
        labels = [self.task.label_of(self.logits(each), self.names) for each in outputs]
        answers = set(np.concatenate(labels).tolist() if self.task.is_tagger else map(str, labels))
        return answers.pop() if len(answers) == 1 else None

    def has_untrained_head(self, outputs: Sequence[Tensor]) -> bool:
        """Return whether the head is as new: its bias is zero, and its outputs hardly vary.

        A zero bias alone shows nothing, because a loss on the differences of scores, as a reranker has, never moves it.
        """
        if self.embeds or isinstance(self.model, OnnxModel):
            return False
        bias, spread = output_layer(self.model).bias, self.logits(torch.vstack(list(outputs))).std(0).max()
        return bias is not None and not bias.any() and bool(spread < _LEAST_SPREAD)
