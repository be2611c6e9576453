"""python -m benchmarks [NAME ...] prints the tables of docs/results.md."""

import argparse
import importlib
import os
import platform
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers

from hf_pcgmlm.training.devices import cpu_has_bfloat16

NAMES = ["commands", "prediction", "models", "runtime", "quality", "step", "collator", "windows", "race"]
NAMES += ["students", "finetuning", "few_labels"]


def processor() -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    found = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)$", info, re.M))
    name = (
        "{model name} (family {cpu family}, model {model})".format(**found) if len(found) == 3 else platform.processor()
    )
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}; by default the first two")
    parser.add_argument(
        "--data", type=lambda path: Path(path).absolute(), default="../shared/data", help="the folder with the corpora"
    )
    parser.add_argument("--threads", type=int, default=2, help="how many threads each contender uses")
    parser.add_argument("--pairs", type=int, default=5, help="how often the contenders take turns")
    parser.add_argument("--sizes", nargs="+", default=["tiny", "base"], choices=["tiny", "base"], help="in `step`")
    parser.add_argument("--texts", nargs="+", default=["biomed", "wikipedia"], help="in `race`")
    parser.add_argument("--steps", type=int, default=400, help="of pretraining, in `commands`, `quality` and `race`")
    parser.add_argument(
        "--epochs", type=float, help="in `quality` and `race`, of the tagger; by default finetune's own"
    )
    parser.add_argument(
        "--bf16",
        action=argparse.BooleanOptionalAction,
        default=cpu_has_bfloat16(),
        help="in training and in `prediction`; by default where it is native",
    )
    parser.add_argument("--rows", nargs="+", help="the rows of `finetuning` or `students` to run")
    parser.add_argument("--seeds", type=int, default=3, help="in `students`, `finetuning` and `few_labels`")
    parser.add_argument("--search", action="store_true", help="in `finetuning`, also try three learning rates")
    parser.add_argument("--work", type=Path, default="bench-runs", help="keeps the runs of `students` and `finetuning`")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown benchmark {min(unknown)}")
    if not (options.data / "wikitext2-valid.txt").is_file():
        parser.error(f"{options.data} has no wikitext2-valid.txt; docs/results.md lists the files for --data")
    torch.set_num_threads(options.threads)
    os.environ["OMP_NUM_THREADS"] = str(options.threads)  # for the processes that a benchmark starts
    transformers.logging.set_verbosity_error()
    out = sys.stdout
    print(f"{processor()}; {options.threads} threads. A ratio is a median, with its range.")
    for name in options.names or NAMES[:2]:
        print(f"\n## {name}\n", flush=True)
        with redirect_stdout(sys.stderr):
            for number, cells in enumerate(importlib.import_module(f".{name}", __package__).run(options)):
                rule = "\n" + "|---" * len(cells) + "|" if number == 0 else ""
                print(f"| {' | '.join(cells)} |{rule}", file=out, flush=True)


if __name__ == "__main__":
    main()
