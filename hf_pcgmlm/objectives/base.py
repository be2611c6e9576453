"""The interface of a pretraining objective: its collator, model, default settings, loss and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, ClassVar

import torch
from accelerate.utils import extract_model_from_parallel
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..errors import UsageError
from ..masking.recipe import IGNORE
from .sums import MetricSums

Batch = dict[str, Tensor]
HostWork = Callable[[Batch], dict[str, object]]


def base_model_of(model: nn.Module) -> PreTrainedModel:
    """The model inside the wrappers of DDP, FSDP, `torch.compile` and PEFT."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return inner.get_base_model() if hasattr(inner, "get_base_model") else inner


def real_tokens(batch: Batch) -> Tensor:
    if "attention_mask" in batch:
        return batch["attention_mask"] != 0
    return torch.ones_like(batch["input_ids"], dtype=torch.bool)


class Objective(ABC):
    name: str
    pipeline: str  # the Hub's pipeline tag for the trained model
    collator_class: type
    model_class: type[PreTrainedModel]
    model_type: str  # of a new model
    needs: str  # the kind of model that it trains, for error messages
    sentinels = 0  # how many sentinel tokens a new tokenizer needs
    config_fields: tuple[str, ...] = ()  # the fields that it adds to the model's config
    takes_new_head = True  # whether it may start from weights that lack its head
    fills_masks = False  # whether the trained model is a masked LM
    owns_loss = False  # whether its loss is more than a cross-entropy, so that nothing may replace it
    learning_rate_factor = 1.0  # multiplies the model size's default learning rate
    useful_steps = 2000  # a small corpus gets more epochs, up to about this many steps
    sequence_lengths: ClassVar[dict[str, int]] = {}  # by model size, where it is not the default

    @abstractmethod
    def fits(self, config: PreTrainedConfig) -> bool:
        """Whether a model with this config can be trained with this objective."""

    def trains(self, model: nn.Module) -> bool:
        """Whether this is the objective of the given model."""
        return self.fits(getattr(model, "config", None))

    def wrote(self, config: PreTrainedConfig) -> bool:
        """Whether a saved model with this config was trained with this objective."""
        return self.fits(config)

    def takes(self, option: str) -> bool:
        return option in {field.name for field in fields(self.collator_class)}

    def collator(
        self, tokenizer: PreTrainedTokenizerBase, masking: Mapping[str, Any], flat: bool = False, **more: object
    ) -> Any:
        """Build the collator. A None in `masking` keeps the collator's default."""
        given = {name: value for name, value in masking.items() if value is not None}
        given |= {"padding_free": True} if flat else {}
        if foreign := [name for name in sorted(given) if not self.takes(name)]:
            raise UsageError(f"{foreign[0]} does not apply to the objective {self.name}")
        if 0.9 < given.get("mask_replace_prob", 0) <= 1:
            given.setdefault("random_replace_prob", 1 - given["mask_replace_prob"])
        return self.collator_class(tokenizer, **given, **more)

    def config_values(self, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
        return {}

    def loss_counts(self, labels: Tensor, tokens: Tensor | None) -> dict[str, object]:
        """The model's arguments that make it divide its loss by the counts of a whole step."""
        return {"num_items_in_batch": labels}

    def host_work(self, model: PreTrainedModel, device: torch.device) -> HostWork | None:
        """A function with which workers precompute arguments of the model, so that no step waits for the device."""
        return None

    def run_settings(self, config: PreTrainedConfig) -> dict[str, object]:
        """What a resume must not change, besides the masks and the data."""
        return {}

    def sums(self, config: PreTrainedConfig, token_counts: ArrayLike | None = None) -> MetricSums:
        return MetricSums(token_counts)

    @abstractmethod
    def _predict(self, model: nn.Module, batch: Batch, selected: Tensor, sums: Any) -> Tensor:
        """The (N, vocab) logits of the selected positions."""

    @torch.no_grad()
    def score(self, model: nn.Module, batch: Batch, mask_id: int | None, sums: MetricSums) -> None:
        """Add a batch's metrics to `sums`. The model is run unless the batch holds its `logits` already."""
        selected = batch["labels"] != IGNORE
        masked = None if mask_id is None or self.sentinels else batch["input_ids"][selected] == mask_id
        logits = batch["logits"][selected] if "logits" in batch else self._predict(model, batch, selected, sums)
        sums.add_predictions(logits, batch["labels"][selected], masked)
        sums.add(examples=len(selected))
