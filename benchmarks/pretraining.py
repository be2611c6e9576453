"""The tokens per second of whole pretraining runs, beside the last release, alone and beside one busy process."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import torch
import torch.nn.functional as F
from transformers import ModernBertConfig

from hf_pcgmlm.model.modernbert.models import preset_shape
from hf_pcgmlm.model.ops.internals import HAS_ONEDNN_LINEAR, onednn_linear

from .common import Table, interleaved, ratios
from .flops import model_flops
from .release import RELEASE, pretrainer

_STEPS, _BUSY_STEPS = 40, 10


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


def run(options: Namespace) -> Table:
    config = ModernBertConfig(vocab_size=8000, hidden_size=128, num_hidden_layers=4, **preset_shape(4, 128, 0.0, 128))
    flops, speeds = model_flops(config, [128], 0.3) / 128, {}
    flags = {"train_file": options.data / "wikitext2-valid.txt", "init": "neighbours", "do_eval": False}
    flags["bf16"] = options.bf16
    with pretrainer(None, options.threads) as ours, pretrainer(RELEASE, options.threads) as release:
        for train in (ours, release):
            train(**flags, max_steps=2)
        peak = peak_rate(options.bf16)
        for steps, load in ((_STEPS, nullcontext()), (_BUSY_STEPS, busy_process())):
            with load:
                pairs = [[train(**flags, max_steps=steps) for train in (ours, release)] for _ in range(options.pairs)]
            speeds[steps] = [[each["train_tokens_per_second"] for each in side] for side in zip(*pairs, strict=True)]
    yield ["code", "tokens per second", "times 0.3.0", f"share of {peak / 1e9:.0f} GFLOP/s", "slower when busy"]
    for name, alone, busy in zip(("today's", "0.3.0"), speeds[_STEPS], speeds[_BUSY_STEPS], strict=True):
        share = f"{median(alone) * flops / peak:.0%}"
        yield [name, f"{median(alone):,.0f}", ratios(alone, speeds[_STEPS][1]), share, ratios(alone, busy)]
