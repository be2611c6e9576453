"""Memory over a long run on ragged rows, with oneDNN's caches as we cap them and as they come."""

import os
from argparse import Namespace
from pathlib import Path
from unittest import mock

from hf_pcgmlm import PCGMLMCollator
from hf_pcgmlm.model.ops.linear import limit_onednn_caches

from .common import Table, in_fresh_process, ours, private_megabytes, ragged_rows, stepper, tokenizer

MARKS = (100, 200, 400)


def megabytes(path: Path) -> list[str]:
    limit_onednn_caches()
    rows, step, collator, seen = ragged_rows(path, 128), stepper(ours("tiny")), PCGMLMCollator(tokenizer(), seed=0), []
    for number in range(1, MARKS[-1] + 1):
        step(collator([rows[(7 * number + at) % len(rows)] for at in range(8)]))
        seen += [f"{private_megabytes():,.0f}"] * (number in MARKS)
    return seen


def run(options: Namespace) -> Table:
    yield ["oneDNN's caches", *(f"MB after {mark} steps" for mark in MARKS)]
    stock = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "1024")
    for name, environment in {"capped": {}, "as they come": stock}.items():
        with mock.patch.dict(os.environ, environment):
            yield [name, *in_fresh_process(megabytes, options.data / "wikitext2-valid.txt")]
