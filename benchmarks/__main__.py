"""python -m benchmarks [NAME ...] prints the tables of the docs."""

import argparse
import importlib
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

from .common import GOOGLE, LABELLED

NAMES = ("collator", "step", "families", "memory", "drift", "inference", "preparation", "startup")
NAMES += (
    "initialization",
    "vectors",
    "quality",
    "budgets",
    "race",
    "presets",
    "adaptation",
    "finetuning",
    "defaults",
    "long_text",
    "windows",
    "objectives",
    "utilization",
    "deadline",
)
GROUPS = {"quality": ("budgets", "race")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default the first two")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder with the corpora")
    parser.add_argument("--sizes", nargs="+", default=["tiny", "mini", "base"], choices=["tiny", "mini", "base"])
    parser.add_argument(
        "--no_alternatives", action="store_true", help="in `step`, time only our BERT and transformers'"
    )
    parser.add_argument(
        "--minutes", nargs="+", type=float, default=[1, 3, 10, 30], help="in `budgets`, `presets` and `deadline`"
    )
    parser.add_argument("--limit", type=float, default=30, help="in `race`, the minutes after which a run is stopped")
    parser.add_argument("--presets", type=int, default=3, help="in `presets` and `utilization`, how many to try")
    parser.add_argument("--seconds", type=float, default=60, help="in `utilization`, the length of each whole run")
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], choices=["float32", "bfloat16"], help="in `utilization`"
    )
    parser.add_argument("--models", nargs="+", default=[GOOGLE], help="in `defaults` and `long_text`")
    parser.add_argument("--tasks", nargs="+", default=list(LABELLED)[:3], choices=LABELLED, help="in `defaults`")
    parser.add_argument("--labels", nargs="+", default=["300", "all"], help="in `defaults`, how many to train on")
    parser.add_argument("--seeds", type=int, default=3, help="in `defaults`")
    parser.add_argument("--parts", nargs="+", choices=["losses", "reach", "tagging", "needle"], help="in `long_text`")
    parser.add_argument("--epochs", type=float, help="in `long_text`, of the tagger; by default finetune's own")
    parser.add_argument("--threads", type=int, default=2, help="how many threads torch uses")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown benchmark {min(unknown)}")
    if not (options.data / "wikitext2-valid.txt").is_file():
        parser.error(f"{options.data} has no wikitext2-valid.txt; docs/performance.md lists the files for --data")
    torch.set_num_threads(options.threads)
    transformers.logging.set_verbosity_error()
    out = sys.stdout
    for name in [name for asked in options.names or NAMES[:2] for name in GROUPS.get(asked, [asked])]:
        print(f"\n## {name}\n", flush=True)
        with redirect_stdout(sys.stderr):
            for number, cells in enumerate(importlib.import_module(f".{name}", __package__).run(options)):
                rule = "\n" + "|---" * len(cells) + "|" if number == 0 else ""
                print(f"| {' | '.join(cells)} |{rule}", file=out, flush=True)


if __name__ == "__main__":
    main()
