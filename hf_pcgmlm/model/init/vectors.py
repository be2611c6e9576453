"""Token embeddings from co-occurrence counts. A new model spends most of a short run learning which words are alike.

Each word is described by its positive pointwise mutual information with the commonest words around it, and that matrix
is cut down to its leading directions (Levy and Goldberg, 2014).
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ...pcg32 import PCG32, normals
from ...utils.jit import compiled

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
