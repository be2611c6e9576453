"""Checks and measures one CUDA card, offline. With `--device cpu`, the same code runs on small models."""

import argparse
import platform
import sys
import time
from pathlib import Path

import torch
import transformers

from . import parity, speed, workflows

PARTS = ("parity", "workflows", "budget", "speed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--train_file", type=Path, help="the text for `budget`; by default, generated text")
    options = parser.parse_args()
    device, parts = torch.device(options.device), options.parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}")
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; `make gpu DEVICE=cpu` runs small without one")
    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{card}; Python {platform.python_version()}, torch {torch.__version__}", end=", ")
    print(f"transformers {transformers.__version__}", flush=True)

    started, failed = time.monotonic(), False
    checks = [*(parity.CHECKS if "parity" in parts else ()), *(workflows.for_device(device) * ("workflows" in parts))]
    rounds = [checks]
    if "budget" in parts and device.type == "cuda":  # it is timed, so it has the card to itself
        rounds.append([workflows.budget_on(options.train_file)])
    for name, passed, report in (outcome for each in rounds for outcome in workflows.run_all(each, device)):
        failed |= not passed
        print(f"{'ok    ' if passed else 'FAILED'} {name}: {report}", flush=True)
    if "speed" in parts:
        failed |= not speed.report(device)
    print(f"{'FAILED' if failed else 'All passed'}, in {time.monotonic() - started:.0f} s")
    return failed


if __name__ == "__main__":
    sys.exit(main())
