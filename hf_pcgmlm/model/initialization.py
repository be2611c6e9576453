"""Initial weights of a new model: heads that attend to one neighbour, and embeddings from co-occurrence counts.

With normal weights every head attends evenly, and thousands of steps go by before one finds that near tokens matter.
A new model also spends most of a short run learning which words are alike. So each word is described by its positive
pointwise mutual information with the commonest words around it, and that matrix is cut down to its leading directions
(Levy and Goldberg, 2014).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from transformers import GradientCheckpointingLayer, ModernBertConfig, PreTrainedModel

from ..pcg32 import PCG32, normals
from ..utils.jit import compiled
from .modernbert.layers import frequencies, head_size

_WAVES = 6  # each takes two channels: the cosine and the sine of the position
_WAVE_RATIO = 10**-0.25  # of one frequency to the last; the first is a radian a token
_WORD_DEVIATION = 1.25  # in `initializer_range`s
_AMPLITUDE = 3.0  # of the waves, in standard deviations of the token embeddings
_PEAK = 24.0  # a head's score for its neighbour; in BERT, those next to it get 2.7 less
_BERT_HEAD_GAIN = 0.35  # keeps the first logits small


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
        head.predictions.transform.LayerNorm.weight.fill_(_BERT_HEAD_GAIN)


_WAVES_SHARE = 3 / 16  # of a head's frequencies, the highest
_MODERNBERT_HEAD_GAIN = 0.4  # keeps the first logits small


def missing_for_init(config: ModernBertConfig) -> str | None:
    return None if config.attention_bias else "attention_bias=true"


@torch.no_grad()
def init_modernbert(model: PreTrainedModel, token_counts: ArrayLike | None) -> None:
    config, size = model.config, head_size(model.config)
    waves = max(1, round(size / 2 * _WAVES_SHARE))
    amplitude = (_PEAK * size**0.5 / waves) ** 0.5
    for depth, layer in enumerate(model.base_model.layers):
        query, key, _ = layer.attn.Wqkv.bias.view(3, config.num_attention_heads, 2, size // 2)  # real, imaginary
        query[:, 0, :waves] = amplitude
        for head in range(len(key)):
            angles = -neighbour_of(head, len(key), depth) * frequencies(config, config.layer_types[depth])[:waves]
            key[head, :, :waves] = amplitude * torch.stack([angles.cos(), angles.sin()])
    if (decoder := model.get_output_embeddings()) is not None:
        model.head.norm.weight.fill_(_MODERNBERT_HEAD_GAIN)
        if token_counts is not None and decoder.bias is not None:  # this would make post-norm BERT collapse
            known = np.asarray(token_counts, float)
            counts = np.pad(known, (0, len(decoder.bias) - len(known))) + 1
            decoder.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))


_REPELLING_SHARE = 3 / 8  # of a head's frequencies, the highest. The others turn too slowly to hide a match
_MATCH_SCORE, _OWN_PENALTY = 8.0, 10.0  # a head's score for an equal token, and what the token itself gets less


@torch.no_grad()
def init_matching_heads(model: PreTrainedModel) -> None:
    """Start the second half of a new ModernBERT's heads on the tokens further away that resemble their own.

    A model of pairs must align its two texts, and heads that start on a neighbour take very long to learn that. These
    heads get equal query and key weights. Their biases oppose each other, which keeps a token from choosing itself.
    """
    heads, size, width = model.config.num_attention_heads, head_size(model.config), model.config.hidden_size
    waves = round(size / 2 * _REPELLING_SHARE)
    compared = size - 2 * waves  # channels
    gain, amplitude = (_MATCH_SCORE * size**0.5 / compared) ** 0.5, (_OWN_PENALTY * size**0.5 / waves) ** 0.5
    for layer in model.base_model.layers:
        weights = layer.attn.Wqkv.weight.view(3, heads, 2, size // 2, width)[:2, heads // 2 :]  # queries and keys
        biases = layer.attn.Wqkv.bias.view(3, heads, 2, size // 2)[:2, heads // 2 :]
        directions = torch.nn.init.orthogonal_(torch.empty(weights.shape[1] * compared, width), gain)
        weights.zero_()[..., waves:, :] = directions.view(weights.shape[1], 2, -1, width)
        queries, keys = biases.zero_()
        queries[:, 0, :waves], keys[:, 0, :waves] = amplitude, -amplitude


MOST_TOKENS = 1 << 23  # of the text, to count
_MOST_WORDS = 1 << 15  # rarer ones stay random; the counts of this many take 1 GB
# A kind of context: how far from the word it may stand, and how many of the commonest words serve as one.
_CONTEXTS = (((-2,), 1000), ((-1,), 1000), ((1,), 1000), ((2,), 1000), ((-5, -4, -3, -2, -1, 1, 2, 3, 4, 5), 2000))
_ROUNDS = 4
_DEVIATION = 3.5  # in `initializer_range`s
_KEPT_NOISE = 0.3  # of the random embeddings, which tell apart words that the counts do not


@compiled
def _count(ranks: np.ndarray, offsets: np.ndarray, words: int, contexts: int) -> np.ndarray:
    counts = np.zeros((words + 1, contexts + 1), np.int32)  # the last row and column take the rest, without a branch
    for offset in offsets:
        for at in range(max(0, -offset), len(ranks) - max(0, offset)):
            counts[min(ranks[at], words), min(ranks[at + offset], contexts)] += 1
    return counts[:words, :contexts]


def _associations(ranks: np.ndarray, words: int) -> Tensor:
    """(words, contexts), for a text whose tokens are numbered from the commonest."""
    sizes = [min(size, words) for _, size in _CONTEXTS]
    matrix = torch.empty(words, sum(sizes), dtype=torch.float32, device="cpu")
    for (offsets, _), counts in zip(_CONTEXTS, matrix.split(sizes, 1), strict=True):
        counts.copy_(torch.from_numpy(_count(ranks, np.array(offsets), *counts.shape)))
        of_words, of_contexts = counts.sum(1, keepdim=True).clamp(min=1), counts.sum(0).clamp(min=1)
        counts.div_(of_words).mul_(of_contexts.sum() / of_contexts).clamp_(min=1).log_()
    return F.normalize(matrix, out=matrix).sub_(matrix.mean(0))


def _rescaled(columns: Tensor, power: float) -> Tensor:
    """Raise the singular values to that power. The result does not depend on the solver's choice of signs."""
    squares, axes = torch.linalg.eigh(columns.double().T @ columns.double())
    squares = squares.clamp(min=0) + 1e-9 * squares[-1] + 1e-30
    return columns @ (axes * squares ** ((power - 1) / 2) @ axes.T).float()


def word_vectors(ids: np.ndarray, vocab_size: int, width: int) -> Tensor:
    """(vocab_size, width), with a standard deviation of 1. A word that the text lacks gets zeros."""
    frequencies = np.bincount(ids, minlength=vocab_size)
    order = np.argsort(-frequencies, kind="stable")
    words = min(int(np.count_nonzero(frequencies)), _MOST_WORDS)
    matrix = _associations(np.argsort(order).astype(np.int32)[ids], words)
    found = torch.from_numpy(normals(PCG32(0), words * width)).float().view(words, width)
    for _ in range(_ROUNDS):  # subspace iteration, which leaves the squares of the matrix's singular values
        found = matrix @ (matrix.T @ _rescaled(found, 0))
    vectors = matrix.new_zeros(vocab_size, width)
    vectors[order[:words]] = F.normalize(_rescaled(found, 1 / 4)) * width**0.5
    return vectors


@torch.no_grad()
def init_from_vectors(model: PreTrainedModel, vectors: Tensor) -> None:
    """Mix the word vectors into a new model's random embedding matrix."""
    matrix, known = model.get_input_embeddings().weight, vectors.any(1)
    mixed = _KEPT_NOISE * matrix[known] + _DEVIATION * model.config.initializer_range * vectors[known]
    matrix[known] = mixed.to(matrix.dtype)
