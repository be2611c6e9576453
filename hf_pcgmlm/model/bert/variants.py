"""Where RoBERTa and DistilBERT differ from BERT's packed forward pass. These run only transformers' modules."""

from dataclasses import replace
from functools import partial

from torch import Tensor
from transformers import GradientCheckpointingLayer, PreTrainedModel

from ..ops.attention import Attending
from ..ops.choice import ops_for
from ..ops.torch_ops import TorchOps
from ..packed.encoder import Encoded, LayerOutput, run_block, run_layers
from ..packed.inputs import Inputs
from ..packed.layout import Layout
from .layers import embed, encode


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
    ops = ops_for(model, inputs.inputs_embeds)
    layers = [partial(run_block, partial(_distilbert_layer, ops=ops), layer) for layer in model.transformer.layer]
    return run_layers(layers, embed(model.embeddings, inputs, layout, ops), layout, states, weights)
