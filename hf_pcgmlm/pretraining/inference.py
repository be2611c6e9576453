"""A masked LM's predictions at chosen positions, in texts of any length."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.settings import reading_length

from ..data.chunks import chunks_of, in_chunks
from ..data.collators.padding import Padding
from ..data.tokenizing.vocabulary import Vocabulary
from ..errors import UsageError
from ..model.backends import load_for_inference
from ..model.checkpoint import Checkpoint
from ..model.speed_up import logits_at
from ..training.evaluation import eval_mode
from ..training.objectives import saved_objective
from .config import check_objective

_SAMPLES, _CONTEXT = 3, 7  # how many sample predictions there are, and the tokens shown on each side of one


def load_language_model(checkpoint: Checkpoint, to_fill_masks: bool = True) -> PreTrainedModel:
    """Return a saved model for inference, with the head of the objective that it was trained with."""
    checkpoint.description.require(Kind.PRETRAINED, Kind.EMBEDDER, Kind.SPARSE, wanted="a language model")
    objective = saved_objective(checkpoint.config)
    if to_fill_masks and not objective.fills_masks:
        raise UsageError(f"{checkpoint} was trained with the objective {objective.name}; this needs a masked LM")
    check_objective(checkpoint.config, objective)
    return load_for_inference(checkpoint, objective.model_class)


class TokenGuess(TypedDict):
    token: str
    id: int
    probability: float


def padded_logits(
    model: PreTrainedModel, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], pad_id: int | None = None
) -> Tensor:
    """Return the logits at the flagged positions, from one batch. A long sequence gives the chunks that hold them."""
    length, rows, flags = reading_length(model.config), [], []
    for whole, flagged in zip(sequences, positions, strict=True):
        for chunk, kept in chunks_of(in_chunks({"input_ids": whole, "where": flagged}, 1, len(whole) - 1, length)):
            (own := np.zeros(len(chunk["where"]), bool))[kept] = chunk["where"][kept]
            if own.any() or len(own) == len(whole):
                rows.append(chunk["input_ids"])
                flags.append(own)
    padding = Padding(list(map(len, rows)))
    padded = padding.pad(np.concatenate(rows), pad_id or 0), padding.pad(np.concatenate(flags), 0)
    ids, where, real = (torch.from_numpy(array).to(model.device) for array in (*padded, padding.inside))
    return logits_at(model, {"input_ids": ids, "attention_mask": real.long()}, where)


def guess_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ids: np.ndarray, where: np.ndarray, top_k: int
) -> list[list[TokenGuess]]:
    with eval_mode(model):
        logits = padded_logits(model, [np.where(where, tokenizer.mask_token_id, ids)], [where])
    best = logits.float().softmax(-1)[:, : len(tokenizer)].topk(min(top_k, len(tokenizer)))
    return [
        [TokenGuess(token=tokenizer.decode([i]).strip(), id=i, probability=p) for p, i in zip(*mask, strict=True)]
        for mask in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def sample_predictions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, dataset: Dataset
) -> list[dict[str, str | list[str]]]:
    """Mask and predict the middle word of the sequences most like prose. The predictions do not affect the choice."""
    vocabulary, samples = Vocabulary(tokenizer), list[dict[str, str | list[str]]]()

    def one_token_words(ids: np.ndarray) -> list[int]:
        try:
            joined = vocabulary.continues_word(ids[None])[0]
        except ValueError:  # this tokenizer has no words
            joined = np.zeros(len(ids), bool)
        alone = np.flatnonzero(~(vocabulary.is_special[ids] | joined | np.roll(joined, -1))).tolist()
        return [at for at in alone if tokenizer.decode(ids[[at]]).strip().isalpha()]

    sequences = [np.array(dataset[i]["input_ids"]) for i in range(0, len(dataset), max(1, len(dataset) // 100))]
    with_words = [(ids, words) for ids in sequences if (words := one_token_words(ids))]
    for ids, words in sorted(with_words, key=lambda pair: -len(pair[1]))[:_SAMPLES]:
        at = min(words, key=lambda at: abs(2 * at - len(ids)))
        guesses = [each["token"] for each in guess_tokens(model, tokenizer, ids, np.arange(len(ids)) == at, 3)[0]]
        sides = ids[max(0, at - _CONTEXT) : at], ids[at + 1 : at + 1 + _CONTEXT]
        text = " [MASK] ".join(tokenizer.decode(side, skip_special_tokens=True).strip() for side in sides)
        samples.append({"text": text, "answer": tokenizer.decode(ids[[at]]).strip(), "guesses": guesses})
    return samples
