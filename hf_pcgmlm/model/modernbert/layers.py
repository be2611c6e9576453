"""ModernBERT on packed (N, D) tokens. Each block is a function of a module, and then our module with that `forward`.

The modules have the attribute names of transformers' ModernBERT, so the functions run its modules too.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, ModernBertConfig, PreTrainedModel
from transformers.activations import ACT2FN

from ..layout import Layout
from ..ops.attention import Attending
from ..ops.choice import TorchOps, ops_for
from ..packed import Encoded, Inputs, LayerOutput, embed_tokens, run_block, run_layers


def norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.norm_eps, bias=config.norm_bias)


def embed(module: Embeddings, inputs: Inputs, layout: Layout, ops: TorchOps) -> Tensor:
    return ops.drop(module.drop, ops.normalize(module.norm, embed_tokens(module.tok_embeddings, inputs, layout)))


class Embeddings(nn.Module):
    forward = embed

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.norm = norm(config)
        self.drop = nn.Dropout(config.embedding_dropout)


def attention(
    module: Attention, hidden: Tensor, layout: Layout, prune: bool, how: Attending, ops: TorchOps
) -> LayerOutput:
    # transformers keeps a probability here, where our class has a module.
    dropout = module.drop if hasattr(module, "drop") else module.attention_dropout * module.training
    context, probs = ops.attend([module.Wqkv], hidden, layout, prune, how._replace(dropout=dropout))
    return ops.drop(module.out_drop, ops.project(module.Wo, context)), probs


class Attention(nn.Module):
    forward = attention
    attention_dropout: float

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.Wqkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=config.attention_bias)
        self.Wo = nn.Linear(config.hidden_size, config.hidden_size, bias=config.attention_bias)
        self.drop = nn.Dropout(config.attention_dropout)
        self.out_drop = nn.Dropout(config.attention_dropout)


def gated_mlp(module: GatedMLP, hidden: Tensor, ops: TorchOps) -> Tensor:
    activated = ops.activate(module.act, ops.project(module.Wi, hidden), gated=True)
    return ops.project(module.Wo, ops.drop(module.drop, activated))


class GatedMLP(nn.Module):
    forward = gated_mlp

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.Wi = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=config.mlp_bias)
        self.act = ACT2FN[config.hidden_activation]
        self.drop = nn.Dropout(config.mlp_dropout)
        self.Wo = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)


def layer(
    module: PCGModernBertLayer, hidden: Tensor, layout: Layout, prune: bool, how: Attending, ops: TorchOps
) -> LayerOutput:
    context, probs = run_block(attention, module.attn, ops.normalize(module.attn_norm, hidden), layout, prune, how, ops)
    hidden = (layout.only_wanted(hidden) if prune else hidden) + context
    return hidden + run_block(gated_mlp, module.mlp, ops.normalize(module.mlp_norm, hidden), ops), probs


class PCGModernBertLayer(GradientCheckpointingLayer):
    forward = layer

    def __init__(self, config: ModernBertConfig, depth: int) -> None:
        super().__init__()
        self.attn_norm = norm(config) if depth else nn.Identity()  # the embeddings end in a LayerNorm
        self.attn = Attention(config)
        self.mlp_norm = norm(config)
        self.mlp = GatedMLP(config)


def encode(model: PreTrainedModel, inputs: Inputs, layout: Layout, states: bool, weights: bool) -> Encoded:
    """The packed forward pass. `states` and `weights` ask for all hidden states and all attention weights."""
    config, ops = model.config, ops_for(model, inputs.inputs_embeds, layout)
    hidden = run_block(embed, model.embeddings, inputs, layout, ops)
    angles = {kind: angles_of(config, kind, inputs, layout, hidden) for kind in set(config.layer_types)}

    def run_layer(depth: int, hidden: Tensor, layout: Layout, prune: bool, weights: bool) -> LayerOutput:
        kind = config.layer_types[depth]
        window = config.local_attention // 2 if kind == "sliding_attention" else None
        how = Attending(config.num_attention_heads, 0.0, weights, window, angles[kind])
        return run_block(layer, model.layers[depth], hidden, layout, prune, how, ops)

    layers = [partial(run_layer, depth) for depth in range(len(model.layers))]
    return run_layers(layers, hidden, layout, states, weights, partial(ops.normalize, model.final_norm))


class Head(nn.Module):
    """LN(GELU(W h)), before the decoder or a classifier."""

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, bias=config.classifier_bias)
        self.act = ACT2FN[config.classifier_activation]
        self.norm = norm(config)

    def forward(self, hidden: Tensor) -> Tensor:
        ops = ops_for(self, hidden)
        return ops.normalize(self.norm, ops.activate(self.act, ops.project(self.dense, hidden)))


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
