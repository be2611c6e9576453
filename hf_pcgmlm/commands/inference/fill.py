"""Asking a masked LM: filling blanks, and scoring whole texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.collators.padding import Frame
from ...data.corpus.packing import TextEncoder
from ...data.tokenizing.vocabulary import Vocabulary
from ...errors import UsageError
from ...model.io.loading import max_positions
from ...model.speed_up import logits_at
from ...objectives.sums import token_scores


class TextTooLong(UsageError):
    def __init__(self, index: int, tokens: int, limit: int) -> None:
        self.index, self.problem = index, f"has {tokens} tokens, but the model takes at most {limit}; split it"
        super().__init__(f"text {index + 1} {self.problem}")


@contextmanager
def eval_mode(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _check(model: Any, tokenizer: Any, rows: Sequence[Sequence[int]]) -> None:
    if tokenizer.mask_token_id is None:
        raise UsageError("this tokenizer has no mask token, so its model is not a masked LM")
    limit = max_positions(model.config)
    for index, row in enumerate(rows):
        if limit and len(row) > limit:
            raise TextTooLong(index, len(row), limit)


def padded_logits(model: Any, rows: Sequence[np.ndarray], asked: Sequence[np.ndarray], pad_id: int | None) -> Tensor:
    """The logits at the flagged positions of ragged rows."""
    frame = Frame([len(row) for row in rows])
    arrays = (
        frame.pad(np.concatenate(rows), pad_id or 0),
        frame.inside.astype(np.int64),
        frame.pad(np.concatenate(asked), 0),
    )
    ids, real, where = (torch.from_numpy(array).to(model.device) for array in arrays)
    return logits_at(model, {"input_ids": ids, "attention_mask": real}, where)


def _candidates(logits: Tensor, tokenizer: Any, top_k: int) -> list[list[dict[str, Any]]]:
    scores, ids = logits.float().softmax(-1)[:, : len(tokenizer)].topk(min(top_k, len(tokenizer)))
    return [
        [{"token": tokenizer.decode([i]).strip(), "id": i, "probability": p} for p, i in zip(*blank, strict=True)]
        for blank in zip(scores.tolist(), ids.tolist(), strict=True)
    ]


def fill_mask(model: Any, tokenizer: Any, text: str, top_k: int = 5) -> list[list[dict[str, Any]]]:
    """For each mask in the text, the likeliest tokens: `token`, `id` and `probability`. `[MASK]` always is a mask."""
    if top_k < 1:
        raise UsageError(f"top_k must be at least 1, got {top_k}")
    row = np.array(tokenizer(text.replace("[MASK]", tokenizer.mask_token or ""), verbose=False)["input_ids"])
    _check(model, tokenizer, [row.tolist()])
    if tokenizer.mask_token_id not in row:
        raise UsageError(f"the text has no blank to fill; write {tokenizer.mask_token} for one")
    with eval_mode(model):
        return _candidates(padded_logits(model, [row], [row == tokenizer.mask_token_id], None), tokenizer, top_k)


def sample_predictions(model: Any, tokenizer: Any, rows: Any, count: int = 5, context: int = 7) -> list[dict[str, Any]]:
    """The middle word of the rows that are most like prose, blanked and guessed. No guess affects the choice."""
    samples, vocabulary = [], Vocabulary(tokenizer)

    def whole_words(ids: np.ndarray) -> list[int]:
        try:
            joined = vocabulary.continues_word(ids[None])[0]
        except ValueError:  # this tokenizer has no words
            joined = np.zeros(len(ids), bool)
        alone = np.flatnonzero(~(vocabulary.is_special[ids] | joined | np.roll(joined, -1))).tolist()
        return [at for at in alone if tokenizer.decode(ids[[at]]).strip().isalpha()]

    candidates = [np.array(rows[number]["input_ids"]) for number in range(0, len(rows), max(1, len(rows) // 100))]
    for ids, words in sorted(((ids, whole_words(ids)) for ids in candidates), key=lambda pair: -len(pair[1]))[:count]:
        if not words:
            break
        at = min(words, key=lambda at: abs(2 * at - len(ids)))
        blank = np.arange(len(ids)) == at
        with eval_mode(model):
            guesses = _candidates(
                padded_logits(model, [np.where(blank, vocabulary.mask_id, ids)], [blank], None), tokenizer, 3
            )
        sides = (ids[max(0, at - context) : at], ids[at + 1 : at + 1 + context])
        text = " [MASK] ".join(tokenizer.decode(side, skip_special_tokens=True).strip() for side in sides)
        samples.append(
            {"text": text, "answer": tokenizer.decode(ids[[at]]).strip(), "guesses": [g["token"] for g in guesses[0]]}
        )
    return samples


def pseudo_log_likelihood(
    model: Any, tokenizer: Any, texts: Sequence[str], within_word: bool = False, *, batch_size: int = 32
) -> list[float]:
    """For each text, the sum over its tokens of log P(token | the rest), in nats (Salazar et al., 2020).

    With `within_word`, the later pieces of a token's word are hidden too (Kauf and Ivanova, 2023). A text that is
    too long for the model is an error. `batch_size` counts masked copies, one for each token.
    """
    if isinstance(texts, str):
        raise UsageError("texts must be a list of strings; for one text, pass [text]")
    if batch_size < 1:
        raise UsageError(f"batch_size must be at least 1, got {batch_size}")
    encoder = TextEncoder(tokenizer)
    rows = [encoder.prefix + ids + encoder.suffix for ids in encoder.encode(list(texts))]
    _check(model, tokenizer, rows)
    continues = Vocabulary(tokenizer).continues_word if within_word else lambda ids: np.zeros(ids.shape, bool)

    def copies() -> Iterator[tuple[int, int, np.ndarray, np.ndarray]]:
        for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
            ids, last = np.array(rows[index], np.int64), len(rows[index]) - len(encoder.suffix)
            joined = continues(ids[None])[0]
            for at in range(len(encoder.prefix), last):
                end = next((t for t in range(at + 1, last) if not joined[t]), last)
                shown = ids.copy()
                shown[at:end] = tokenizer.mask_token_id
                yield index, ids[at], shown, np.arange(len(ids)) == at

    totals, pending = np.zeros(len(rows)), copies()
    with eval_mode(model):
        while batch := list(islice(pending, batch_size)):
            owners, answers, shown, asked = zip(*batch, strict=True)
            logits = padded_logits(model, shown, asked, tokenizer.pad_token_id)
            np.subtract.at(
                totals, list(owners), token_scores(logits, torch.tensor(answers, device=logits.device))[0].numpy()
            )
    return totals.tolist()
