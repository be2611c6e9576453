"""Install the forward pass of `speed_up` for one call of a model, and tell the user whether steps take it."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from accelerate.utils.operations import ConvertOutputsToFp32
from tqdm.auto import tqdm
from transformers import PreTrainedModel, TrainerCallback, TrainingArguments
from transformers.loss.loss_utils import ForMaskedLMLoss

from ..model.base import PackedModel
from ..model.ops.internals import has_forward_hooks
from ..model.speed_up import FastForward, can_speed_up, is_fast, why_head_changed, why_not_packed
from ..utils.attributes import replaced

logger = logging.getLogger(__name__)


def why_loss_may_differ(model: PreTrainedModel, ignore_hooks: bool = False) -> str | None:
    """What may make the model's loss differ from that of the library that defines it; None if nothing does."""
    if not type(model).forward.__module__.startswith(("transformers.", "hf_pcgmlm.")):
        return f"{type(model).__name__} has a forward method of its own"
    forward = model.forward
    while isinstance(getattr(forward, "__wrapped__", None), ConvertOutputsToFp32):
        forward = forward.__wrapped__.model_forward.__wrapped__  # inside accelerate's mixed-precision wrappers
    if not isinstance(forward, FastForward) and getattr(forward, "__func__", forward) is not type(model).forward:
        return "the model's forward method has been replaced"
    if getattr(model, "loss_type", None) == "ForMaskedLM" and model.loss_function is not ForMaskedLMLoss:
        return "the model's loss_function has been replaced"
    if has_forward_hooks(model) and not ignore_hooks:
        return "the model has a forward hook, which may need the logits"
    return None


def why_not_installable(model: PreTrainedModel) -> str | None:
    """Why `fast_path` must not be used on this model; None if it may."""
    if not can_speed_up(model):
        return f"the fast path does not support {type(model).__name__}"
    return why_loss_may_differ(model) or why_head_changed(model)


def why_not_fast(model: PreTrainedModel) -> str | None:
    """Why this model's training steps cannot take the packed forward pass; None if they can."""
    if isinstance(model, PackedModel):
        return None
    return (None if is_fast(model) else why_not_installable(model)) or why_not_packed(model)


@contextmanager
def fast_path(model: PreTrainedModel, accelerator: Accelerator, padding_free: bool = False) -> Iterator[None]:
    """Run the model as `speed_up` would. This sets aside accelerate's wrapper, so it applies autocast itself."""
    with replaced(model, forward=FastForward(model, padding_free)), accelerator.autocast():
        yield


class _PaddingFreeForward(FastForward):
    def __init__(self, model: PreTrainedModel, accelerator: Accelerator) -> None:
        super().__init__(model, padding_free=True)
        self.accelerator = accelerator

    def __call__(self, *args: object, **kwargs: Any) -> Any:
        with self.accelerator.autocast():
            return convert_to_fp32(super().__call__(*args, **{"skip_logits": False, **kwargs}))


def separating_sequences(model: PreTrainedModel, accelerator: Accelerator) -> AbstractContextManager[None]:
    """Keep the sequences of a padding-free batch apart in every call of the model, and still return its logits."""
    return replaced(model, forward=_PaddingFreeForward(model, accelerator))


class FastPathLog(TrainerCallback):
    """Logs whether the fast path is on when training begins, and again only if that changes."""

    def __init__(self, expected: Callable[[], str | None]) -> None:
        self.expected = expected  # returns why the fast path will be off, or None
        self.deferred = False  # only the first step can show what a subclass's methods do
        self.is_on: bool | None = None  # None before training
        self._logged: set[str | None] = set()
        self._enabled = False

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self._enabled = args.process_index == 0 and args.get_process_log_level() <= logging.WARNING
        self.is_on, self._logged = None, set()
        if not self.deferred:
            self.note(self.expected())

    def note(self, reason: str | None) -> None:
        self.is_on = reason is None
        if self._enabled and reason not in self._logged:
            self._logged.add(reason)
            with tqdm.external_write_mode(file=sys.stderr):
                logger.warning("The fast path is %s.", f"off: {reason}" if reason else "on")  # visible by default
