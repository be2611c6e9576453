"""Hands `compute_metrics` predicted token ids where those suffice, and logits where it was written for logits.

The logits of a validation set rarely fit in memory: 1,000 sequences of 512 tokens take 62 GB with BERT's vocabulary.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor
from transformers import EvalPrediction, Trainer
from transformers.trainer_utils import EvalLoopOutput

from ..errors import UsageError
from ..utils.attributes import replaced
from .distributed import max_over_ranks

_SHAPE_ERRORS = (ValueError, IndexError, TypeError, RuntimeError, AssertionError)
_FOR_LOGITS = {"argmax", "argsort", "argpartition", "topk", "softmax", "log_softmax", "logsumexp"}
_FOR_IDS = {"ndim", "shape", "bincount", "unique"}  # the function handles both kinds of input, or counts ids


class PredictedIds(np.ndarray):
    """The argmax of logits over the vocabulary. Asking for that argmax again returns the same ids."""

    answered: list[bool]  # shared by an array and its slices; not empty once one of them has stood in for logits

    def __array_finalize__(self, source: object) -> None:
        self.answered = getattr(source, "answered", [])

    def argmax(self, axis: int | None = None, out: None = None, *, keepdims: bool = False) -> np.ndarray:  # type: ignore[override]
        if axis not in (-1, self.ndim) or keepdims:
            raise UsageError(
                "these predictions are token ids, not logits; to get logits, give the trainer "
                "preprocess_logits_for_metrics=lambda logits, labels: logits"
            )
        self.answered.append(True)
        return np.maximum(np.asarray(self), 0)  # Trainer pads logits with -100, whose argmax is 0

    # What NumPy computes from the ids is an ordinary array.

    def __array_wrap__(self, array: np.ndarray, context: object = None, return_scalar: bool = False) -> Any:
        return array.view(np.ndarray)[()]

    def __array_function__(self, function: Any, *arguments: Any) -> Any:
        result = super().__array_function__(function, *arguments)
        return np.asarray(result) if isinstance(result, PredictedIds) and function is not np.reshape else result


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _seems_written_for_logits(function: Callable[..., object], answered: bool) -> bool:
    """`np.asarray` and `torch.tensor` turn `PredictedIds` into plain ids, so the function's code is the only sign."""
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    names = _names_in(code) if code else set()
    return bool((names & _FOR_LOGITS) - ({"argmax"} if answered else set())) and not names & _FOR_IDS


class MetricsAdapter:
    """Runs `Trainer`'s evaluation loop on ids, and again on logits if `compute_metrics` turns out to need them."""

    def __init__(self) -> None:
        self.returned: set[str] = set()  # the names of the metrics that the function returned last
        self._function: Callable[..., Mapping[str, float]] | None = None
        self._needs_logits: bool | None = None  # None until the function has run

    def run(self, trainer: Trainer, loop: Callable[[], EvalLoopOutput]) -> EvalLoopOutput:
        function, self.returned = trainer.compute_metrics, set()
        if function != self._function:
            self._function, self._needs_logits = function, None
        if self._needs_logits or trainer.preprocess_logits_for_metrics or trainer.args.batch_eval_metrics:
            return self._on_logits(trainer, loop)
        self._failed = self._doubtful = False
        output = self._on_ids(trainer, loop)
        if function is None or self._needs_logits is False:
            return output
        self._needs_logits = False
        if max_over_ranks(self._failed):
            output, self._needs_logits = self._on_logits(trainer, loop), True
        elif max_over_ranks(self._doubtful):
            with suppress(*_SHAPE_ERRORS):
                output, self._needs_logits = self._on_logits(trainer, loop), True
        return output

    def _call(self, prediction: EvalPrediction, **options: bool) -> Mapping[str, float]:
        assert self._function is not None
        metrics = self._function(prediction, **options)
        self.returned = set(metrics or ())
        return metrics

    def _on_logits(self, trainer: Trainer, loop: Callable[[], EvalLoopOutput]) -> EvalLoopOutput:
        with replaced(trainer, compute_metrics=self._function and self._call):
            return loop()

    def _on_ids(self, trainer: Trainer, loop: Callable[[], EvalLoopOutput]) -> EvalLoopOutput:
        reduced: list[bool] = []  # a classifier's logits are small, and are passed on as they are
        answered: list[bool] = []

        def to_ids(outputs: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor | tuple[Tensor, ...]:
            logits = outputs[0] if isinstance(outputs, tuple) else outputs
            reduced[:] = [True] if logits.ndim == 3 else []
            return logits.argmax(-1) if reduced else logits

        def marked(ids: Any) -> Any:
            if isinstance(ids, list):  # with `eval_do_concat_batches=False`
                return list(map(marked, ids))
            if reduced and isinstance(ids, np.ndarray):
                ids = ids.view(PredictedIds)
                ids.answered = answered
            return ids

        def compute_metrics(given: EvalPrediction) -> Mapping[str, float]:
            prediction = EvalPrediction(marked(given.predictions), given.label_ids, given.inputs, given.losses)
            try:
                metrics = self._call(prediction)
            except _SHAPE_ERRORS:
                if self._needs_logits is False:
                    raise
                self._failed = True
                return {}
            self._doubtful = bool(reduced) and _seems_written_for_logits(self._function or print, bool(answered))
            return metrics

        with replaced(
            trainer, preprocess_logits_for_metrics=to_ids, compute_metrics=self._function and compute_metrics
        ):
            output = loop()
        return output._replace(predictions=marked(output.predictions))
