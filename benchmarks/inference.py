"""A forward pass with full logits in eval mode, beside transformers'."""

from argparse import Namespace
from statistics import median

import torch

from .common import SIZES, Table, baseline, full_sequences, interleaved, ours, tokenizer, varying_sequences


@torch.no_grad()
def run(options: Namespace) -> Table:
    yield [
        "model",
        "one sentence of 9 tokens",
        "two short sentences",
        "one sequence of 128",
        "padded batch",
        "full batch",
    ]
    path, tok = options.data / "wikitext2-valid.txt", tokenizer()
    full, varying = full_sequences(path, 128), varying_sequences(path, 128)
    short = tok(["The capital of France is [MASK].", "It [MASK]."])["input_ids"]
    for size in options.sizes:
        mine, peer, count, cells = ours(size).eval(), baseline(size).eval(), SIZES[size][2], []
        contenders = {
            name: lambda batch, model=model: model(**batch) for name, model in (("baseline", peer), ("ours", mine))
        }
        for sequences in (short[:1], short, full[:1], varying[:count], full[:count]):
            batch = tok.pad({"input_ids": sequences}, return_tensors="pt")
            repeats = 9 if len(sequences) > 2 else 25 if size == "base" else 100
            peers, own = map(median, interleaved(contenders, [batch] * repeats).values())
            cells.append(f"{peers / own:.2f}x")
        yield [size, *cells]
