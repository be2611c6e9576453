"""Two masked LMs on the same blanks: what `pcgmlm eval --baseline` adds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from ...data.corpus.packing import TextEncoder
from ...data.reading.documents import Document
from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...model.speed_up import logits_at
from ...objectives.sums import token_scores
from ...pcg32 import PCG32, hash_ints
from .fill import padded_logits

Scored = tuple[Sequence[float], float]  # a row's summed loss under each model, and what it is to be divided by


def _row_sums(logits: torch.Tensor, labels: torch.Tensor, counts: Sequence[int]) -> list[float]:
    losses = token_scores(logits, labels.to(logits.device))[0] if len(labels) else torch.zeros(0)
    return [float(part.sum()) for part in losses.split(list(counts))]


@torch.no_grad()
def on_same_tokens(models: Sequence[Any], batches: Iterable[dict[str, torch.Tensor]], mask_id: int) -> Iterator[Scored]:
    for batch in batches:
        labels = batch.pop("labels")
        blank = (labels != IGNORE) & (batch["input_ids"] == mask_id)
        counts = blank.sum(1).tolist()
        sums = [_row_sums(logits_at(model, batch, blank), labels[blank], counts) for model in models]
        yield from zip(zip(*sums, strict=True), counts, strict=True)


def _word_rows(documents: Iterable[Document], encoders: Sequence[TextEncoder], length: int) -> Iterator[list[Any]]:
    """Runs of (word, its pieces under each tokenizer) that fit a row under both. A longer word is cut to fit."""
    room = length - max(len(encoder.prefix + encoder.suffix) for encoder in encoders)
    most, row, used = max(1, room // 4), list[Any](), np.zeros(len(encoders), int)  # a character is at most four tokens
    for document in documents:
        if not isinstance(document, str):
            raise UsageError("the rows are token ids, which two tokenizers do not share; give text")
        words = [f" {w}"[at : at + most] for w in document.split() for at in range(0, len(w) + 1, most)]
        for word, *pieces in zip(words, *(encoder.encode(list(words)) for encoder in encoders), strict=True):
            if (used := used + list(map(len, pieces))).max() > room and row:
                yield row
                row, used = [], np.array(list(map(len, pieces)))
            row.append((word, pieces))
    if row:
        yield row


@torch.no_grad()
def on_same_words(
    pairs: Sequence[tuple[Any, Any]], documents: Iterable[Document], length: int, rate: float, seed: int, size: int
) -> Iterator[Scored]:
    """For models with other tokenizers. All pieces of a picked word are hidden, and its characters are counted."""
    encoders, rng = [TextEncoder(tokenizer) for _, tokenizer in pairs], PCG32(hash_ints(seed))
    rows = _word_rows(documents, encoders, length)
    while batch := list(islice(rows, size)):
        picks, sums = [[rng.uniform() < rate for _ in row] for row in batch], []
        for side, ((model, tokenizer), encoder) in enumerate(zip(pairs, encoders, strict=True)):
            shown, asked, answers = [], [], []
            for row, picked in zip(batch, picks, strict=True):
                marked = [(i, hide) for (_, pieces), hide in zip(row, picked, strict=True) for i in pieces[side]]
                marked = [*((i, False) for i in encoder.prefix), *marked, *((i, False) for i in encoder.suffix)]
                ids, hidden = (np.array(column) for column in zip(*marked, strict=True))
                shown.append(np.where(hidden, tokenizer.mask_token_id, ids))
                asked.append(hidden)
                answers.append(ids[hidden])
            logits = padded_logits(model, shown, asked, tokenizer.pad_token_id)
            sums.append(_row_sums(logits, torch.from_numpy(np.concatenate(answers)), list(map(len, answers))))
        sizes = [
            sum(len(word) * hide for (word, _), hide in zip(*pair, strict=True))
            for pair in zip(batch, picks, strict=True)
        ]
        yield from ((losses, size * math.log(2)) for *losses, size in zip(*sums, sizes, strict=True))


def difference(scored: Iterable[Scored], unit: str) -> dict[str, Any]:
    """The model's figure, the baseline's, and a 95% interval for the first less the second. Rows are the samples."""
    table = np.array([(*losses, size) for losses, size in scored])
    ours, theirs, total = table.sum(0)
    if not total:
        raise UsageError("no blank was picked, so there is nothing to compare; give more text")
    gap, rows = (ours - theirs) / total, len(table)
    spread = (
        np.square(table[:, 0] - table[:, 1] - gap * table[:, 2]).sum() * rows / (rows - 1) if rows > 1 else math.inf
    )
    margin = 1.96 * math.sqrt(spread) / total
    figures = {
        "model": ours / total,
        "baseline": theirs / total,
        "difference": gap,
        "low": gap - margin,
        "high": gap + margin,
    }
    return {"unit": unit, **{name: float(value) for name, value in figures.items()}}
