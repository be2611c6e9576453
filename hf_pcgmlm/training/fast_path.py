"""Install the forward pass of `speed_up` for one call of a model, and then remove it."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator
from accelerate.utils.operations import ConvertOutputsToFp32
from transformers import PreTrainedModel

from ..model.base import PackedModel
from ..model.ops.internals import has_forward_hooks
from ..model.speed_up import FastForward, can_speed_up, is_fast, why_not_packed


def why_not_installable(model: PreTrainedModel) -> str | None:
    """Why `fast_path` must not be used on this model; None if it may."""
    if not can_speed_up(model):
        return f"the fast path does not support {type(model).__name__}"
    forward = model.forward
    while isinstance(getattr(forward, "__wrapped__", None), ConvertOutputsToFp32):
        forward = forward.__wrapped__.model_forward.__wrapped__  # inside accelerate's mixed-precision wrappers
    if not isinstance(forward, FastForward) and getattr(forward, "__func__", forward) is not type(model).forward:
        return "the model's forward method has been replaced"
    return "the model has a forward hook, which may need the logits" if has_forward_hooks(model) else None


def why_not_fast(model: PreTrainedModel) -> str | None:
    """Why this model's training steps cannot take the packed forward pass; None if they can."""
    if isinstance(model, PackedModel):
        return None
    return (None if is_fast(model) else why_not_installable(model)) or why_not_packed(model)


@contextmanager
def fast_path(model: PreTrainedModel, accelerator: Accelerator, padding_free: bool = False) -> Iterator[None]:
    """Run the model as `speed_up` would. This sets aside accelerate's wrapper, so it applies autocast itself."""
    previous = vars(model).get("forward")
    model.forward = FastForward(model, padding_free)
    try:
        with accelerator.autocast():
            yield
    finally:
        if previous is None:
            del model.forward
        else:
            model.forward = previous
