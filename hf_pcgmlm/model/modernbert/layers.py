"""ModernBERT's layers under stock's tensor names, on packed (N, D) tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops.attention import attend
from ..ops.dropout import drop
from ..ops.linear import project
from ..packed.encoder import Encoded, Encoding, look_up, run_layers
from ..packed.inputs import Inputs
from ..packed.layout import Layout

Turns = dict[str, tuple[Tensor, Tensor]]  # by the kind of layer, each token's cosines and signed sines: (N, 1, size)


def head_size(config: Any) -> int:
    return config.hidden_size // config.num_attention_heads


def window_of(config: Any, kind: str) -> int | None:
    return config.local_attention // 2 if kind == "sliding_attention" else None


def frequencies(config: Any, kind: str, device: torch.device | None = None) -> Tensor:
    """In float32 whatever the weights are in, as stock has them."""
    steps = torch.arange(0, head_size(config), 2, dtype=torch.float32, device=device)
    return 1.0 / config.rope_parameters[kind]["rope_theta"] ** (steps / head_size(config))


def rotary_turns(config: Any, inputs: Inputs, layout: Layout, dtype: torch.dtype) -> Turns:
    positions = inputs.positions()
    turns = {}
    for kind in set(config.layer_types):
        angles = positions[..., None].float() * frequencies(config, kind, inputs.device)
        cos, sin = angles.cos(), angles.sin()
        both = torch.cat([cos, cos, -sin, sin], -1).to(dtype).expand(*inputs.shape, -1)
        turns[kind] = layout.pack(both)[:, None].chunk(2, -1)
    return turns  # type: ignore[return-value]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i of a head and channel i + size / 2 are one complex number."""
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin).to(x.dtype)


def norm(config: Any) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.norm_eps, bias=config.norm_bias)


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.norm = norm(config)
        self.drop = nn.Dropout(config.embedding_dropout)

    def forward(self, inputs: Inputs, layout: Layout, sparse: bool) -> Tensor:
        return drop(self.drop, self.norm(look_up(self.tok_embeddings, inputs, layout, sparse)))


class Attention(nn.Module):
    def __init__(self, config: Any, kind: str) -> None:
        super().__init__()
        self.heads, self.kind = config.num_attention_heads, kind
        self.window = window_of(config, kind)
        self.Wqkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=config.attention_bias)
        self.Wo = nn.Linear(config.hidden_size, config.hidden_size, bias=config.attention_bias)
        self.drop = nn.Dropout(config.attention_dropout)
        self.out_drop = nn.Dropout(config.attention_dropout)

    def forward(
        self, hidden: Tensor, layout: Layout, prune: bool, weigh: bool, turns: Turns
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = project(self.Wqkv, hidden).unflatten(-1, (3, self.heads, -1)).unbind(1)
        query = _rotate(*(layout.asking(x, prune) for x in (query, *turns[self.kind])))
        key = _rotate(key, *turns[self.kind])
        context, weights = attend(query, key, value, layout, self.drop, prune=prune, weigh=weigh, window=self.window)
        return drop(self.out_drop, project(self.Wo, context)), weights


class GatedMLP(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.Wi = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=config.mlp_bias)
        self.act = ACT2FN[config.hidden_activation]
        self.drop = nn.Dropout(config.mlp_dropout)
        self.Wo = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)

    def forward(self, hidden: Tensor) -> Tensor:
        inner, gate = project(self.Wi, hidden).chunk(2, -1)
        return project(self.Wo, drop(self.drop, self.act(inner.contiguous()) * gate))  # strided, GELU is slow


class PCGModernBertLayer(GradientCheckpointingLayer):
    def __init__(self, config: Any, depth: int) -> None:
        super().__init__()
        self.attn_norm = norm(config) if depth else nn.Identity()  # the embeddings end in one
        self.attn = Attention(config, config.layer_types[depth])
        self.mlp_norm = norm(config)
        self.mlp = GatedMLP(config)

    def forward(
        self, hidden: Tensor, layout: Layout, prune: bool, weigh: bool, turns: Turns
    ) -> tuple[Tensor, Tensor | None]:
        context, weights = self.attn(self.attn_norm(hidden), layout, prune, weigh, turns)
        hidden = (layout.only_wanted(hidden) if prune else hidden) + context
        return hidden + self.mlp(self.mlp_norm(hidden)), weights


class ModernBertEncoding(Encoding):
    embeddings: Embeddings
    layers: nn.ModuleList
    final_norm: nn.Module
    tables = {"input_ids": "vocab_size"}

    def _run(self, inputs: Inputs, layout: Layout, states: bool, weights: bool, sparse: bool) -> Encoded:
        hidden = self.embeddings(inputs, layout, sparse)
        turns = rotary_turns(self.config, inputs, layout, torch.promote_types(hidden.dtype, torch.float32))
        return run_layers(self.layers, hidden, layout, states, weights, turns, last=self.final_norm)


class Head(nn.Module):
    """LN(GELU(W h)), before the decoder or a classifier."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, bias=config.classifier_bias)
        self.act = ACT2FN[config.classifier_activation]
        self.norm = norm(config)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.act(project(self.dense, hidden)))
