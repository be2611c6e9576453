"""T5's objective (Raffel et al., 2020): a decoder writes out the spans that left the input."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM

from ..data.collators.t5 import PCGSpanCorruptionCollator
from .base import Batch, Objective


class SpanCorruption(Objective):
    name = model_type = "t5"
    pipeline = "text-generation"
    collator_class = PCGSpanCorruptionCollator
    sentinels = 100
    model_class = AutoModelForSeq2SeqLM
    needs = "an encoder-decoder"
    takes_new_head = fills_masks = False

    def fits(self, config: Any) -> bool:
        return bool(getattr(config, "is_encoder_decoder", False))

    def config_values(self, tokenizer: Any) -> dict[str, Any]:
        return {"decoder_start_token_id": tokenizer.pad_token_id}

    def trains(self, model: Any) -> bool:
        return self.fits(getattr(model, "config", None))

    def wrote(self, config: Any) -> bool:
        return self.fits(config)

    def _predict(self, model: Any, batch: Batch, picked: Tensor, sums: Any) -> Tensor:
        return model(**batch).logits[picked]

    def _blanks(self, batch: Batch, picked: Tensor, mask_id: int | None) -> Tensor:
        return torch.zeros_like(picked)[picked]


OBJECTIVE = SpanCorruption()
