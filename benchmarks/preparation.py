"""Preparing 20 MB and 200 MB of text, beside `run_mlm.py`'s way: `map` the tokenizer, then `map` a grouping."""

import os
import random
import tempfile
import time
from argparse import Namespace
from itertools import chain
from pathlib import Path

import datasets

from hf_pcgmlm import pretrain

from .common import BERT, Table, in_fresh_process, lines, sampled_memory, tokenizer


def write_text(source: Path, path: Path, megabytes: int) -> None:
    """The source's lines, each time with the words in a new order, so that none repeats."""
    rng, paragraphs = random.Random(0), [line.split() for line in lines(source)]
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            file.writelines(" ".join(rng.sample(words, len(words))) + "\n" for words in paragraphs)


def run_mlm_way(path: str, cache: str) -> None:
    tok = tokenizer()

    def group(batch: dict[str, list[list[int]]]) -> dict[str, list[list[int]]]:
        joined = {name: list(chain.from_iterable(column)) for name, column in batch.items()}
        return {name: [flat[at : at + 128] for at in range(0, len(flat) - 127, 128)] for name, flat in joined.items()}

    text = datasets.load_dataset("text", data_files=path, split="train", cache_dir=cache)
    tokens = text.map(
        lambda batch: tok(batch["text"], return_special_tokens_mask=True), batched=True, remove_columns=["text"]
    )
    tokens.map(group, batched=True)


def measure(way: str, path: str, cache: str) -> tuple[float, float, float]:
    """Seconds, cores in use, and the peak of the whole process in MB."""
    before, start = sum(os.times()[:2]), time.perf_counter()
    with sampled_memory() as samples:
        if way == "run_mlm":
            run_mlm_way(path, cache)
        else:
            choice = {"tokenizer_name": BERT} if way in ("given", "documents") else {"vocab_size": 30522}
            choice |= {"packing": "documents", "max_seq_length": 512} if way == "documents" else {}
            pretrain(train_file=path, dry_run=True, cache_dir=cache, **choice)
    seconds = time.perf_counter() - start
    return seconds, (sum(os.times()[:2]) - before) / seconds, max(samples)


def run(options: Namespace) -> Table:
    yield ["way", "20 MB", "200 MB", "time grows", "memory grows", "cores busy"]
    ways = {
        "run_mlm": "`run_mlm.py`'s, BERT's tokenizer",
        "given": "ours, BERT's tokenizer",
        "documents": "the same, `--packing documents` at sequence length 512",
        "trained": "ours, training a tokenizer",
        "cached": "ours, cached",
    }
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{size}.txt") for size in (20, 200)]
        for path in paths:
            write_text(options.data / "wikitext2-valid.txt", path, int(path.stem))
        for way, label in ways.items():
            small, large = (in_fresh_process(measure, way, str(path), f"{folder}/cache") for path in paths)
            cells = [f"{seconds:.1f} s, {peak:.0f} MB" for seconds, _, peak in (small, large)]
            yield [label, *cells, f"{large[0] / small[0]:.1f}x", f"{large[2] / small[2]:.2f}x", f"{large[1]:.1f}"]
