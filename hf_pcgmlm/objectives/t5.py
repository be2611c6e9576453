"""T5's objective (Raffel et al., 2020): a decoder generates the spans that were removed from the input."""

from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedTokenizerBase

from ..data.collators.t5 import PCGSpanCorruptionCollator
from .base import Batch, Objective


class SpanCorruption(Objective):
    name = model_type = "t5"
    pipeline = "text-generation"
    collator_class = PCGSpanCorruptionCollator
    sentinels = 100
    model_class = AutoModelForSeq2SeqLM
    needs = "an encoder-decoder"
    takes_new_head = False

    def fits(self, config: PreTrainedConfig) -> bool:
        return bool(getattr(config, "is_encoder_decoder", False))

    def config_values(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
        return {"decoder_start_token_id": tokenizer.pad_token_id}

    def _predict(self, model: nn.Module, batch: Batch, selected: Tensor, sums: object) -> Tensor:
        return model(**batch).logits[selected]


OBJECTIVE = SpanCorruption()
