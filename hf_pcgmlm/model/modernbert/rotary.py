"""The angles of rotary position embeddings."""

import torch
from torch import Tensor
from transformers import ModernBertConfig

from ..packed.inputs import Inputs
from ..packed.layout import Layout


def head_size(config: ModernBertConfig) -> int:
    return config.hidden_size // config.num_attention_heads


def frequencies(config: ModernBertConfig, layer_type: str, device: torch.device | None = None) -> Tensor:
    """The rotary frequencies. As in transformers, they are float32 whatever the type of the weights."""
    steps = torch.arange(0, head_size(config), 2, dtype=torch.float32, device=device)
    return 1.0 / config.rope_parameters[layer_type]["rope_theta"] ** (steps / head_size(config))


def angles_of(
    config: ModernBertConfig, layer_type: str, inputs: Inputs, layout: Layout, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the cosines and the sines for the layers of one type, each as (N, head size / 2)."""
    angles = inputs.positions()[..., None].float() * frequencies(config, layer_type, inputs.device)
    dtype = torch.promote_types(like.dtype, torch.float32)
    cos, sin = (layout.pack(x.to(dtype).expand(*inputs.shape, -1)) for x in (angles.cos(), angles.sin()))
    return cos, sin
