"""Inference with a masked LM: filling masks, and scoring whole texts."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypedDict

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.settings import reading_length

from ..data.collators.padding import Padding
from ..data.corpus.packing import TextEncoder
from ..data.tokenizing.vocabulary import Vocabulary
from ..data.windows import in_windows, windows_of
from ..errors import UsageError
from ..model.speed_up import logits_at
from ..objectives.sums import token_scores
from ..training.evaluation import eval_mode

_SAMPLES, _CONTEXT = 3, 7  # how many sample predictions there are, and the tokens shown on each side of one


class Candidate(TypedDict):
    token: str
    id: int
    probability: float


def _check(tokenizer: PreTrainedTokenizerBase) -> None:
    if tokenizer.mask_token_id is None:
        raise UsageError("this tokenizer has no mask token, so its model is not a masked LM")


def padded_logits(
    model: PreTrainedModel, sequences: Sequence[np.ndarray], positions: Sequence[np.ndarray], pad_id: int | None = None
) -> Tensor:
    """Return the logits at the flagged positions, from one batch. A long sequence gives the windows that hold them."""
    length, rows, flags = reading_length(model.config), [], []
    for whole, flagged in zip(sequences, positions, strict=True):
        for window, kept in windows_of(in_windows({"input_ids": whole, "where": flagged}, 1, len(whole) - 1, length)):
            (own := np.zeros(len(window["where"]), bool))[kept] = window["where"][kept]
            if own.any() or len(own) == len(whole):
                rows.append(window["input_ids"])
                flags.append(own)
    padding = Padding(list(map(len, rows)))
    padded = padding.pad(np.concatenate(rows), pad_id or 0), padding.pad(np.concatenate(flags), 0)
    ids, where, real = (torch.from_numpy(array).to(model.device) for array in (*padded, padding.inside))
    return logits_at(model, {"input_ids": ids, "attention_mask": real.long()}, where)


def _candidates(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, ids: np.ndarray, where: np.ndarray, top_k: int
) -> list[list[Candidate]]:
    with eval_mode(model):
        logits = padded_logits(model, [np.where(where, tokenizer.mask_token_id, ids)], [where])
    best = logits.float().softmax(-1)[:, : len(tokenizer)].topk(min(top_k, len(tokenizer)))
    return [
        [Candidate(token=tokenizer.decode([i]).strip(), id=i, probability=p) for p, i in zip(*mask, strict=True)]
        for mask in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]


def fill_mask(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, top_k: int = 5
) -> list[list[Candidate]]:
    """Predict the masked tokens of a text.

    Args:
        model: any masked LM. It runs without dropout, and is left in the mode that it had.
        tokenizer: the model's tokenizer.
        text: a text with one or more masks. `[MASK]` stands for the mask token of any tokenizer.
        top_k: how many candidates to return for each mask.

    Returns:
        For each mask in order, its candidates with the likeliest first: dicts of `token`, `id` and `probability`.

    Raises:
        UsageError: if the text has no mask.

    Examples:
        >>> (candidates,) = fill_mask(model, tokenizer, "The capital of France is [MASK].")
        >>> likeliest = candidates[0]["token"]
    """
    if top_k < 1:
        raise UsageError(f"top_k must be at least 1, got {top_k}")
    ids = np.array(tokenizer(text.replace("[MASK]", tokenizer.mask_token or ""), verbose=False)["input_ids"])
    _check(tokenizer)
    if tokenizer.mask_token_id not in ids:
        raise UsageError(f"the text has no mask to fill; write {tokenizer.mask_token} for one")
    return _candidates(model, tokenizer, ids, ids == tokenizer.mask_token_id, top_k)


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
        guesses = [each["token"] for each in _candidates(model, tokenizer, ids, np.arange(len(ids)) == at, 3)[0]]
        sides = ids[max(0, at - _CONTEXT) : at], ids[at + 1 : at + 1 + _CONTEXT]
        text = " [MASK] ".join(tokenizer.decode(side, skip_special_tokens=True).strip() for side in sides)
        samples.append({"text": text, "answer": tokenizer.decode(ids[[at]]).strip(), "guesses": guesses})
    return samples


def pseudo_log_likelihood(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    texts: Sequence[str],
    within_word: bool = False,
    *,
    batch_size: int = 32,
) -> list[float]:
    """Score texts by masking each of their tokens in turn (Salazar et al., 2020).

    Args:
        model: any masked LM. It runs without dropout, and is left in the mode that it had.
        tokenizer: the model's tokenizer.
        texts: a list of strings. A long one is read in windows.
        within_word: also mask the later tokens of the same word (Kauf and Ivanova, 2023).
        batch_size: how many masked copies run at once. A text has one copy for each token.

    Returns:
        For each text, the sum over its tokens of log P(token | the rest), in nats. Higher is likelier.

    Examples:
        >>> good, bad = pseudo_log_likelihood(model, tokenizer, ["The dogs bark.", "The dogs barks."])
        >>> prefers_the_grammatical_one = good > bad
    """
    if isinstance(texts, str):
        raise UsageError("texts must be a list of strings; for one text, pass [text]")
    if batch_size < 1:
        raise UsageError(f"batch_size must be at least 1, got {batch_size}")
    encoder = TextEncoder(tokenizer)
    sequences = [encoder.prefix + ids + encoder.suffix for ids in encoder.encode(list(texts))]
    _check(tokenizer)
    continues = Vocabulary(tokenizer).continues_word if within_word else lambda ids: np.zeros(ids.shape, bool)

    def masked_copies() -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
            ids, last = np.array(sequences[index], np.int64), len(sequences[index]) - len(encoder.suffix)
            joined = continues(ids[None])[0]
            for at in range(len(encoder.prefix), last):
                end = next((t for t in range(at + 1, last) if not joined[t]), last)
                masked = ids.copy()
                masked[at:end] = tokenizer.mask_token_id
                yield index, ids[at], masked, np.arange(len(ids)) == at

    totals, pending = np.zeros(len(sequences)), masked_copies()
    with eval_mode(model):
        while batch := list(islice(pending, batch_size)):
            indices, labels, inputs, positions = zip(*batch, strict=True)
            logits = padded_logits(model, inputs, positions, tokenizer.pad_token_id)
            losses, _ = token_scores(logits, torch.tensor(labels, device=logits.device))
            np.subtract.at(totals, list(indices), losses.numpy())
    return totals.tolist()
