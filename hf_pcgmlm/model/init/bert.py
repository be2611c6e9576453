"""Initial BERT weights with which each head attends to one neighbouring token.

With normal weights every head attends evenly, and thousands of steps go by before one finds that near tokens matter.
"""

import math
from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import GradientCheckpointingLayer, PreTrainedModel

_WAVES = 6  # each takes two channels: the cosine and the sine of the position
_WAVE_RATIO = 10**-0.25  # of one frequency to the last; the first is a radian a token
_WORD_DEVIATION = 1.25  # in `initializer_range`s
_AMPLITUDE = 3.0  # of the waves, in standard deviations of the token embeddings
_PEAK = 24.0  # a head's score for its neighbour; those next to it get 2.7 less
_HEAD_GAIN = 0.35  # keeps the first logits small


def neighbour_of(head: int, heads: int, depth: int) -> int:
    """The offset of the token that a head attends to. In a model with one head, the offset varies by layer."""
    return (1, -1, 2, -2)[(depth if heads == 1 else head) % 4]


def _rotation(angles: Tensor) -> Tensor:
    """The matrix that takes the waves of a position to those of the position `angles` earlier."""
    cos, sin = angles.cos().diag(), angles.sin().diag()
    return torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])


def _aim_heads(layers: Sequence[GradientCheckpointingLayer], heads: int, frequencies: Tensor) -> None:
    channels = 2 * len(frequencies)
    for depth, layer in enumerate(layers):
        attention = layer.attention.self
        query, key = (linear.weight.unflatten(0, (heads, -1)) for linear in (attention.query, attention.key))
        size, width = query.shape[1:]
        wave_power = len(frequencies) * _AMPLITUDE**2
        normed_power = wave_power * width / (wave_power + width - channels)  # what a LayerNorm leaves of it
        gain = math.sqrt(_PEAK * math.sqrt(size) / normed_power)
        aimed = heads if depth + 1 < len(layers) else -(-heads // 2)  # the others attend to all tokens
        query[:aimed, :channels] = key[:aimed, :channels] = 0
        for head in range(aimed):
            query[head, :channels, :channels] = gain * torch.eye(channels)
            key[head, :channels, :channels] = gain * _rotation(frequencies * neighbour_of(head, heads, depth))
        for writer in (layer.attention.output.dense, layer.output.dense):
            writer.weight /= math.sqrt(2 * len(layers))  # so that the waves reach the last layer


@torch.no_grad()
def init_bert(model: PreTrainedModel, token_counts: ArrayLike | None) -> None:
    """Change normal weights whose standard deviation is `initializer_range`. BERT does not use the token counts."""
    config, bert, generator = model.config, getattr(model, "bert", model), getattr(model, "generator", None)
    stacks = [(bert.encoder.layer, config.num_attention_heads)]
    if generator is not None:
        stacks.append((generator.encoder.layer, generator.encoder.layer[0].attention.self.heads))
    widths = [(layers[0].attention.self.query.in_features, heads) for layers, heads in stacks]
    waves = min(_WAVES, *(min(width // heads // 2, width // 4) for width, heads in widths))
    if waves == 0:  # a head of one channel has no room for a wave
        return
    channels, frequencies = 2 * waves, _WAVE_RATIO ** torch.arange(waves, dtype=torch.float64)

    words, positions = bert.embeddings.word_embeddings.weight, bert.embeddings.position_embeddings.weight
    words.mul_(_WORD_DEVIATION)[:, :channels] = 0
    bert.embeddings.token_type_embeddings.weight.zero_()
    angles = torch.arange(len(positions))[:, None] * frequencies
    amplitude = _AMPLITUDE * _WORD_DEVIATION * config.initializer_range
    positions.zero_()[:, :channels] = amplitude * torch.cat([angles.cos(), angles.sin()], 1)
    positions[0] = 0  # so that [CLS], which a classifier reads, attends to the whole sequence
    for layers, heads in stacks:
        _aim_heads(layers, heads, frequencies)

    if generator is not None:  # it reads the embeddings through a narrowing layer, which must let the waves by
        narrowing = generator.embeddings_project.weight
        narrowing[:channels] = narrowing[:, :channels] = 0
        narrowing[:channels, :channels] = torch.eye(channels) * config.initializer_range * math.sqrt(words.shape[1])
    if (head := generator or getattr(model, "cls", None)) is not None:
        head.predictions.transform.LayerNorm.weight.fill_(_HEAD_GAIN)
