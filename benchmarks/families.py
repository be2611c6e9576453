"""`speed_up` on transformers' models, beside our own class and the unchanged model, without oneDNN's products."""

import copy
from argparse import Namespace
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import transformers

from hf_pcgmlm import PCGMLMCollator, speed_up
from hf_pcgmlm.model.ops import linear

from .common import BERT, Table, baseline, interleaved, lines, ours, stepper, tokenizer

PUBLIC = ("FacebookAI/roberta-base", "answerdotai/ModernBERT-base")


def ratio(options: Namespace, name: str, fast: Any, peer: Any, batch_size: int, steps: int) -> list[str]:
    texts = lines(options.data / "wikitext2-valid.txt")[::7][: batch_size * steps]
    ids = tokenizer(name)(texts, truncation=True, max_length=128)["input_ids"]
    batches = [dict(PCGMLMCollator(tokenizer(name), seed=0)(ids[at::steps])) for at in range(steps)]
    both, half = {"fast": stepper(fast.train()), "peer": stepper(peer.train())}, -(-steps // 2)
    # Whoever meets a shape first pays for its memory and its code, so each goes first on half of the batches.
    turns = interleaved(both, batches[:half]), interleaved(dict(reversed(both.items())), batches[half:])
    ratios = [median(peer / fast for fast, peer in zip(turn["fast"], turn["peer"], strict=True)) for turn in turns]
    filled = sum(map(len, ids)) / sum(batch["input_ids"].numel() for batch in batches)
    return [f"{filled:.0%}", f"{geometric_mean(ratios):.2f}x"]


def run(options: Namespace) -> Table:
    yield ["`speed_up` on", "beside", "batches filled", "speed"]
    with mock.patch.object(linear, "PREFER_ONEDNN", False):  # whose code for a new shape the first would pay for both
        yield [
            "BertForMaskedLM, tiny",
            "our class",
            *ratio(options, BERT, speed_up(baseline("tiny")), ours("tiny"), 16, 20),
        ]
        for name in PUBLIC:
            model = transformers.AutoModelForMaskedLM.from_pretrained(name)
            yield [name, "transformers", *ratio(options, name, speed_up(copy.deepcopy(model)), model, 8, 3)]
