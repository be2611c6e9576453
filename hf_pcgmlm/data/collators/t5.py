"""The collator for T5's span corruption."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...masking.t5 import corrupt_spans
from .base import SeededCollator
from .padding import Frame, pad_examples


@dataclass
class PCGSpanCorruptionCollator(SeededCollator):
    """T5's objective: `input_ids` with a sentinel for each span, and the spans as `labels`.

    Stream mode, keyed mode, special positions and the other arguments are as in `PCGMLMCollator`.

    Args:
        noise_density: the share of tokens that leave the input.
        mean_noise_span_length: the mean number of tokens in a span.
    """

    recorded = ("noise_density", "mean_noise_span_length", "seed", "static")
    tokenizer: Any
    noise_density: float = 0.15
    mean_noise_span_length: float = 3.0
    _: KW_ONLY
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"
    seed: int | None = None
    static: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.noise_density < 1:
            raise UsageError(f"noise_density must lie strictly between 0 and 1, got {self.noise_density}")
        if not self.mean_noise_span_length >= 1:
            raise UsageError(f"mean_noise_span_length must be at least 1, got {self.mean_noise_span_length}")
        self._start()
        vocabulary = self._vocabulary()
        if len(vocabulary.sentinels) == 0 or vocabulary.eos_id is None or vocabulary.pad_id is None:
            raise UsageError(
                "span corruption needs a tokenizer with sentinels (<extra_id_0>, ...), an end token and a pad token, "
                "such as google-t5/t5-small's"
            )

    def _collate(self, examples: Sequence[Any]) -> dict[str, np.ndarray]:
        vocabulary = self._vocabulary()
        batch = pad_examples(examples, vocabulary, None)
        ids = batch.columns["input_ids"]
        if (found := vocabulary.is_sentinel.take(ids) & batch.real).any():
            raise UsageError(f"a row already holds the sentinel id {ids[found][0]}; give the collator uncorrupted rows")
        if others := sorted(set(batch.columns) - {"input_ids", "attention_mask", "token_type_ids"}):
            raise UsageError(f"span corruption changes a row's length and cannot keep the column {others[0]!r}")
        inputs, targets, input_lengths, target_lengths = corrupt_spans(
            ids,
            batch.real,
            batch.special,
            self.noise_density,
            self.mean_noise_span_length,
            vocabulary.sentinels,
            vocabulary.eos_id,
            self._source(batch),
        )
        left = self.tokenizer.padding_side == "left"
        shown = Frame(input_lengths, self.pad_to_multiple_of, left)
        told = Frame(target_lengths, self.pad_to_multiple_of)  # a decoder reads from the left
        return {
            "input_ids": shown.place(inputs, vocabulary.pad_id),
            "attention_mask": shown.inside.astype(np.int64),
            "labels": told.place(targets, IGNORE),
        }
