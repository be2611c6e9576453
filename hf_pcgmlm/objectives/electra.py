"""ELECTRA's objective (Clark et al., 2020): detect the tokens that a small generator replaced."""

from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..data.collators.mlm import PCGMLMCollator
from ..model.architectures import architecture_named, architecture_of
from ..model.bert.electra import ELECTRA_FIELDS, PCGElectraForPreTraining, prepare
from ..model.packed.inputs import Inputs, Limits
from .base import Batch, HostWork, Objective, real_tokens
from .sums import MetricSums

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


OBJECTIVE = Electra()
