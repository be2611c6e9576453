"""Training steps and predictions of models of three sizes, beside the last release, alone and beside a busy process.

A prediction is one call of `hf_pcgmlm.predict`, which loads the model too.
"""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

from hf_pcgmlm.model.ops.internals import HAS_ONEDNN_LINEAR, onednn_linear

from .common import Table, interleaved, ratios, save_random_model, sentences_of
from .flops import model_flops
from .release import RELEASE, worker

# A model; its sequences' length and number in pretraining; its sentences in a step of fine-tuning, and to predict.
_ROWS = [("tiny", 128, 32, 32, 1000), ("tiny", 2048, 2, 0, 4), ("MiniLM", 128, 8, 16, 128), ("base", 128, 2, 8, 24)]
_WORDS_OF_LONG_TEXT = 1500


def peak_rate(bf16: bool) -> float:
    """FLOPs per second of the fastest square product, by torch's default library or by oneDNN."""
    rates = []
    for size in (512, 1024, 2048):
        x, weight = torch.randn(2, size, size, dtype=torch.bfloat16 if bf16 else torch.float32)
        products = {"default": partial(F.linear, weight=weight)}
        products |= {"oneDNN": partial(onednn_linear, weight=weight, bias=None)} if HAS_ONEDNN_LINEAR else {}
        rates += [2 * size**3 / median(seconds) for seconds in interleaved(products, [x] * 7).values()]
    return max(rates)


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _batch(lengths: list[int], vocab_size: int, is_tagging: bool) -> dict[str, list]:
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(5, vocab_size, mask.shape) * mask
    labels = (ids % 3).where(mask, -100) if is_tagging else ids.where(torch.rand(ids.shape) < 0.3, -100)
    return {"input_ids": ids.tolist(), "attention_mask": mask.long().tolist(), "labels": labels.tolist()}


def _workloads(options: Namespace, root: str) -> Iterator[tuple[str, str, dict[str, Any], float]]:
    """Yield each one's title, its function in worker.py, that function's arguments, and its FLOPs if it trains."""
    sentences = sentences_of(options.data / "ncbi-disease-dev.tsv")
    for size, length, count, tagged, predicted in _ROWS:
        folders = {head: f"{root}/{size}-{length}-{head}" for head in ("MaskedLM", "TokenClassification")}
        config, _ = (save_random_model(size, head, folder, options.data, length) for head, folder in folders.items())
        prefix, texts = "PCGBertFor" if config.model_type == "bert" else "PCGModernBertFor", sentences[:predicted]
        lengths = {"MaskedLM": [length] * count, "TokenClassification": [len(x) // 4 + 2 for x in sentences[:tagged]]}
        for (head, folder), work, dropout in zip(
            folders.items(), ("pretraining", "fine-tuning"), (0.0, 0.1), strict=True
        ):
            if lengths[head]:
                arguments = {"folder": folder, "class_name": prefix + head, "dropout": dropout, "bf16": options.bf16}
                arguments["batch"] = _batch(lengths[head], config.vocab_size, bool(dropout))
                flops = model_flops(config, lengths[head], None if dropout else 0.3)
                yield f"{size}, {work} at {max(lengths[head]):,} tokens", "step", arguments, flops
        if length > 512:
            texts = [
                " ".join(" ".join(sentences).split()[n::predicted][:_WORDS_OF_LONG_TEXT]) for n in range(predicted)
            ]
        yield f"{size}, prediction{' on long texts' * (length > 512)}", "predict", {"model": folder, "texts": texts}, 0


def run(options: Namespace) -> Table:
    peak = peak_rate(options.bf16)
    yield ["work", "seconds", "times the release", f"share of {peak / 1e9:.0f} GFLOP/s", "times the release, when busy"]
    sides = worker(None, options.threads), worker(RELEASE, options.threads)
    with tempfile.TemporaryDirectory() as root, sides[0] as ours, sides[1] as release:
        for title, name, arguments, flops in _workloads(options, root):
            contenders = {"ours": partial(ours, **arguments), "release": partial(release, **arguments)}
            own, other = interleaved(contenders, [name] * options.pairs).values()
            cells = [
                title,
                f"{median(own):.2f}",
                ratios(other, own),
                f"{flops / median(own) / peak:.0%}" * bool(flops),
                "",
            ]
            if options.threads > 1:
                with busy_process():
                    cells[-1] = ratios(*reversed(interleaved(contenders, [name] * options.pairs, 0).values()))
            yield cells
