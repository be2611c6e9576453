"""python -m benchmarks [NAME ...] prints the tables of docs/performance.md and docs/downstream.md."""

import argparse
import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

NAMES = (
    "collator",
    "step",
    "memory",
    "inference",
    "convergence",
    "preparation",
    "startup",
    "finetuning",
    "objectives",
    "start",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default the first two")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder with the corpora")
    parser.add_argument("--sizes", nargs="+", default=["tiny", "mini", "base"], choices=["tiny", "mini", "base"])
    parser.add_argument("--no_alternatives", action="store_true", help="in `step`, time only ours and stock")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown benchmark {min(unknown)}")
    if not (options.data / "wikitext2-valid.txt").is_file():
        parser.error(f"{options.data} has no wikitext2-valid.txt; docs/performance.md lists the files for --data")
    torch.set_num_threads(2)
    transformers.logging.set_verbosity_error()
    out = sys.stdout
    for name in options.names or NAMES[:2]:
        print(f"\n## {name}\n", flush=True)
        with redirect_stdout(sys.stderr):
            for number, cells in enumerate(importlib.import_module(f".{name}", __package__).run(options)):
                rule = "\n" + "|---" * len(cells) + "|" if number == 0 else ""
                print(f"| {' | '.join(cells)} |{rule}", file=out, flush=True)


if __name__ == "__main__":
    main()
