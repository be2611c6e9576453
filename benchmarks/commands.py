"""Whole commands, from the start of Python to its exit, beside the last release. The model is the tiny preset."""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from .common import Table, interleaved, ratios, sentences_of
from .release import PRESET, RELEASE, version


def command(keywords: dict[str, Any], *arguments: object, **flags: object) -> str:
    words = [*arguments, *(f"--{name}={value}" for name, value in flags.items())]
    return subprocess.run(
        [sys.executable, "-m", "hf_pcgmlm", *map(str, words)], **keywords, check=True, capture_output=True
    ).stdout


def run(options: Namespace) -> Table:
    yield ["command", "seconds", "times the release", "the same, for its training alone"]
    sides = version(None, options.threads), version(RELEASE, options.threads)
    with tempfile.TemporaryDirectory() as root, sides[0] as ours, sides[1] as release:
        sentences = sentences_of(options.data / "bc5cdr-train.tsv")
        Path(root, "new.txt").write_text("\n".join(sentences))
        text = {"train_file": options.data / "biomed-test.jsonl.gz", "bf16": options.bf16}
        labels = {
            "train_file": options.data / "ncbi-disease-train.tsv",
            "bf16": options.bf16,
            "overwrite_output_dir": True,
        }
        commands = {
            "train": (["--json"], PRESET | text | {"max_steps": options.steps, "output_dir": f"{root}/base"}),
            "finetune": (
                [f"{root}/base", "--json"],
                labels | {"max_steps": 4 * options.steps, "output_dir": f"{root}/tagger"},
            ),
            "predict": ([f"{root}/tagger", f"{root}/new.txt"], {}),
        }
        for name, (arguments, flags) in commands.items():
            printed: dict[str, list[str]] = {"ours": [], "release": []}
            for keywords in (ours, release) if name != "finetune" else ():  # fills the caches of text and compiled code
                command(keywords, name, *arguments, **flags | ({"max_steps": 1} if flags else {}))

            def once(keywords: dict[str, Any], outputs: list[str], call: tuple[list[str], dict[str, object]]) -> None:
                outputs.append(command(keywords, *call[0], **call[1]))

            contenders = {
                "ours": partial(once, ours, printed["ours"]),
                "release": partial(once, release, printed["release"]),
            }
            own, other = interleaved(contenders, [([name, *arguments], flags)] * options.pairs, 0).values()
            inner = [[json.loads(x)["train_runtime"] for x in printed[side]] for side in ("release", "ours") if flags]
            yield [name, f"{median(own):.1f}", ratios(other, own), ratios(*inner) if inner else ""]
