"""Evaluation of a pretraining model on fixed masks, for the trainer and for `pcgmlm eval`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, send_to_device
from torch import nn
from torch.utils.data import IterableDataset
from tqdm.auto import tqdm
from transformers import PreTrainedModel, TrainingArguments

from ..errors import UsageError
from ..utils.process import ONEDNN_CACHES, environment_defaults
from .devices import max_over_ranks
from .fast_path import why_loss_may_differ
from .loader import is_filler
from .objectives import Batch, MetricSums, Objective

_SAMPLED_EXAMPLES = 256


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


def evaluate_batches(
    model: PreTrainedModel, objective: Objective, batches: Iterable[Batch], mask_id: int | None, sums: MetricSums
) -> MetricSums:
    """Add every batch's scores to `sums`. The model's modes and torch's random state are left as they were."""
    with eval_mode(model), torch.random.fork_rng(devices=[]), environment_defaults(ONEDNN_CACHES):
        for batch in tqdm(batches, desc="Evaluating", unit=" batches", delay=1, leave=False, disable=None):
            score_batch(model, objective, batch, model.device, mask_id, sums)
    return sums


def score_batch(
    model: nn.Module, objective: Objective, batch: Batch, device: torch.device, mask_id: int | None, sums: MetricSums
) -> None:
    """Add a batch's scores to `sums`. A filler batch adds nothing, but runs, since sharded ranks wait for it."""
    objective.score(model, send_to_device(batch, device), mask_id, type(sums)() if is_filler(batch) else sums)


def over_all_ranks(sums: MetricSums) -> MetricSums:
    """Add the other ranks' sums to these, in place."""
    sums.vector = np.sum(gather_object([sums.vector]), axis=0)
    return sums


def without_repeats(batch: Batch, accelerator: Accelerator) -> Batch:
    """Drop the examples that accelerate has repeated, to give each rank a full last batch."""
    state, size = accelerator.gradient_state, len(batch["labels"])
    if accelerator.num_processes > 1 and state.end_of_dataloader and state.remainder > 0:
        size = max(0, state.remainder - accelerator.process_index * size)
    return {name: value[:size] for name, value in batch.items()}


def has_standard_loss(model: PreTrainedModel, objective: Objective, is_sharded: bool) -> bool:
    """Return whether the model's loss is the objective's own, and so follows from the labelled positions' logits."""
    has_mlm_head = any(kind.__name__.endswith(("ForMaskedLM", "WithLMHeadModel")) for kind in type(model).__mro__)
    return (has_mlm_head or not objective.fills_masks) and not why_loss_may_differ(model, ignore_hooks=is_sharded)


def check_logits_fit(dataset: Any, vocab_size: int, args: TrainingArguments) -> None:
    """Refuse a dataset whose logits `Trainer` could not gather. It holds two copies while it joins the batches."""
    if not hasattr(dataset, "__len__") or isinstance(dataset, IterableDataset):
        return
    sample = (dataset[i] for i in range(0, len(dataset), 1 + len(dataset) // _SAMPLED_EXAMPLES))
    lengths = [len(example.get("input_ids", ()) if isinstance(example, Mapping) else example) for example in sample]
    length = max(lengths, default=0) if args.eval_do_concat_batches else sum(lengths) / max(1, len(lengths))
    size, free = 4 * len(dataset) * length * vocab_size, psutil.virtual_memory().available
    if args.device.type == "cuda" and not args.eval_accumulation_steps:
        free = min(free, torch.cuda.get_device_properties(args.device).total_memory)
    if max_over_ranks(size * (2 if args.eval_do_concat_batches else 1) > free):
        raise UsageError(
            f"the logits of {len(dataset):,} examples take {size / 1e9:,.1f} GB, which {free / 1e9:,.1f} GB of free "
            "memory cannot gather. To get the predicted ids instead, add "
            "preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)"
        )
