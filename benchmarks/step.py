"""A whole training step beside transformers' BERT and its strongest alternatives."""

from argparse import Namespace
from collections.abc import Callable
from statistics import median

import torch
import transformers
from transformers import PreTrainedModel

from hf_pcgmlm import PCGMLMCollator

from .common import (
    SIZES,
    Table,
    baseline,
    dimensions,
    full_sequences,
    interleaved,
    ours,
    stepper,
    tokenizer,
    varying_sequences,
)

ALTERNATIVES = ["ours, oneDNN off", "baseline, compiled", "ModernBERT, sparse", "baseline, by length"]


def modernbert(size: str) -> PreTrainedModel:
    """Its gated feed-forward has three matrices, so two thirds of the inner width gives BERT's parameter count."""
    shape = dimensions(size)
    shape["intermediate_size"] = shape["intermediate_size"] * 2 // 3 // 16 * 16
    ids = {"pad_token_id": 0, "bos_token_id": 101, "cls_token_id": 101, "eos_token_id": 102, "sep_token_id": 102}
    dropout = dict.fromkeys(("attention_dropout", "mlp_dropout", "embedding_dropout"), 0.1)
    return transformers.ModernBertForMaskedLM(
        transformers.ModernBertConfig(vocab_size=30522, sparse_prediction=True, **shape, **ids, **dropout)
    )


def gradient_gap(mine: PreTrainedModel, peer: PreTrainedModel, batch: dict[str, torch.Tensor]) -> float:
    """The largest difference in the loss or any gradient, with dropout off."""
    losses = [model.eval()(**batch, skip_logits=True).loss for model in (mine, peer)]
    sum(losses).backward()
    gaps = [(a.grad - b.grad).abs().max() for a, b in zip(mine.parameters(), peer.parameters(), strict=True)]
    for model in (mine, peer):
        model.train().zero_grad()
    return max(abs(losses[0] - losses[1]), *gaps).item()


def without_onednn(step: Callable[[dict], None], batch: dict) -> None:
    torch.backends.mkldnn.enabled = False
    step(batch)
    torch.backends.mkldnn.enabled = True


def measure(size: str, options: Namespace) -> Table:
    path, collator, batch_size = (
        options.data / "wikitext2-valid.txt",
        PCGMLMCollator(tokenizer(), seed=0),
        SIZES[size][2],
    )
    count = 5 if size == "base" else 9
    mine, peer = ours(size), baseline(size)
    gap = gradient_gap(mine, peer, collator(varying_sequences(path, 128)[:batch_size]))
    steps = {"baseline": stepper(peer), "ours": stepper(mine)}
    if not options.no_alternatives:
        torch.compiler.reset()
        others = [torch.compile(baseline(size)), modernbert(size)]
        steps |= dict(
            zip(ALTERNATIVES, [lambda batch: without_onednn(steps["ours"], batch), *map(stepper, others)], strict=False)
        )
    for kind, sequences in (("full", full_sequences(path, 128)), ("padded", varying_sequences(path, 128))):
        sequences = sequences[: count * batch_size]
        batches, grouped = (
            [dict(collator(order[at : at + batch_size])) for at in range(0, len(sequences), batch_size)]
            for order in (sequences, sorted(sequences, key=len))
        )
        contenders = {name: lambda pair, step=step: step(pair[0]) for name, step in steps.items()}
        if kind == "padded" and not options.no_alternatives:
            contenders[ALTERNATIVES[-1]] = lambda pair: steps["baseline"](pair[1])
        seconds = interleaved(contenders, list(zip(batches, grouped, strict=True)))
        ratios = {name: median(seconds["baseline"]) / median(values) for name, values in seconds.items()}
        if ALTERNATIVES[-1] in ratios:  # its batches differ widely in size, so their total counts
            ratios[ALTERNATIVES[-1]] = sum(seconds["baseline"]) / sum(seconds[ALTERNATIVES[-1]])
        filled = sum(map(len, sequences)) / sum(batch["input_ids"].numel() for batch in batches)
        cells = [f"{ratios[name]:.1f}x" if name in ratios else "" for name in ALTERNATIVES]
        cells[0] = cells[0] and f"**{cells[0]}**"  # what most processors will see
        yield [
            size,
            f"{kind}, {filled:.0%}",
            f"{median(seconds['baseline']) * 1e3:,.0f}",
            f"{ratios['ours']:.1f}x",
            *cells,
            f"{gap:.0e}",
        ]


def run(options: Namespace) -> Table:
    yield ["model", "batches, filled", "baseline, ms", "ours", *ALTERNATIVES, "gap to baseline"]
    for size in options.sizes:
        yield from measure(size, options)
