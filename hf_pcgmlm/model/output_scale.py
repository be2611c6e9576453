"""Regression at any scale: the head learns standardized values, and the model gives values in the user's units."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

_HEAD_DEVIATION = 0.02


def output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the linear layer that gives a classifier's logits."""
    encoder = set(model.base_model.modules())
    return [each for each in model.modules() if isinstance(each, nn.Linear) and each not in encoder][-1]


@contextmanager
def standardized_head(model: PreTrainedModel, mean: float, scale: float) -> Iterator[None]:
    """Within this context, the output layer's parameters are those for labels of mean 0 and deviation 1.

    The model's outputs, its checkpoints and its parameters afterwards are in the user's units. `scale` is a power of
    two and the bias stays `mean`, so converting the parameters loses no bit, and a resume is exact.
    """
    layer = output_layer(model)

    def to_users_units(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
        state[f"{prefix}weight"], state[f"{prefix}bias"] = (
            state[f"{prefix}weight"] * scale,
            state[f"{prefix}bias"] + mean,
        )

    def from_users_units(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
        state[f"{prefix}weight"], state[f"{prefix}bias"] = state[f"{prefix}weight"] / scale, state[f"{prefix}bias"] * 0

    weight = layer.weight.data  # a head that was trained in other units keeps its direction
    weight.mul_(_HEAD_DEVIATION / weight.square().mean().sqrt().clamp(min=torch.finfo(weight.dtype).tiny))
    layer.bias.requires_grad_(False).zero_()
    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_hook(lambda _, __, output: output.float() * scale + mean))
        hooks.enter_context(layer.register_state_dict_post_hook(to_users_units))
        hooks.enter_context(layer.register_load_state_dict_pre_hook(from_users_units))
        yield
    with torch.no_grad():
        layer.weight.mul_(scale)
        layer.bias.add_(mean).requires_grad_(True)
