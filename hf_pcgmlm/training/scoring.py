"""One masked batch through any of the supported models, into the metric sums."""

from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor

from ..masking.recipe import IGNORE
from ..model.electra import PCGElectraForPreTraining
from ..model.speed_up import logits_at
from .metrics import Sums


def base_model_of(model: Any) -> Any:
    """The model inside the wrappers of DDP, FSDP, `torch.compile` and PEFT."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_electra(model: Any) -> bool:
    return isinstance(base_model_of(model), PCGElectraForPreTraining)


def real_tokens(batch: dict[str, Tensor]) -> Tensor:
    return (
        batch["attention_mask"] != 0
        if "attention_mask" in batch
        else torch.ones_like(batch["input_ids"], dtype=torch.bool)
    )


@torch.no_grad()
def score_batch(model: Any, batch: dict[str, Tensor], mask_id: int | None, sums: Sums) -> None:
    labels = batch["labels"]
    picked = labels != IGNORE
    if model.config.is_encoder_decoder:
        sums.add_predictions(model(**batch).logits[picked], labels[picked], torch.zeros_like(picked)[picked])
    else:
        if is_electra(model):
            output, real = model(**batch), real_tokens(batch)
            logits = output.generator_logits
            sums.add_judgements(output.logits[real], output.replaced[real])
        else:
            logits = logits_at(model, {name: x for name, x in batch.items() if name != "labels"}, picked)
        sums.add_predictions(logits, labels[picked], batch["input_ids"][picked] == (-1 if mask_id is None else mask_id))
    sums.add(rows=len(labels))
