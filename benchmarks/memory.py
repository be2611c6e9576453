"""Peak memory of mini steps on 32 sequences of 512 tokens, above the process with its model built."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hf_pcgmlm import PCGMLMCollator

from .common import Table, baseline, full_sequences, in_fresh_process, ours, sampled_memory, stepper, tokenizer


def peak(build: Callable[[str], Any], path: Path) -> float:
    batch, step = PCGMLMCollator(tokenizer(), seed=0)(full_sequences(path, 512)[:32]), stepper(build("mini"))
    with sampled_memory() as samples:
        step(batch)
        step(batch)  # now with the optimizer's state
    return max(samples) - samples[0]


def run(options: Namespace) -> Table:
    yield ["baseline, MB", "ours, MB", "ours / baseline"]
    peers, mine = (in_fresh_process(peak, build, options.data / "wikitext2-valid.txt") for build in (baseline, ours))
    yield [f"{peers:,.0f}", f"{mine:,.0f}", f"{mine / peers:.2f}"]
