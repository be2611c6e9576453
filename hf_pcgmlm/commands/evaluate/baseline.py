"""Two masked LMs on the same masked positions: what `pcgmlm eval --baseline` adds."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.corpus.packing import TextEncoder
from ...data.reading.documents import Document
from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...model.speed_up import logits_at
from ...objectives.base import Batch
from ...objectives.sums import token_scores
from ...pcg32 import PCG32, hash_ints
from ..fill import padded_logits

Scores = Iterator[tuple[float, ...]]  # for each sequence: its summed loss under each model, and then their divisor


class Comparison(TypedDict):
    unit: str
    model: float
    baseline: float
    difference: float  # the model's loss less the baseline's
    low: float  # the ends of the difference's 95% confidence interval
    high: float


class _Word(NamedTuple):
    text: str
    ids: list[list[int]]  # under each tokenizer


def _sequence_losses(logits: torch.Tensor, labels: torch.Tensor, counts: Sequence[int]) -> list[float]:
    losses = token_scores(logits, labels.to(logits.device))[0] if len(labels) else torch.zeros(0)
    return [float(part.sum()) for part in losses.split(list(counts))]


@torch.no_grad()
def on_same_tokens(models: Sequence[PreTrainedModel], batches: Iterable[Batch], mask_id: int) -> Scores:
    for batch in batches:
        inputs = {name: value.to(models[0].device) for name, value in batch.items()}
        labels = inputs.pop("labels")
        masked = (labels != IGNORE) & (inputs["input_ids"] == mask_id)
        counts = masked.sum(1).tolist()
        losses = [_sequence_losses(logits_at(model, inputs, masked), labels[masked], counts) for model in models]
        yield from zip(*losses, counts, strict=True)


def _word_sequences(documents: Iterable[Document], encoders: list[TextEncoder], length: int) -> Iterator[list[_Word]]:
    """Runs of words that fit the sequence length under both tokenizers. A longer word is split to fit."""
    room = length - max(len(encoder.prefix + encoder.suffix) for encoder in encoders)
    longest = max(1, room // 4)  # a character is at most four tokens
    sequence, used = list[_Word](), np.zeros(len(encoders), int)
    for document in documents:
        if not isinstance(document, str):
            raise UsageError("the data holds token ids, which two tokenizers do not share; give text")
        words = [f" {w}"[at : at + longest] for w in document.split() for at in range(0, len(w) + 1, longest)]
        for word, *ids in zip(words, *(encoder.encode(list(words)) for encoder in encoders), strict=True):
            if (used := used + list(map(len, ids))).max() > room and sequence:
                yield sequence
                sequence, used = [], np.array(list(map(len, ids)))
            sequence.append(_Word(word, ids))
    if sequence:
        yield sequence


@torch.no_grad()
def on_same_words(
    loaded: Sequence[tuple[PreTrainedModel, PreTrainedTokenizerBase]],
    documents: Iterable[Document],
    length: int,
    mask_rate: float,
    seed: int,
    batch_size: int,
) -> Scores:
    """For models with different tokenizers. All tokens of a selected word are masked, and its characters counted."""
    encoders, rng = [TextEncoder(tokenizer) for _, tokenizer in loaded], PCG32(hash_ints(seed))
    sequences = _word_sequences(documents, encoders, length)
    while words := list(islice(sequences, batch_size)):
        batch = [[(word, rng.uniform() < mask_rate) for word in sequence] for sequence in words]
        losses = []
        for side, ((model, tokenizer), encoder) in enumerate(zip(loaded, encoders, strict=True)):
            inputs, positions, labels = [], [], []
            for sequence in batch:
                tokens = [(i, selected) for word, selected in sequence for i in word.ids[side]]
                tokens = [*((i, False) for i in encoder.prefix), *tokens, *((i, False) for i in encoder.suffix)]
                ids, masked = (np.array(column) for column in zip(*tokens, strict=True))
                inputs.append(np.where(masked, tokenizer.mask_token_id, ids))
                positions.append(masked)
                labels.append(ids[masked])
            logits = padded_logits(model, inputs, positions, tokenizer.pad_token_id)
            losses.append(_sequence_losses(logits, torch.from_numpy(np.concatenate(labels)), list(map(len, labels))))
        characters = [sum(len(word.text) for word, selected in sequence if selected) for sequence in batch]
        yield from zip(*losses, (count * math.log(2) for count in characters), strict=True)


def difference(scores: Iterable[tuple[float, ...]], unit: str) -> Comparison:
    """Compare the two models' losses. The sequences are the samples of the confidence interval."""
    table = np.array(list(scores))
    loss, baseline_loss, total = map(float, table.sum(0))
    if not total:
        raise UsageError("no token was masked, so there is nothing to compare; give more text")
    gap, count = (loss - baseline_loss) / total, len(table)
    squares = np.square(table[:, 0] - table[:, 1] - gap * table[:, 2]).sum()
    margin = 1.96 * math.sqrt(squares * count / (count - 1)) / total if count > 1 else math.inf
    low, high = gap - margin, gap + margin
    return Comparison(unit=unit, model=loss / total, baseline=baseline_loss / total, difference=gap, low=low, high=high)
