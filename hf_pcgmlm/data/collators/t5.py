"""The collator for T5's span corruption."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from ...masking.recipe import IGNORE
from ...masking.t5 import SpanSettings, corrupt_spans
from .base import SeededCollator
from .padding import Padding, pad_examples


@dataclass
class PCGSpanCorruptionCollator(SeededCollator):
    """T5's objective: `input_ids` with a sentinel for each span, and the spans as `labels`.

    Stream mode, keyed mode, special positions and the other arguments are as in `PCGMLMCollator`.

    Args:
        noise_density: the share of tokens that are removed from the input.
        mean_noise_span_length: the mean number of tokens in a span.

    Examples:
        >>> tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
        >>> batch = PCGSpanCorruptionCollator(tokenizer, seed=0)([tokenizer("The cat sat on the mat today")])
        >>> sorted(batch)
        ['attention_mask', 'input_ids', 'labels']
    """

    recorded = ("noise_density", "mean_noise_span_length", "seed", "static")
    tokenizer: PreTrainedTokenizerBase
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
        self._set_up()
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
            raise UsageError(f"an example already holds the sentinel id {ids[found][0]}; give uncorrupted examples")
        if others := sorted(set(batch.columns) - {"input_ids", "attention_mask", "token_type_ids"}):
            raise UsageError(f"span corruption changes an example's length and cannot keep the column {others[0]!r}")
        source = self._source(batch)
        density, mean_span = float(self.noise_density), float(self.mean_noise_span_length)
        settings = SpanSettings(density, mean_span, vocabulary.sentinels, int(vocabulary.eos_id))
        inputs, targets, input_sizes, target_sizes = corrupt_spans(ids, batch.real, batch.special, settings, source)
        left = self.tokenizer.padding_side == "left"
        input_padding = Padding(input_sizes, self.pad_to_multiple_of, left)
        target_padding = Padding(target_sizes, self.pad_to_multiple_of)  # a decoder reads from the left
        return {
            "input_ids": input_padding.place(inputs, vocabulary.pad_id),
            "attention_mask": input_padding.inside.astype(np.int64),
            "labels": target_padding.place(targets, IGNORE),
        }
