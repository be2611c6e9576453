"""Masked-LM metrics weighted by token, kept as a few sums so that memory does not grow with the data."""

import math
from typing import SupportsFloat

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..model.ops.loss import at_least_float32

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
