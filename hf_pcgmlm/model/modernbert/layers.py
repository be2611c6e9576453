"""ModernBERT on packed (N, D) tokens. Each block is a function of a module, and then our module with that `forward`.

The modules have the attribute names of transformers' ModernBERT, so the functions run its modules too.
"""

from __future__ import annotations

from functools import partial

from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, ModernBertConfig, PreTrainedModel
from transformers.activations import ACT2FN

from ..ops.attention import attend
from ..ops.dropout import drop
from ..ops.linear import cast_for_products, is_worth_splitting, linear, project, split_linear
from ..packed.encoder import Encoded, LayerOutput, embed_tokens, run_block, run_layers
from ..packed.inputs import Inputs
from ..packed.layout import Layout
from .rotary import Positions, positions_of, rotated_qkv


def norm(config: ModernBertConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, eps=config.norm_eps, bias=config.norm_bias)


def embed(module: Embeddings, inputs: Inputs, layout: Layout, sparse: bool) -> Tensor:
    return drop(module.drop, module.norm(embed_tokens(module.tok_embeddings, inputs, layout, sparse)))


class Embeddings(nn.Module):
    forward = embed

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size, padding_idx=config.pad_token_id)
        self.norm = norm(config)
        self.drop = nn.Dropout(config.embedding_dropout)


def attention(
    module: Attention, hidden: Tensor, layout: Layout, prune: bool, weights: bool, positions: Positions
) -> LayerOutput:
    qkv = rotated_qkv(module.Wqkv, hidden, layout, prune, positions)
    # transformers keeps a probability here, where our class has a module.
    dropout = module.drop if hasattr(module, "drop") else module.attention_dropout * module.training
    context, probs = attend(qkv, layout, dropout, prune, weights, positions.window)
    return drop(module.out_drop, project(module.Wo, context)), probs


class Attention(nn.Module):
    forward = attention
    attention_dropout: float

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.Wqkv = nn.Linear(config.hidden_size, 3 * config.hidden_size, bias=config.attention_bias)
        self.Wo = nn.Linear(config.hidden_size, config.hidden_size, bias=config.attention_bias)
        self.drop = nn.Dropout(config.attention_dropout)
        self.out_drop = nn.Dropout(config.attention_dropout)


def gated_mlp(module: GatedMLP, hidden: Tensor) -> Tensor:
    if is_worth_splitting(module.Wi, hidden):
        hidden = cast_for_products(hidden)
        inner, gate = (linear(hidden, *part) for part in split_linear(module.Wi, 2))
    else:
        inner, gate = project(module.Wi, hidden).chunk(2, -1)
    activated = module.act(inner.contiguous())  # GELU is slow on a strided tensor
    return project(module.Wo, drop(module.drop, activated * gate))


class GatedMLP(nn.Module):
    forward = gated_mlp

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.Wi = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=config.mlp_bias)
        self.act = ACT2FN[config.hidden_activation]
        self.drop = nn.Dropout(config.mlp_dropout)
        self.Wo = nn.Linear(config.intermediate_size, config.hidden_size, bias=config.mlp_bias)


def layer(
    module: PCGModernBertLayer, hidden: Tensor, layout: Layout, prune: bool, weights: bool, positions: Positions
) -> LayerOutput:
    context, probs = run_block(attention, module.attn, module.attn_norm(hidden), layout, prune, weights, positions)
    hidden = (layout.only_wanted(hidden) if prune else hidden) + context
    return hidden + run_block(gated_mlp, module.mlp, module.mlp_norm(hidden)), probs


class PCGModernBertLayer(GradientCheckpointingLayer):
    forward = layer

    def __init__(self, config: ModernBertConfig, depth: int) -> None:
        super().__init__()
        self.attn_norm = norm(config) if depth else nn.Identity()  # the embeddings end in a LayerNorm
        self.attn = Attention(config)
        self.mlp_norm = norm(config)
        self.mlp = GatedMLP(config)


def encode(
    model: PreTrainedModel, inputs: Inputs, layout: Layout, states: bool, weights: bool, sparse: bool
) -> Encoded:
    """The packed forward pass. `states` and `weights` ask for all hidden states and all attention weights."""
    hidden = run_block(embed, model.embeddings, inputs, layout, sparse)
    layer_types = model.config.layer_types
    positions = {kind: positions_of(model.config, kind, inputs, layout, hidden) for kind in set(layer_types)}

    def run_layer(depth: int, *args: object) -> LayerOutput:
        return run_block(layer, model.layers[depth], *args, positions[layer_types[depth]])

    layers = [partial(run_layer, depth) for depth in range(len(model.layers))]
    return run_layers(layers, hidden, layout, states, weights, model.final_norm)


class Head(nn.Module):
    """LN(GELU(W h)), before the decoder or a classifier."""

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size, bias=config.classifier_bias)
        self.act = ACT2FN[config.classifier_activation]
        self.norm = norm(config)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.act(project(self.dense, hidden)))
