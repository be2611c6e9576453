"""The pretraining objectives, each with its collator, model and defaults, and the sums behind their metrics."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, ClassVar, SupportsFloat

import numpy as np
import torch
from accelerate.utils import extract_model_from_parallel
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from ..data.collators.mlm import PCGMLMCollator
from ..data.collators.t5 import PCGSpanCorruptionCollator
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..model.architectures import architecture_named, architecture_of
from ..model.bert.electra import ELECTRA_FIELDS, PCGElectraForPreTraining, prepare
from ..model.ops.loss import at_least_float32
from ..model.packed import LAYOUT, Inputs, Limits, lay_out, loss_request
from ..model.speed_up import logits_at, packed_limits

_BLOCK = 128


def token_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For (N, vocab) logits: each label's loss in nats, and how many tokens rank above it (ties go to the lower id)."""
    losses, ranks = [], []
    ids = torch.arange(logits.shape[-1], device=logits.device)
    for block, targets in zip(logits.split(_BLOCK), labels[:, None].split(_BLOCK), strict=True):
        block = at_least_float32(block)
        target_logits = block.gather(1, targets)
        losses.append(block.logsumexp(1) - target_logits[:, 0])
        ranks.append((~(block <= target_logits) | ((block == target_logits) & (ids < targets))).sum(1))
    return torch.cat(losses).cpu().double(), torch.cat(ranks).cpu()


class MetricSums:
    """Named sums in one float64 vector, which ranks can add up."""

    NAMES: tuple[str, ...] = ("examples", "tokens", "loss", "top1", "top5", "masked", "masked_loss", "unigram_loss")

    def __init__(self, token_counts: ArrayLike | None = None) -> None:
        """`token_counts`, each id's count in the training text, adds the unigram baseline with add-one smoothing."""
        self.vector = np.zeros(len(self.NAMES))
        self.unigram_losses = None
        if token_counts is not None:
            counts = np.asarray(token_counts, float) + 1
            self.unigram_losses = -np.log(counts / counts.sum())

    def __getitem__(self, name: str) -> float:
        return float(self.vector[self.NAMES.index(name)])

    def add(self, **amounts: SupportsFloat) -> None:
        for name, amount in amounts.items():
            self.vector[self.NAMES.index(name)] += float(amount)

    def add_scores(self, losses: Tensor | np.ndarray, ranks: Tensor | np.ndarray) -> None:
        self.add(tokens=len(losses), loss=losses.sum(), top1=(ranks == 0).sum(), top5=(ranks < 5).sum())

    def add_predictions(self, logits: Tensor, labels: Tensor, masked: Tensor | None) -> None:
        """`masked` flags the labels whose position shows the mask token; an unchanged token is far easier."""
        losses, ranks = token_scores(logits, labels)
        self.add_scores(losses, ranks)
        masked = torch.zeros(len(labels), dtype=torch.bool) if masked is None else masked.cpu()
        self.add(masked=masked.sum(), masked_loss=losses[masked].sum())
        if self.unigram_losses is not None:
            self.add(unigram_loss=self.unigram_losses[labels.cpu()[masked].numpy()].sum())

    def report(self) -> dict[str, float]:
        """Without any label the loss is 0 and the other metrics are left out."""
        tokens = int(self["tokens"])
        loss = self["loss"] / max(tokens, 1)
        report = {"loss": loss, "tokens": tokens}
        if tokens:
            report["perplexity"] = math.inf if loss > 700 else math.exp(loss)
            report |= {"accuracy": self["top1"] / tokens, "top5_accuracy": self["top5"] / tokens}
        if self["masked"]:
            report["blank_loss"] = self["masked_loss"] / self["masked"]
            if self.unigram_losses is not None:
                report["unigram_loss"] = self["unigram_loss"] / self["masked"]
        return report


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


MLM = MaskedLanguageModeling()


_BINS, _RANGE = 1 << 14, 16.0  # of the histogram of logits that the ROC curve comes from


class ElectraSums(MetricSums):
    NAMES = (*MetricSums.NAMES, "real_tokens", "binary_loss", "correct")

    def __init__(self, token_counts: ArrayLike | None = None, weight: float = 0.0) -> None:
        super().__init__(token_counts)
        self.vector, self.weight = np.zeros(len(self.NAMES) + 2 * _BINS), weight

    def add_discriminator_logits(self, logits: Tensor, replaced: Tensor) -> None:
        """Add the logits of the tokens that are not padding."""
        scores, truth = logits.cpu().double().numpy(), replaced.cpu().numpy()
        loss = np.logaddexp(0, np.where(truth, -scores, scores)).sum()
        self.add(real_tokens=len(scores), binary_loss=loss, correct=((scores > 0) == truth).sum())
        bins = np.clip((np.nan_to_num(scores) / _RANGE + 1) * _BINS / 2, 0, _BINS - 1).astype(int)
        self.vector[len(self.NAMES) :] += np.bincount(bins + truth * _BINS, minlength=2 * _BINS)

    def report(self) -> dict[str, float]:
        report = super().report()
        if tokens := self["real_tokens"]:
            loss, binary = report["loss"], self["binary_loss"] / tokens
            report |= {"loss": loss + self.weight * binary, "mlm_loss": loss, "discriminator_loss": binary}
            report["discriminator_accuracy"] = self["correct"] / tokens
            original, replaced = self.vector[len(self.NAMES) :].reshape(2, -1)
            if pairs := original.sum() * replaced.sum():
                report["discriminator_auc"] = float(replaced @ (original.cumsum() - original / 2) / pairs)
        return report


def _prepared(limits: Limits, seed: int, device: torch.device, batch: Batch) -> dict[str, object]:
    return {"prepared": prepare(Inputs.of(batch), batch["labels"], limits, seed, device)}


class Electra(Objective):
    name = "electra"
    pipeline = "feature-extraction"
    collator_class = PCGMLMCollator
    model_type = "bert"
    model_class = PCGElectraForPreTraining
    needs = "a BERT"
    config_fields = ELECTRA_FIELDS
    learning_rate_factor = 0.35  # the discriminator stalls at the masked LM's learning rate
    useful_steps = 3200
    sequence_lengths = {"tiny": 32}
    owns_loss = True

    def fits(self, config: PreTrainedConfig) -> bool:
        return architecture_of(config) is architecture_named("bert")

    def trains(self, model: nn.Module) -> bool:
        return isinstance(model, self.model_class)

    def wrote(self, config: PreTrainedConfig) -> bool:
        return config.architectures == [self.model_class.__name__]

    def loss_counts(self, labels: Tensor, tokens: Tensor | None) -> dict[str, object]:
        return {"num_items_in_batch": labels, "num_tokens_in_batch": tokens}

    def host_work(self, model: PreTrainedModel, device: torch.device) -> HostWork:
        return partial(_prepared, model.bert.limits(), model.config.sample_seed, device)

    def run_settings(self, config: PreTrainedConfig) -> dict[str, object]:
        return {name: getattr(config, name) for name in ("sample_seed", "discriminator_weight")}

    def sums(self, config: PreTrainedConfig, token_counts: ArrayLike | None = None) -> MetricSums:
        return ElectraSums(token_counts, config.discriminator_weight)

    def _predict(self, model: nn.Module, batch: Batch, selected: Tensor, sums: ElectraSums) -> Tensor:
        output, real = model(**batch), real_tokens(batch)
        sums.add_discriminator_logits(output.logits[real], output.replaced[real])
        return output.generator_logits


ELECTRA = Electra()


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


T5 = SpanCorruption()


_OBJECTIVES = (T5, ELECTRA, MLM)


def objective_named(name: str) -> Objective:
    return {objective.name: objective for objective in _OBJECTIVES}[name]


def objective_of(model: PreTrainedModel) -> Objective:
    return next((objective for objective in _OBJECTIVES if objective.trains(model)), MLM)


def saved_objective(config: PreTrainedConfig) -> Objective:
    return next((objective for objective in _OBJECTIVES if objective.wrote(config)), MLM)
