"""BERT's objective (Devlin et al., 2019): predict the tokens that were selected for masking."""

from functools import partial

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM, PreTrainedConfig, PreTrainedModel

from ..data.collators.mlm import PCGMLMCollator
from ..model.packed.inputs import LAYOUT, Inputs, Limits, lay_out, loss_request
from ..model.speed_up import logits_at, packed_limits
from .base import Batch, HostWork, Objective


def _layout(limits: Limits, device: torch.device, batch: Batch) -> dict[str, object]:
    return {LAYOUT: lay_out(Inputs.of(batch), limits, loss_request(batch["labels"]), device)}


class MaskedLanguageModeling(Objective):
    name = "mlm"
    pipeline = "fill-mask"
    collator_class = PCGMLMCollator
    model_class = AutoModelForMaskedLM
    model_type = "modernbert"
    needs = "a masked LM"
    fills_masks = True

    def fits(self, config: PreTrainedConfig) -> bool:
        return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder

    def host_work(self, model: PreTrainedModel, device: torch.device) -> HostWork | None:
        return partial(_layout, limits, device) if (limits := packed_limits(model)) else None

    def _predict(self, model: nn.Module, batch: Batch, selected: Tensor, sums: object) -> Tensor:
        return logits_at(model, {name: x for name, x in batch.items() if name != "labels"}, selected)


OBJECTIVE = MaskedLanguageModeling()
