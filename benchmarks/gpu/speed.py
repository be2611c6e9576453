"""Tokens per second of a training step, and the share of the card's measured peak that the model's FLOPs are."""

import multiprocessing
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
import transformers

from ..flops import model_flops
from .models import SMALL, batches, build, half_type, sequences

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


def _measure(
    case: Case, runner: str, device: torch.device, ready: Callable[[], object], turn: AbstractContextManager
) -> list[tuple[float, float] | str]:
    """Eager and then compiled: tokens and FLOPs per second, or why there are none.

    Several processes compile at once. When all are `ready`, they take a `turn` each on the card.
    """
    on_gpu, passes, results = device.type == "cuda", [], []
    try:
        settings = {} if runner == OURS else {"attn_implementation": runner}
        if runner != OURS and case.family == "ModernBERT":
            settings["sparse_prediction"] = True  # its head then skips the positions without a label too
        model = build(case.family, runner == OURS, **settings, **({} if on_gpu else SMALL)).to(device)
        examples, optimizer = case.examples(), torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        arguments, lengths = batches(model, device, examples), [len(ids) for batch in examples for ids in batch]
        scaler = torch.amp.GradScaler(device.type, enabled=half_type(device) == torch.float16)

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

        for forward in (model, torch.compile(model, backend="inductor" if on_gpu else "eager")):
            one_pass(forward)
            passes.append(forward)
            torch.cuda.empty_cache()
    except Exception as error:  # an attention that this card lacks, or too little memory
        traceback.print_exc()
        problem = type(error).__name__
    torch.cuda.empty_cache()
    ready()
    with turn:
        for forward in passes:
            seconds = _seconds(lambda forward=forward: one_pass(forward), device)
            results.append((sum(lengths) / seconds, model_flops(model.config, lengths, _MASK_RATE) / seconds))
        torch.cuda.empty_cache()
    return results + [problem for _ in range(2 - len(results))]


def _measure_all(jobs: list[tuple[Case, str]], device: torch.device, at_once: int) -> Iterator[list]:
    """With `at_once` 0, in this process."""
    if not at_once:
        yield from (_measure(*job, device, lambda: None, nullcontext()) for job in jobs)
        return
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager:
        for start in range(0, len(jobs), at_once):
            wave = jobs[start : start + at_once]
            ready, turn = manager.Barrier(len(wave)).wait, manager.Lock()
            with ProcessPoolExecutor(len(wave), context) as pool:
                futures = [pool.submit(_measure, *job, device, ready, turn) for job in wave]
                yield from (future.result() for future in futures)


def report(device: torch.device) -> bool:
    """Print the table. Returns whether our models ran in every case."""
    cases, at_once = [Case("ModernBERT", 128, True, 256)], 0
    if device.type == "cuda":
        fitting = torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_TOKEN
        tokens = min(16384, max(1024, 1 << (fitting // 2).bit_length() - 1))
        cases = [Case("ModernBERT", 1024, False, tokens), Case("ModernBERT", 1024, True, tokens)]
        cases += [Case("BERT", 128, False, tokens), Case("BERT", 512, True, tokens)]
        at_once = max(1, min(fitting // tokens, (os.cpu_count() or 1) // 2))
    peak, jobs = peak_flops(device), [(case, runner) for case in cases for runner in case.runners(device)]
    print(f"\nThe measured peak is {peak / 1e12:.3g} TFLOP/s. A batch has {cases[0].tokens:,} positions.\n", flush=True)
    print("| model | length | runs as | tokens per second | share of peak | compiled | share of peak |")
    print("|---" * 7 + "|")
    torch.cuda.empty_cache()
    all_ran = True
    for (case, runner), found in zip(jobs, _measure_all(jobs, device, at_once), strict=True):
        cells = [case.family, f"{'up to ' * case.varying}{case.length:,}"]
        cells.append(runner if runner == OURS else f"transformers, {runner}")
        for each in found:
            cells += [each, ""] if isinstance(each, str) else [f"{each[0]:,.0f}", f"{each[1] / peak:.0%}"]
            all_ran &= runner != OURS or not isinstance(each, str)
        print(f"| {' | '.join(cells)} |", flush=True)
    return all_ran
