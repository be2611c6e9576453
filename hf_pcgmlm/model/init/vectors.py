"""A word table counted from the text. A fresh model spends most of a short run learning which words are alike.

Each word is described by its positive pointwise mutual information with the commonest words around it, and that matrix
is cut down to its leading directions (Levy and Goldberg, 2014).
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...pcg32 import PCG32, normals
from ...utils.jit import compiled

MOST_TOKENS = 1 << 23  # of the text, to count
_MOST_WORDS = 1 << 15  # rarer ones stay random; the counts of this many take 1 GB
# A kind of context: how far from the word it may stand, and how many of the commonest words serve as one.
_CONTEXTS = (((-2,), 1000), ((-1,), 1000), ((1,), 1000), ((2,), 1000), ((-5, -4, -3, -2, -1, 1, 2, 3, 4, 5), 2000))
_ROUNDS = 4
_DEVIATION = 3.5  # in `initializer_range`s
_KEPT_NOISE = 0.3  # of the random table, which tells apart words that the counts do not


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
    table = torch.empty(words, sum(sizes), dtype=torch.float32, device="cpu")
    for (offsets, _), counts in zip(_CONTEXTS, table.split(sizes, 1), strict=True):
        counts.copy_(torch.from_numpy(_count(ranks, np.array(offsets), *counts.shape)))
        of_words, of_contexts = counts.sum(1, keepdim=True).clamp(min=1), counts.sum(0).clamp(min=1)
        counts.div_(of_words).mul_(of_contexts.sum() / of_contexts).clamp_(min=1).log_()
    return F.normalize(table, out=table).sub_(table.mean(0))


def _evened(columns: Tensor, power: float) -> Tensor:
    """The singular values to that power. No result depends on a solver's choice of signs, so threads change none."""
    squares, axes = torch.linalg.eigh(columns.double().T @ columns.double())
    squares = squares.clamp(min=0) + 1e-9 * squares[-1] + 1e-30
    return columns @ (axes * squares ** ((power - 1) / 2) @ axes.T).float()


def word_vectors(ids: np.ndarray, vocab_size: int, width: int) -> Tensor:
    """(vocab_size, width), of deviation 1. A word that the text lacks gets zeros."""
    frequencies = np.bincount(ids, minlength=vocab_size)
    order = np.argsort(-frequencies, kind="stable")
    words = min(int(np.count_nonzero(frequencies)), _MOST_WORDS)
    table = _associations(np.argsort(order).astype(np.int32)[ids], words)
    found = torch.from_numpy(normals(PCG32(0), words * width)).float().view(words, width)
    for _ in range(_ROUNDS):  # subspace iteration, which leaves the squares of the table's singular values
        found = table @ (table.T @ _evened(found, 0))
    vectors = table.new_zeros(vocab_size, width)
    vectors[order[:words]] = F.normalize(_evened(found, 1 / 4)) * width**0.5
    return vectors


@torch.no_grad()
def init_from_vectors(model: Any, vectors: Tensor) -> None:
    """Over a fresh model's random word table."""
    table, known = model.get_input_embeddings().weight, vectors.any(1)
    laid = _KEPT_NOISE * table[known] + _DEVIATION * model.config.initializer_range * vectors[known]
    table[known] = laid.to(table.dtype)
