"""Masked-LM metrics weighted by token, kept as a few sums so that memory does not grow with the data."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.ops.loss import at_least_float32

_BLOCK = 128


def token_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For (N, vocab) logits: each label's loss in nats, and how many tokens rank above it (ties go to the lower id)."""
    losses, ranks = [], []
    ids = torch.arange(logits.shape[-1], device=logits.device)
    for block, told in zip(logits.split(_BLOCK), labels[:, None].split(_BLOCK), strict=True):
        block = at_least_float32(block)
        right = block.gather(1, told)
        losses.append(block.logsumexp(1) - right[:, 0])
        ranks.append((~(block <= right) | ((block == right) & (ids < told))).sum(1))
    return torch.cat(losses).cpu().double(), torch.cat(ranks).cpu()


class MetricSums:
    """Named sums in one float64 vector, which ranks can add up."""

    NAMES: tuple[str, ...] = ("rows", "tokens", "loss", "top1", "top5", "blanks", "blank_loss", "unigram_loss")

    def __init__(self, token_counts: Any = None) -> None:
        """`token_counts`, by id in the training text, add the unigram baseline. It is smoothed by adding one."""
        self.vector = np.zeros(len(self.NAMES))
        self.surprise = None
        if token_counts is not None:
            counts = np.asarray(token_counts, float) + 1
            self.surprise = -np.log(counts / counts.sum())

    def __getitem__(self, name: str) -> float:
        return float(self.vector[self.NAMES.index(name)])

    def add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self.vector[self.NAMES.index(name)] += float(amount)

    def add_scores(self, losses: Any, ranks: Any) -> None:
        self.add(tokens=len(losses), loss=losses.sum(), top1=(ranks == 0).sum(), top5=(ranks < 5).sum())

    def add_predictions(self, logits: Tensor, labels: Tensor, blank: Tensor) -> None:
        """`blank` flags the labels whose token was hidden; a token that stays in view is too easy to count."""
        losses, ranks = token_scores(logits, labels)
        self.add_scores(losses, ranks)
        blank = blank.cpu()
        self.add(blanks=blank.sum(), blank_loss=losses[blank].sum())
        if self.surprise is not None:
            self.add(unigram_loss=self.surprise[labels.cpu()[blank].numpy()].sum())

    def report(self) -> dict[str, float]:
        """Without any label the loss is 0 and no share is given."""
        tokens = int(self["tokens"])
        loss = self["loss"] / max(tokens, 1)
        report = {"loss": loss, "tokens": tokens}
        if tokens:
            perplexity = math.inf if loss > 700 else math.exp(loss)
            report |= {
                "perplexity": perplexity,
                "accuracy": self["top1"] / tokens,
                "top5_accuracy": self["top5"] / tokens,
            }
        if self["blanks"]:
            report["blank_loss"] = self["blank_loss"] / self["blanks"]
            if self.surprise is not None:
                report["unigram_loss"] = self["unigram_loss"] / self["blanks"]
        return report
