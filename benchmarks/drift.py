"""Memory over a long run on batches of varying length, with oneDNN's caches capped and at their default size."""

import os
from argparse import Namespace
from pathlib import Path
from unittest import mock

from hf_pcgmlm import PCGMLMCollator
from hf_pcgmlm.model.ops.linear import limit_onednn_caches

from .common import Table, in_fresh_process, ours, private_megabytes, stepper, tokenizer, varying_sequences

MARKS = (100, 200, 400)


def megabytes(path: Path) -> list[str]:
    limit_onednn_caches()
    sequences, step, collator, seen = (
        varying_sequences(path, 128),
        stepper(ours("tiny")),
        PCGMLMCollator(tokenizer(), seed=0),
        [],
    )
    for number in range(1, MARKS[-1] + 1):
        step(collator([sequences[(7 * number + at) % len(sequences)] for at in range(8)]))
        seen += [f"{private_megabytes():,.0f}"] * (number in MARKS)
    return seen


def run(options: Namespace) -> Table:
    yield ["oneDNN's caches", *(f"MB after {mark} steps" for mark in MARKS)]
    defaults = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "1024")
    for name, environment in {"capped": {}, "default": defaults}.items():
        with mock.patch.dict(os.environ, environment):
            yield [name, *in_fresh_process(megabytes, options.data / "wikitext2-valid.txt")]
