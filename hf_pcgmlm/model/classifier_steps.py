"""The packed forward pass for those of transformers' classifiers that we have no class for, such as RoBERTa's."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from .packed.inputs import Inputs, Limits, Request, lay_out
from .speed_up import FAMILIES, why_inputs_not_packed, why_not_packed


@contextmanager
def training_without_padding(model: PreTrainedModel) -> Iterator[None]:
    """Within this context, the encoder of a classifier from transformers skips padding in its training steps.

    Its hidden states are then zeros at the padding, which no classifier reads. Any other model is left as it is.
    """
    base = model.base_model
    is_known = type(model).__module__.startswith("transformers.") and model.config.model_type in FAMILIES
    if not is_known or getattr(base, "pooler", None) is not None or "forward" in vars(base):
        yield
        return
    names = list(inspect.signature(base.forward).parameters)

    def forward(*args: Any, **kwargs: Any) -> BaseModelOutput:
        arguments = dict(zip(names, args, strict=False)) | {k: v for k, v in kwargs.items() if k != "return_dict"}
        del base.forward  # so that it is not itself taken for a hook
        is_changed, base.forward = why_not_packed(model), forward
        if not base.training or is_changed or why_inputs_not_packed(arguments, padding_free=False):
            return type(base).forward(base, *args, **kwargs)
        inputs = Inputs.of(arguments)
        layout = lay_out(inputs, Limits.of(model.config), Request())
        return BaseModelOutput(FAMILIES[model.config.model_type].encode(base, inputs, layout, False, False).padded())

    base.forward = forward
    try:
        yield
    finally:
        del base.forward
