"""What an objective settles. The values here are the masked LM's; another objective replaces those that differ."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM

from ..data.collators.mlm import PCGMLMCollator
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..model.packed.inputs import LAYOUT, Inputs, Limits, lay_out, loss_request
from ..model.speed_up import logits_at, packed_limits
from .sums import MetricSums

Batch = dict[str, Tensor]


def base_model_of(model: Any) -> Any:
    """The model inside the wrappers of DDP, FSDP, `torch.compile` and PEFT."""
    model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def real_tokens(batch: Batch) -> Tensor:
    if "attention_mask" in batch:
        return batch["attention_mask"] != 0
    return torch.ones_like(batch["input_ids"], dtype=torch.bool)


def _layout(limits: Limits, device: torch.device, batch: Batch) -> dict[str, Any]:
    return {LAYOUT: lay_out(Inputs.of(batch), limits, loss_request(batch["labels"]), device)}


class Objective:
    name = "mlm"
    pipeline = "fill-mask"  # the Hub's tag for what comes out

    # The data
    collator_class: Any = PCGMLMCollator
    sentinels = 0  # that a trained tokenizer needs

    def takes(self, option: str) -> bool:
        return option in {field.name for field in fields(self.collator_class)}

    def collator(self, tokenizer: Any, masking: dict[str, Any], flat: bool = False, **more: Any) -> Any:
        """In `masking`, None leaves the collator's default."""
        given = {name: value for name, value in masking.items() if value is not None}
        given |= {"padding_free": True} if flat else {}
        if foreign := [name for name in sorted(given) if not self.takes(name)]:
            raise UsageError(f"{foreign[0]} does not apply to the objective {self.name}")
        if 0.9 < given.get("mask_replace_prob", 0) <= 1:
            given.setdefault("random_replace_prob", 1 - given["mask_replace_prob"])
        return self.collator_class(tokenizer, **given, **more)

    # The model
    model_class: Any = AutoModelForMaskedLM
    model_type = "bert"  # of a new model
    needs = "a masked LM"
    config_fields: tuple[str, ...] = ()  # that it adds to the model's
    takes_new_head = True  # may it start from weights that lack its head?

    def fits(self, config: Any) -> bool:
        return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder

    def config_values(self, tokenizer: Any) -> dict[str, Any]:
        return {}

    def trains(self, model: Any) -> bool:
        return True

    def wrote(self, config: Any) -> bool:
        return True

    # The defaults of a run from scratch
    learning_rate_factor = 1.0  # on the size's learning rate
    useful_steps = 2000  # a small corpus gets more epochs, up to about this many steps
    sequence_lengths: ClassVar[dict[str, int]] = {}  # by size, where not the usual one

    # The loss and the metrics
    owns_loss = False  # is its loss more than a cross-entropy, which label smoothing or a user's could replace?
    fills_masks = True

    def loss_counts(self, labels: Tensor, tokens: Tensor | None) -> dict[str, Any]:
        """The arguments that make one of our models, or a sped-up one, divide by a whole step's counts."""
        return {"num_items_in_batch": labels}

    def host_work(self, model: Any, device: torch.device) -> Callable[[Batch], dict[str, Any]] | None:
        """What a loader can do for a step ahead of it, so that the step reads nothing from the device.

        The function goes to the workers, and returns more arguments for the model.
        """
        return partial(_layout, limits, device) if (limits := packed_limits(model)) else None

    def run_settings(self, config: Any) -> dict[str, Any]:
        """What a resume must not change, besides the masks and the rows."""
        return {}

    def sums(self, config: Any, token_counts: Any = None) -> MetricSums:
        return MetricSums(token_counts)

    def _predict(self, model: Any, batch: Batch, picked: Tensor, sums: Any) -> Tensor:
        """The (N, vocab) logits of the picked positions."""
        return logits_at(model, {name: x for name, x in batch.items() if name != "labels"}, picked)

    def _blanks(self, batch: Batch, picked: Tensor, mask_id: int | None) -> Tensor:
        return batch["input_ids"][picked] == (-1 if mask_id is None else mask_id)

    @torch.no_grad()
    def score(self, model: Any, batch: Batch, mask_id: int | None, sums: MetricSums) -> None:
        picked = batch["labels"] != IGNORE
        logits = self._predict(model, batch, picked, sums)
        sums.add_predictions(logits, batch["labels"][picked], self._blanks(batch, picked, mask_id))
        sums.add(rows=len(picked))
