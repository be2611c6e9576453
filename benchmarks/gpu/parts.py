"""The parts of `make gpu`. Each ends within eight minutes, and writes its rows to a file as they come."""

import os
import platform
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import transformers

from . import parity, speed, workflows
from .workers import Check, run_checks

_SECONDS = 450
_BYTES_PER_WORKFLOW = 1 << 32


def _named(*checks: Check) -> dict[str, Check]:
    return {getattr(check, "func", check).__name__.replace("_", " "): check for check in checks}


def _checks(part: str, device: torch.device, options: Namespace) -> tuple[dict[str, Check], int]:
    """Return a part's checks, and how many run at once. A CPU runs a few; the test suite covers the rest there."""
    on_gpu, at_once = device.type == "cuda", max(2, (os.cpu_count() or 1) // 2)
    if part.endswith("speed"):
        return speed.checks("BERT" if part == "bert_speed" else "ModernBERT", device, options.output_dir / "speed.lock")
    if on_gpu:
        at_once = max(1, min(at_once, torch.cuda.get_device_properties(device).total_memory // _BYTES_PER_WORKFLOW))
    checks = {
        "parity": parity.CHECKS,
        "train": [workflows.train_eval_and_fill, workflows.finetune_predict_and_distill],
        "budget": [partial(workflows.budget, train_file=options.train_file)] * on_gpu,
        "workflows": workflows.OTHERS * on_gpu,
    }
    return _named(*checks[part]), at_once


def run_parts(parts: Sequence[str], options: Namespace) -> int:
    device, failed, folder = torch.device(options.device), False, Path(options.output_dir)
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU; `make gpu DEVICE=cpu` runs small without one")
    os.environ["HF_HUB_OFFLINE"] = "1"
    folder.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, transformers {transformers.__version__}"
    for part in parts:
        (checks, at_once), started = _checks(part, device, options), time.monotonic()
        with (folder / f"{part}.md").open("w", buffering=1) as file:
            for out in (file, sys.stdout):
                print(f"\n## {part}\n\n{card}; {versions}\n\n| check | result | report |\n|---|---|---|", file=out)
            for name, result, report in run_checks(checks, device, at_once, _SECONDS):
                failed |= result == "FAILED"
                for out in (file, sys.stdout):
                    print(
                        f"| {name} | {result} | {report} ({time.monotonic() - started:.0f} s) |", file=out, flush=True
                    )
    print(f"\n{'FAILED' if failed else 'All passed'}. The reports are in {folder}")
    return failed
