"""Held-out loss against training time under the real `Trainer`. Draws docs/convergence.svg."""

import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from transformers import DataCollatorForLanguageModeling, Trainer, TrainerCallback, TrainingArguments

from hf_pcgmlm import PCGMLMCollator

from .common import Table, full_rows, ours, stock, tokenizer

STEPS, EVERY = 240, 15


class Curve(TrainerCallback):
    """Stops the clock, and scores both runs with one judge on one set of masks."""

    def __init__(self, held_out: Any) -> None:
        self.held_out, self.judge = held_out, ours("mini").eval()
        self.seconds: list[float] = []
        self.losses: list[float] = []

    @torch.no_grad()
    def _score(self, model: Any, seconds: float) -> None:
        self.judge.load_state_dict(model.state_dict())
        self.seconds.append(seconds)
        self.losses.append(self.judge(**self.held_out, skip_logits=True).loss.item())
        self.resumed = time.perf_counter()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._score(kwargs["model"], 0.0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % EVERY == 0:
            self._score(kwargs["model"], self.seconds[-1] + time.perf_counter() - self.resumed)

    def time_to(self, loss: float) -> float:
        return self.seconds[int(np.argmax(np.array(self.losses) <= loss))]


def draw(curves: dict[str, Curve], target: float) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(curves.items(), ("#d55e00", "#0072b2"), strict=True):
        axes.plot(
            curve.seconds,
            curve.losses,
            "o-",
            color=colour,
            markersize=3,
            label=f"{name}: {curve.time_to(target):.0f} s to {target:.2f}",
        )
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(
        xlabel="training time, seconds",
        ylabel="held-out loss, nats",
        title=f"Mini BERT on WikiText-2, {STEPS} steps on two CPU cores",
    )
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "convergence.svg", metadata={"Date": None})


def run(options: Namespace) -> Table:
    tok, curves = tokenizer(), {}
    rows = [{"input_ids": row} for row in full_rows(options.data / "wikitext2-valid.txt", 128)]
    held_out = PCGMLMCollator(tok, seed=0)(full_rows(options.data / "wikitext2-test.txt", 128)[::24])
    for name, build, collator in (
        ("stock", stock, DataCollatorForLanguageModeling),
        ("hf-pcgmlm", ours, PCGMLMCollator),
    ):
        curves[name] = Curve(held_out)
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "max_steps": STEPS,
                "learning_rate": 5e-4,
                "warmup_steps": 20,
                "per_device_train_batch_size": 16,
            }
            args = TrainingArguments(folder, save_strategy="no", use_cpu=True, **settings)
            Trainer(build("mini"), args, collator(tok), rows, callbacks=[curves[name]]).train()
    target = max(min(curve.losses) for curve in curves.values()) + 0.02  # short of where the curves lie flat
    draw(curves, target)
    yield ["run", "final loss", f"seconds for {STEPS} steps", f"seconds to a loss of {target:.2f}", "share of stock's"]
    for name, curve in curves.items():
        share = curve.time_to(target) / curves["stock"].time_to(target)
        yield [
            name,
            f"{curve.losses[-1]:.3f}",
            f"{curve.seconds[-1]:.0f}",
            f"{curve.time_to(target):.0f}",
            f"{share:.2f}",
        ]
