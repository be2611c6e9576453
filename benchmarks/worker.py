"""The process of `release.worker`. Each line that it reads is a call. It uses only what every release has."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import hf_pcgmlm  # isort: skip  # before torch, as in the commands, which sets how long threads spin
import torch

pretrain, finetune = hf_pcgmlm.pretrain, hf_pcgmlm.finetune


def predict(model: str, texts: list[str]) -> int:
    return len(hf_pcgmlm.predict(model, texts))


@cache
def _trainee(folder: str, class_name: str, dropout: float) -> tuple[Any, torch.optim.Optimizer]:
    model = getattr(hf_pcgmlm, class_name).from_pretrained(folder).train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = dropout
    return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def step(folder: str, class_name: str, dropout: float, bf16: bool, batch: dict[str, list]) -> None:
    """A whole training step: forward, backward, clipping, fused AdamW."""
    model, optimizer = _trainee(folder, class_name, dropout)
    with torch.autocast("cpu", enabled=bf16):
        loss = model(**{name: torch.tensor(values) for name, values in batch.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    functions: dict[str, Callable[..., object]] = {each.__name__: each for each in (pretrain, finetune, predict, step)}
    for name, options in map(json.loads, sys.stdin):
        with redirect_stdout(sys.stderr):
            result = functions[name](**options)
        print(json.dumps(result, default=str), flush=True)
