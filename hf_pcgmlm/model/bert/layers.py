"""BERT on packed (N, D) tokens. Each block is a function of a module, and then our module with that `forward`.

The modules have the attribute names of transformers' BERT, so the functions run its modules and RoBERTa's too.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel

from ..layout import Layout
from ..ops.attention import Attending
from ..ops.choice import TorchOps, ops_for
from ..ops.linear import project
from ..packed import Encoded, Inputs, LayerOutput, embed_tokens, run_block, run_layers


def embed(module: Embeddings, inputs: Inputs, layout: Layout, ops: TorchOps) -> Tensor:
    hidden = embed_tokens(module.word_embeddings, inputs, layout)
    positions = inputs.positions()
    if hasattr(module, "token_type_embeddings"):  # DistilBERT has none
        types = torch.zeros_like(positions) if inputs.token_type_ids is None else inputs.token_type_ids
        hidden = hidden + module.token_type_embeddings(layout.pack(types.expand(inputs.shape)))
    hidden = hidden + module.position_embeddings(layout.pack(positions.expand(inputs.shape)))
    return ops.drop(module.dropout, ops.normalize(module.LayerNorm, hidden))


class Embeddings(nn.Module):
    forward = embed

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width, padding_idx=config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)


def self_attention(
    module: SelfAttention, hidden: Tensor, layout: Layout, prune: bool, weights: bool, ops: TorchOps
) -> LayerOutput:
    how = Attending(module.num_attention_heads, module.dropout, weights)
    return ops.attend([module.query, module.key, module.value], hidden, layout, prune, how)


class SelfAttention(nn.Module):
    forward = self_attention

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    @property
    def num_attention_heads(self) -> int:  # pickled models store it as `heads`
        return self.heads


def add_and_norm(module: AddAndNorm, x: Tensor, residual: Tensor, ops: TorchOps) -> Tensor:
    return ops.normalize(module.LayerNorm, ops.drop(module.dropout, ops.project(module.dense, x), residual))


class AddAndNorm(nn.Module):
    forward = add_and_norm

    def __init__(self, config: PreTrainedConfig, in_features: int) -> None:
        super().__init__()
        self.dense = nn.Linear(in_features, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)


def attention(
    module: Attention, hidden: Tensor, layout: Layout, prune: bool, weights: bool, ops: TorchOps
) -> LayerOutput:
    context, probs = run_block(self_attention, module.self, hidden, layout, prune, weights, ops)
    return run_block(add_and_norm, module.output, context, layout.only_wanted(hidden) if prune else hidden, ops), probs


class Attention(nn.Module):
    forward = attention

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.self = SelfAttention(config)
        self.output = AddAndNorm(config, config.hidden_size)


def intermediate(module: Intermediate, hidden: Tensor, ops: TorchOps) -> Tensor:
    return ops.activate(module.intermediate_act_fn, ops.project(module.dense, hidden))


class Intermediate(nn.Module):
    forward = intermediate
    intermediate_act_fn = staticmethod(F.gelu)

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)


def layer(
    module: PCGBertLayer, hidden: Tensor, layout: Layout, prune: bool, weights: bool, ops: TorchOps
) -> LayerOutput:
    hidden, probs = run_block(attention, module.attention, hidden, layout, prune, weights, ops)
    inner = run_block(intermediate, module.intermediate, hidden, ops)
    return run_block(add_and_norm, module.output, inner, hidden, ops), probs


class PCGBertLayer(GradientCheckpointingLayer):
    forward = layer

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.intermediate = Intermediate(config)
        self.output = AddAndNorm(config, config.intermediate_size)


def stack(module: Stack, hidden: Tensor, layout: Layout, states: bool, weights: bool, ops: TorchOps) -> Encoded:
    def run_layer(block: nn.Module, *arguments: object) -> LayerOutput:
        return run_block(layer, block, *arguments, ops)

    return run_layers([partial(run_layer, each) for each in module.layer], hidden, layout, states, weights)


class Stack(nn.Module):
    forward = stack

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.layer = nn.ModuleList(PCGBertLayer(config) for _ in range(config.num_hidden_layers))


def encode(model: PreTrainedModel, inputs: Inputs, layout: Layout, states: bool, weights: bool) -> Encoded:
    """The packed forward pass. `states` and `weights` ask for all hidden states and all attention weights."""
    ops = ops_for(model, inputs.inputs_embeds, layout)
    hidden = run_block(embed, model.embeddings, inputs, layout, ops)
    return run_block(stack, model.encoder, hidden, layout, states, weights, ops)


def classifier_dropout(config: PreTrainedConfig) -> nn.Dropout:
    return nn.Dropout(config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout)


class Pooler(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, first_tokens: Tensor) -> Tensor:
        return project(self.dense, first_tokens).tanh()


class Transform(nn.Module):
    """LN(GELU(W h + b))"""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, hidden: Tensor) -> Tensor:
        ops = ops_for(self, hidden)
        return ops.normalize(self.LayerNorm, ops.activate(F.gelu, ops.project(self.dense, hidden)))


class Predictions(nn.Module):
    """The masked-LM head. Its decoder shares the embedding matrix and this module's bias."""

    def __init__(self, config: PreTrainedConfig, words: nn.Embedding) -> None:
        super().__init__()
        self.transform = Transform(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, device="meta")
        if not self.bias.is_meta:  # `from_pretrained` ties them itself, and would not fill a missing one that is tied
            self.decoder.weight, self.decoder.bias = words.weight, self.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return project(self.decoder, self.transform(hidden))


class MLMHead(nn.Module):
    def __init__(self, config: PreTrainedConfig, words: nn.Embedding) -> None:
        super().__init__()
        self.predictions = Predictions(config, words)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.predictions(hidden)


# Where RoBERTa and DistilBERT differ. These run only transformers' modules


def encode_roberta(model: PreTrainedModel, inputs: Inputs, layout: Layout, *options: bool) -> Encoded:
    """RoBERTa counts positions from after the pad id, and by the input ids rather than the attention mask."""
    pad_id = model.embeddings.padding_idx
    if inputs.position_ids is None and inputs.input_ids is None:
        inputs = replace(inputs, position_ids=inputs.positions() + pad_id + 1)
    elif inputs.position_ids is None:
        real = inputs.input_ids != pad_id
        inputs = replace(inputs, position_ids=real.cumsum(1) * real + pad_id)
    return encode(model, inputs, layout, *options)


def _distilbert_layer(
    layer: GradientCheckpointingLayer, hidden: Tensor, layout: Layout, prune: bool, weights: bool, *, ops: TorchOps
) -> LayerOutput:
    attention, ffn = layer.attention, layer.ffn
    how = Attending(attention.n_heads, attention.dropout, weights)
    context, probs = ops.attend([attention.q_lin, attention.k_lin, attention.v_lin], hidden, layout, prune, how)
    residual = layout.only_wanted(hidden) if prune else hidden
    hidden = ops.normalize(layer.sa_layer_norm, ops.project(attention.out_lin, context) + residual)
    output = ops.project(ffn.lin2, ops.activate(ffn.activation, ops.project(ffn.lin1, hidden)))
    return ops.normalize(layer.output_layer_norm, ops.drop(ffn.dropout, output, hidden)), probs


def encode_distilbert(model: PreTrainedModel, inputs: Inputs, layout: Layout, states: bool, weights: bool) -> Encoded:
    ops = ops_for(model, inputs.inputs_embeds, layout)
    layers = [partial(run_block, partial(_distilbert_layer, ops=ops), layer) for layer in model.transformer.layer]
    return run_layers(layers, embed(model.embeddings, inputs, layout, ops), layout, states, weights)
