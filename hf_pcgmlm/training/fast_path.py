"""Whether a trainer's steps take the forward pass of `speed_up`, which is installed for one call at a time."""

import logging
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from accelerate import Accelerator
from accelerate.utils import convert_to_fp32
from accelerate.utils.operations import ConvertOutputsToFp32
from torch import nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainingArguments
from transformers.loss.loss_utils import ForMaskedLMLoss

from ..errors import UsageError
from ..model.base import PackedModel
from ..model.ops.internals import has_forward_hooks, uses_flash_attention
from ..model.speed_up import (
    FastForward,
    can_speed_up,
    fast_path,
    is_fast,
    why_head_changed,
    why_inputs_not_packed,
    why_not_packed,
)
from ..utils.process import replaced
from .objectives import Batch, base_model_of

logger = logging.getLogger(__name__)


def why_loss_may_differ(model: PreTrainedModel, ignore_hooks: bool = False) -> str | None:
    """Return what may make the model's loss differ from that of the library that defines it, or None."""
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


def _why_not_installable(model: PreTrainedModel) -> str | None:
    if not can_speed_up(model):
        return f"the fast path does not support {type(model).__name__}"
    return why_loss_may_differ(model) or why_head_changed(model)


class _PaddingFreeForward(FastForward):
    """Keeps the sequences of a padding-free batch apart, and returns logits as the model's own forward pass does."""

    def __init__(self, model: PreTrainedModel, accelerator: Accelerator) -> None:
        super().__init__(model, padding_free=True)
        self.accelerator = accelerator

    def __call__(self, *args: object, **kwargs: Any) -> Any:
        with self.accelerator.autocast():
            return convert_to_fp32(super().__call__(*args, **{"skip_logits": False, **kwargs}))


class FastPath(TrainerCallback):
    """Decides on the fast path for one trainer. It logs the decision when training begins, and when that changes."""

    def __init__(self, trainer: Trainer, enabled: bool) -> None:
        self.trainer, self.enabled = trainer, enabled
        self._unwrapped: tuple[nn.Module, PreTrainedModel] | None = None
        self.step_is_overridden = False  # then only a step can show whether it reaches the fast path
        self.is_on: bool | None = None  # None before training
        self._was_taken = self._was_separated = self._logs = False
        self._logged: set[str | None] = set()
        reason = self.must_separate and self._why_not_packed()
        if reason or (self.must_separate and self.model.config.model_type not in ("bert", "modernbert")):
            raise UsageError(
                "padding_free needs a BERT or ModernBERT on the fast path, or flash attention; others mix the texts "
                f"up. Here {reason or f'the model is a {type(self.model).__name__}'}, so set padding_free=False"
            )

    @property
    def model(self) -> PreTrainedModel:
        """The trainer's model without its wrappers. Finding it takes half a millisecond, and each step asks often."""
        if self._unwrapped is None or self._unwrapped[0] is not self.trainer.model:
            self._unwrapped = self.trainer.model, base_model_of(self.trainer.model)
        return self._unwrapped[1]

    @property
    def must_separate(self) -> bool:
        """Whether the model's own forward pass would let the sequences of a batch attend to each other."""
        padding_free = getattr(self.trainer.data_collator, "padding_free", False)
        return padding_free and not isinstance(self.model, PackedModel) and not uses_flash_attention(self.model)

    @property
    def installs(self) -> bool:
        """Whether the model needs the fast forward pass installed, and allows it."""
        return self.must_separate or (self.enabled and not is_fast(self.model) and not _why_not_installable(self.model))

    def _why_not_packed(self) -> str | None:
        if is_fast(model := self.model):
            return why_not_packed(model)
        return (_why_not_installable(model) or why_not_packed(model)) if self.enabled else "speed_up is False"

    def why_off(self, bypassed: bool = False) -> str | None:
        """Return why steps are slow, or None. `bypassed` means that a step calls the model without `compute_loss`."""
        if isinstance(self.model, PackedModel):
            return None
        if reason := self._why_not_packed():
            return reason
        if self.trainer.compute_loss_func:
            return "compute_loss_func needs the logits of every position"
        if bypassed and not is_fast(self.model):
            return "an overridden compute_loss or training_step calls the model itself, or asks for its outputs"
        return None

    def run(self, model: nn.Module, inputs: Batch, extra: dict[str, object], install: bool) -> Any:
        """Call the model. Installing the fast forward pass sets accelerate's wrapper aside, and with it autocast."""
        reason, self._was_taken = self.why_off(), True
        if not reason and not isinstance(self.model, PackedModel):
            reason = why_inputs_not_packed({k: v for k, v in inputs.items() if k != "labels"}, self.must_separate)
        self._note(reason)
        if not install:
            return model(**inputs | extra)
        with (
            fast_path(self.model, self.must_separate),
            self.trainer.accelerator.autocast(),
        ):
            return model(**inputs | extra)

    def separating(self) -> AbstractContextManager[None]:
        """Within this context, every call of the model keeps the sequences of a padding-free batch apart."""
        self._was_separated = True
        if not self.must_separate:
            return nullcontext()
        return replaced(self.model, forward=_PaddingFreeForward(self.model, self.trainer.accelerator))

    def check_separated(self) -> None:
        """Refuse a user's step that has run the model outside `separating` since the last check."""
        if self.must_separate and not self._was_separated:
            raise UsageError(
                "with padding_free, your own step must call the model inside `with self.compute_loss_context_manager()`"
            )
        self._was_separated = False

    def _note(self, reason: str | None) -> None:
        self.is_on = reason is None
        if self._logs and reason not in self._logged:
            self._logged.add(reason)
            with tqdm.external_write_mode(file=sys.stderr):
                logger.warning("The fast path is %s.", f"off: {reason}" if reason else "on")  # visible by default

    def on_train_begin(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self._logs = args.process_index == 0 and args.get_process_log_level() <= logging.WARNING
        self.is_on, self._logged, self._was_separated = None, set(), False
        if not self.step_is_overridden:
            self._note(self.why_off())

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        if not self._was_taken:
            self._note(self.why_off(bypassed=True))
            self.check_separated()
        self._was_taken = False
