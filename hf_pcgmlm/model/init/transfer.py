"""Fitting a pretrained model's new embeddings and its output bias to a corpus, before the first training step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..io.resize import indexed_by_token

VECTOR_WIDTH = 256  # of the co-occurrence vectors that `refine_embeddings` was tuned with
_RIDGE, _PIECES_WEIGHT = 100.0, 0.5
_MASK_EVERY, _MOST_LOGITS, _BIAS_ROUNDS = 7, 1 << 25, 2


def _parameters_by_token(model: PreTrainedModel, dimensions: int) -> list[Tensor]:
    found = dict.fromkeys(map(model.get_parameter, indexed_by_token(model)))  # tied parameters appear once
    return [parameter for parameter in found if parameter.ndim == dimensions]


@torch.no_grad()
def refine_embeddings(model: PreTrainedModel, new_ids: Sequence[int], vectors: Tensor) -> None:
    """Move the embeddings of new tokens towards those of old tokens that the corpus uses alike.

    As in FOCUS (Dobler and de Melo, 2023), the tokens that both vocabularies share link the corpus's word vectors to
    the model's embeddings. Here that link is a ridge regression, and its prediction is added to half of what a token
    got from its old pieces.

    Args:
        model: its new embeddings have been composed of their old pieces.
        new_ids: the tokens that the old vocabulary does not have.
        vectors: from `word_vectors`, with zeros for the tokens that the corpus lacks.
    """
    is_new, in_corpus = torch.zeros(len(vectors), dtype=torch.bool), vectors.any(1)
    is_new[list(new_ids)] = True
    shared, new = in_corpus & ~is_new, in_corpus & is_new
    if not shared.any():
        return
    centred = vectors - vectors[shared].mean(0)
    gram = centred[shared].T @ centred[shared] + _RIDGE * torch.eye(vectors.shape[1])
    for matrix in _parameters_by_token(model, 2):
        old = matrix[shared].float()
        mean = old.mean(0)
        predicted = centred[new] @ torch.linalg.solve(gram, centred[shared].T @ (old - mean))
        matrix[new] = (mean + predicted + _PIECES_WEIGHT * (matrix[new] - mean)).to(matrix.dtype)


def _logits_at_masks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sequences: Sequence[Sequence[int]]
) -> Tensor:
    """Every seventh token is masked, so that no generator of random numbers is touched."""
    found: list[Tensor] = []
    for number, sequence in enumerate(sequences):
        ids = torch.tensor(sequence)
        masked = torch.arange(len(ids)) % _MASK_EVERY == number % _MASK_EVERY
        masked &= ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
        found.append(model(input_ids=ids.masked_fill(masked, tokenizer.mask_token_id)[None]).logits[0, masked].float())
        if sum(map(torch.numel, found)) >= _MOST_LOGITS:
            break
    return torch.cat(found)


@torch.no_grad()
def calibrate_output_bias(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    sequences: Sequence[Sequence[int]],
    token_counts: np.ndarray,
) -> None:
    """Set the bias so that, averaged over masked positions, the model predicts each token as often as it occurs."""
    logits, biases = _logits_at_masks(model.eval(), tokenizer, sequences), _parameters_by_token(model, 1)
    if not biases or not len(logits):
        return
    counts = np.pad(np.asarray(token_counts, float), (0, logits.shape[1] - len(token_counts))) + 1
    wanted = torch.from_numpy(np.log(counts / counts.sum())).float()
    change = wanted - logits.mean(0)
    for _ in range(_BIAS_ROUNDS):
        change += wanted - (logits + change).log_softmax(1).logsumexp(0) + np.log(len(logits))
    for bias in biases:
        bias += change.to(bias.dtype)
