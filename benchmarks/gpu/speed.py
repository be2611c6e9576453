"""Tokens per second of a training step, and the share of the card's measured peak that the model's FLOPs are."""

import fcntl
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

from ..flops import model_flops
from .models import SMALL, batches, build, half_type, sequences
from .workers import Check

OURS = "hf-pcgmlm"
_BATCHES, _MASK_RATE = 4, 0.15
_BYTES_PER_TOKEN = 900_000  # about what a base model takes in transformers, so this bounds the batch and the jobs


@dataclass(frozen=True)
class Case:
    family: str
    length: int
    varying: bool
    tokens: int  # in a batch, with padding

    def examples(self) -> list[list[list[int]]]:
        torch.manual_seed(1)
        return [sequences(self.tokens // self.length, self.length, self.varying) for _ in range(_BATCHES)]

    def runners(self, device: torch.device) -> list[str]:
        """Ours, and transformers with each attention that may be its best. BERT needs no mask for a window."""
        flash = ["flash_attention_2"] * transformers.utils.is_flash_attn_2_available()
        flex = ["flex_attention"] * (self.family == "ModernBERT" and device.type == "cuda")
        return [OURS, "sdpa", *flex, *flash]


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The median of five calls, after one that warms up."""
    times = []
    for _ in range(6 if device.type == "cuda" else 2):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def peak_flops(device: torch.device) -> float:
    size, dtype = (8192, half_type(device)) if device.type == "cuda" else (512, torch.float32)
    x = torch.randn(size, size, device=device, dtype=dtype)
    return 10 * 2 * size**3 / _seconds(lambda: [(x @ x).shape for _ in range(10)], device)


def _measure(case: Case, runner: str, lock: Path, device: torch.device, folder: Path) -> str:
    """Time the steps eager and then compiled.

    Processes share the lock while they compile, and hold it alone to time. The system releases it if one dies.
    """
    on_gpu, passes, results = device.type == "cuda", {}, []
    settings = {} if runner == OURS else {"attn_implementation": runner}
    if runner != OURS and case.family == "ModernBERT":
        settings["sparse_prediction"] = True  # its head then skips the positions without a label too

    def one_pass(forward: Callable) -> None:
        for batch in arguments:
            with torch.autocast(device.type, half_type(device), enabled=on_gpu):
                loss = forward(**batch).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        model = build(case.family, runner == OURS, **settings, **({} if on_gpu else SMALL)).to(device)
        examples, optimizer = case.examples(), torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        arguments, lengths = batches(model, device, examples), [len(ids) for batch in examples for ids in batch]
        scaler = torch.amp.GradScaler(device.type, enabled=half_type(device) == torch.float16)
        compiled = torch.compile(model, backend="inductor" if on_gpu else "eager")
        for name, forward in {"eager": model, "compiled": compiled}.items():
            try:
                one_pass(forward)
                passes[name] = forward
            except Exception as error:  # transformers may lack an attention on this card, or fail to compile it
                if runner == OURS:
                    raise
                results.append(f"{name}: {type(error).__name__}")
            torch.cuda.empty_cache()
        fcntl.flock(file, fcntl.LOCK_UN)
        fcntl.flock(file, fcntl.LOCK_EX)
        peak, flops = peak_flops(device), model_flops(model.config, lengths, _MASK_RATE)
        for name, forward in passes.items():
            seconds = _seconds(partial(one_pass, forward), device)
            results.append(
                f"{name}: {sum(lengths) / seconds:,.0f} tokens per second, {flops / seconds / peak:.0%} of peak"
            )
    return "; ".join([*results, f"the peak is {peak / 1e12:.3g} TFLOP/s, and a batch has {case.tokens:,} positions"])


def checks(family: str, device: torch.device, lock: Path) -> tuple[dict[str, Check], int]:
    """Return a check for each case and runner, and how many of them the card holds at once."""
    cases, at_once = [Case(family, 128, True, 256)] * (family == "ModernBERT"), 2
    if device.type == "cuda":
        fitting = torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_TOKEN
        tokens = min(16384, max(1024, 1 << (fitting // 2).bit_length() - 1))
        lengths = (1024, 1024) if family == "ModernBERT" else (128, 512)
        cases = [Case(family, length, varying, tokens) for length, varying in zip(lengths, (False, True), strict=True)]
        at_once = max(1, min(fitting // tokens, (os.cpu_count() or 1) // 2))
    found: dict[str, Check] = {}
    for case in cases:
        for runner in case.runners(device):
            name = (
                f"{family}, {'up to ' * case.varying}{case.length:,} tokens, {'transformers with ' * (runner != OURS)}"
            )
            found[name + runner] = partial(_measure, case, runner, lock)
    return found, at_once
