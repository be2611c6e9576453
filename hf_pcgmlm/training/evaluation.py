"""Evaluation of a pretraining model on fixed masks, for the trainer and for `pcgmlm eval`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from accelerate.utils import send_to_device
from torch import nn
from tqdm.auto import tqdm
from transformers import PreTrainedModel

from ..model.ops.linear import limited_onednn_caches
from ..objectives.base import Batch, Objective
from ..objectives.sums import MetricSums
from .loader import is_filler


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Turn dropout and gradients off, and afterwards put each module back into its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def score_batch(
    model: nn.Module, objective: Objective, batch: Batch, device: torch.device, mask_id: int | None, sums: MetricSums
) -> None:
    """Add a batch's scores to `sums`. A filler batch adds nothing, but runs, since sharded ranks wait for it."""
    objective.score(model, send_to_device(batch, device), mask_id, type(sums)() if is_filler(batch) else sums)


def evaluate_batches(
    model: PreTrainedModel, objective: Objective, batches: Iterable[Batch], mask_id: int | None
) -> MetricSums:
    """Score every batch. The model's modes and torch's random state are left as they were."""
    sums = objective.sums(model.config)
    with eval_mode(model), torch.random.fork_rng(devices=[]), limited_onednn_caches():
        for batch in tqdm(batches, desc="Evaluating", unit=" batches", delay=1, leave=False, disable=None):
            score_batch(model, objective, batch, model.device, mask_id, sums)
    return sums
