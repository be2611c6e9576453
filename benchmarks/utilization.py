"""The share of this CPU's measured matrix-multiplication rate that the presets of `--budget` turn into model FLOPs."""

import tempfile
import time
from argparse import Namespace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import ModernBertConfig

from hf_pcgmlm import PCGMLMTrainer
from hf_pcgmlm.config.presets import BUDGET_PRESETS, SEQUENCE_LENGTH, BudgetPreset
from hf_pcgmlm.model.ops.internals import HAS_ONEDNN_LINEAR, onednn_linear
from hf_pcgmlm.training.optimizers import muon_for

from .common import QUIET, Table, interleaved, preset_flags, pretraining_setup, wikipedia
from .flops import model_flops

_PRODUCT_SIZES = (512, 1024, 2048)
_BARE_STEPS = 7


def batch_flops(config: ModernBertConfig, batch: dict[str, Tensor]) -> float:
    """For a batch of full-length sequences."""
    count, length = batch["labels"].shape
    return model_flops(config, [length] * count, float((batch["labels"] != -100).double().mean()))


def peak_rate(dtype: torch.dtype) -> float:
    """FLOPs per second of the fastest square product, by torch's default library or by oneDNN."""
    rates = []
    for size in _PRODUCT_SIZES:
        x, weight = torch.randn(2, size, size).to(dtype)
        products = {"default": partial(F.linear, weight=weight)}
        if HAS_ONEDNN_LINEAR and dtype == torch.float32:  # bfloat16 goes to oneDNN by default
            products["oneDNN"] = partial(onednn_linear, weight=weight, bias=None)
        rates += [2 * size**3 / median(seconds) for seconds in interleaved(products, [x] * 7).values()]
    return max(rates)


def bare_step_seconds(trainer: PCGMLMTrainer, batches: list[dict[str, Tensor]]) -> float:
    """Forward, backward, clipping and Muon, on batches that are ready."""
    model, optimizer = trainer.model.train(), muon_for(trainer.model, trainer.args)

    def step(batch: dict[str, Tensor]) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=trainer.args.bf16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return median(interleaved({"step": step}, batches)["step"])


def measure(preset: BudgetPreset, dtype: torch.dtype, data: Path, seconds: float, folder: str) -> list[str]:
    flags = {**wikipedia(data), **preset_flags(preset), **QUIET, "output_dir": folder}
    flags |= {"max_seq_length": SEQUENCE_LENGTH, "dropout": 0.0, "use_cpu": True, "bf16": dtype == torch.bfloat16}

    def new_trainer(steps: int) -> PCGMLMTrainer:
        return pretraining_setup(**flags, max_steps=steps)[1]()

    trainer = new_trainer(_BARE_STEPS)
    batches = [dict(batch) for batch in islice(trainer.get_train_dataloader(), _BARE_STEPS)]
    flops = sum(batch_flops(trainer.model.config, batch) for batch in batches) / len(batches)
    peaks = [peak_rate(dtype)]
    bare = bare_step_seconds(trainer, batches)
    steps = max(3, round(seconds / bare))
    trainer = new_trainer(steps)
    peaks.append(peak_rate(dtype))
    start = time.perf_counter()
    trainer.train()
    whole = (time.perf_counter() - start) / steps
    peaks.append(peak_rate(dtype))
    peak = median(peaks)
    return [
        f"{peak / 1e9:,.0f} ({min(peaks) / 1e9:,.0f} to {max(peaks) / 1e9:,.0f})",
        f"{flops / 1e9:.1f}",
        *(f"{flops / step_seconds / peak:.0%}" for step_seconds in (bare, whole)),
        f"{preset.batch_size * SEQUENCE_LENGTH / whole:,.0f}",
    ]


def run(options: Namespace) -> Table:
    yield ["preset", "type", "measured GFLOP/s", "GFLOP per step", "bare step", "whole run", "tokens per second"]
    for preset in BUDGET_PRESETS[: options.presets]:
        for name in options.dtypes:
            with tempfile.TemporaryDirectory() as folder:
                cells = measure(preset, getattr(torch, name), options.data, options.seconds, folder)
            yield [f"{preset.size}, {preset.num_layers} layers", name, *cells]
