"""A whole training step beside transformers' BERT, with the same weights and batches."""

from argparse import Namespace
from statistics import median

import torch
from transformers import PreTrainedModel

from hf_pcgmlm import PCGMLMCollator

from .common import (
    SIZES,
    Table,
    baseline,
    full_sequences,
    interleaved,
    ours,
    ratios,
    stepper,
    tokenizer,
    varying_sequences,
)


def gradient_gap(mine: PreTrainedModel, peer: PreTrainedModel, batch: dict[str, torch.Tensor]) -> float:
    """The largest difference in the loss or any gradient, with dropout off."""
    losses = [model.eval()(**batch, skip_logits=True).loss for model in (mine, peer)]
    sum(losses).backward()
    gaps = [(a.grad - b.grad).abs().max() for a, b in zip(mine.parameters(), peer.parameters(), strict=True)]
    for model in (mine, peer):
        model.train().zero_grad()
    return max(abs(losses[0] - losses[1]), *gaps).item()


def run(options: Namespace) -> Table:
    yield ["model", "batches", "transformers, ms", "times as fast", "largest difference"]
    path, collator = options.data / "wikitext2-valid.txt", PCGMLMCollator(tokenizer(), seed=0)
    for size in options.sizes:
        mine, peer, count = ours(size), baseline(size), SIZES[size][2]
        gap = gradient_gap(mine, peer, collator(varying_sequences(path, 128)[:2]))
        steps = {"peer": stepper(peer), "ours": stepper(mine)}
        for kind, sequences in (("full", full_sequences(path, 128)), ("padded", varying_sequences(path, 128))):
            batches = [dict(collator(sequences[i * count :][:count])) for i in range(options.pairs)]
            theirs, own = interleaved(steps, batches).values()
            yield [size, kind, f"{median(theirs) * 1e3:,.0f}", ratios(theirs, own), f"{gap:.0e}"]
