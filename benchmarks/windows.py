"""A new model's forward pass and training step on long sequences, beside transformers' ModernBERT with its config."""

import time
from argparse import Namespace
from statistics import median

import torch
import transformers

from hf_pcgmlm import PCGModernBertForMaskedLM
from hf_pcgmlm.model.modernbert.models import preset_shape

from .common import Table, in_fresh_process, sampled_memory, stepper

TOKENS = 8192  # in each batch


def measure(is_ours: bool, trains: bool, length: int, threads: int) -> tuple[float, float]:
    """Seconds and megabytes. A forward pass is the encoder's; a training step predicts 30% of the tokens."""
    torch.set_num_threads(threads)
    shape = {"vocab_size": 8000, "hidden_size": 128, "num_hidden_layers": 4, **preset_shape(4, 128, 0.0, 128)}
    ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.ModernBertConfig(**shape, **ids, sparse_prediction=not is_ours)
    model = (PCGModernBertForMaskedLM if is_ours else transformers.ModernBertForMaskedLM)(config).train(trains)
    inputs = torch.randint(5, 8000, (TOKENS // length, length))
    batch = {"input_ids": inputs, "labels": inputs.masked_fill(torch.rand(inputs.shape) > 0.3, -100)}
    step, seconds = stepper(model) if trains else torch.no_grad()(lambda _: model.model(inputs)), []
    with sampled_memory() as samples:
        for _ in range(4):
            start = time.perf_counter()
            step(batch)
            seconds.append(time.perf_counter() - start)
    return median(seconds[1:]), max(samples) - samples[0]


def run(options: Namespace) -> Table:
    yield ["", "length", "ours, ms", "times transformers' speed", "ours, MB", "share of transformers' memory"]
    for trains in (False, True):
        for length in (512, 2048, 8192):
            ours, theirs = (in_fresh_process(measure, x, trains, length, options.threads) for x in (True, False))
            cells = [f"{1000 * ours[0]:,.0f}", f"{theirs[0] / ours[0]:.1f}", f"{ours[1]:,.0f}"]
            cells.append(f"{ours[1] / theirs[1]:.2f}")
            yield ["training step" if trains else "forward pass", f"{length:,}", *cells]
