"""How long each model needs to reach the validation loss of `--budget 1m`, on that run's tokenizer and data.

transformers' BERT and ModernBERT run under its own `Trainer` and collator, in our presets' shapes. Each gets the
faster of float32 and bfloat16, and the best of three rates in short trials. Their clock starts at the first step, and
stops during evaluation. Draws docs/race.svg.
"""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from matplotlib.figure import Figure
from transformers import DataCollatorForLanguageModeling, Trainer, TrainerCallback, TrainingArguments

from hf_pcgmlm import PCGMLMCollator
from hf_pcgmlm.commands.pretrain.setup import PretrainingSetup
from hf_pcgmlm.model.bert.checkpoint import upstream_config
from hf_pcgmlm.objectives.mlm import OBJECTIVE

from .common import BERT_WITH_ADAMW, QUIET, Table, budgeted_run, pretraining_setup, wikipedia

RATES, TRIAL_SHARE = {"pcg-bert": (1e-3, 2e-3, 4e-3), "modernbert": (2e-3, 4e-3, 8e-3)}, 1 / 15
SCHEDULE = {"max_steps": 10**8, "lr_scheduler_type": "constant_with_warmup", "warmup_steps": 100}
COLOURS = ("#d55e00", "#e69f00", "#0072b2")


def masked_loss(model: Any, batches: list[Any], mask_id: int) -> float:
    sums, training = OBJECTIVE.sums(model.config), model.training
    for batch in batches:
        OBJECTIVE.score(model.eval(), batch, mask_id, sums)
    model.train(training)
    return sums.report()["blank_loss"]


class Curve(TrainerCallback):
    """Scores the model whenever its time has grown by a tenth, and ends the run at the target or the limit."""

    def __init__(self, judge: Any, target: float, limit: float) -> None:
        self.judge, self.target, self.limit = judge, target, limit
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.steps = 0

    @property
    def arrived(self) -> bool:
        return self.losses[-1] <= self.target

    def shortfall(self) -> tuple[float, float]:
        """The better run has the lower one."""
        return max(self.losses[-1], self.target), self.seconds[-1]

    def on_train_begin(self, *_: Any, **kwargs: Any) -> None:
        self.spent, self.resumed = 0.0, time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        now = self.spent + time.perf_counter() - self.resumed
        if now >= min(self.limit, 1.1 * self.spent + 5):
            self.seconds.append(now)
            self.losses.append(self.judge(kwargs["model"]))
            self.spent, self.resumed, self.steps = now, time.perf_counter(), state.global_step
            control.should_training_stop = now >= self.limit or self.arrived


def baseline_run(job: PretrainingSetup, rate: float, bf16: bool, curve: Curve, folder: str) -> Curve:
    torch.manual_seed(0)
    config = upstream_config(job.model_config) if job.model_config.model_type == "pcg-bert" else job.model_config
    config.sparse_prediction = True  # ModernBERT's own shortcut
    settings = {"learning_rate": rate, "adam_beta2": 0.98, "weight_decay": 0.01, "per_device_train_batch_size": 32}
    args = TrainingArguments(
        folder, **SCHEDULE, **settings, bf16=bf16, save_strategy="no", use_cpu=True, disable_tqdm=True
    )
    model, sequences = transformers.AutoModelForMaskedLM.from_config(config), job.data.train.select_columns("input_ids")
    Trainer(model, args, DataCollatorForLanguageModeling(job.data.tokenizer), sequences, callbacks=[curve]).train()
    return curve


def best_baseline_run(
    job: PretrainingSetup, curve: Callable[[float], Curve], limit: float, folder: str
) -> tuple[Curve, str]:
    """`curve` takes a limit. Returns the run, and its settings in words."""
    rates = RATES[job.model_config.model_type]
    probes = {bf16: baseline_run(job, rates[0], bf16, curve(5), folder) for bf16 in (False, True)}
    bf16 = max(probes, key=lambda bf16: probes[bf16].steps / probes[bf16].seconds[-1])
    trials = {rate: baseline_run(job, rate, bf16, curve(TRIAL_SHARE * limit), folder) for rate in rates}
    rate = min(trials, key=lambda rate: trials[rate].shortfall())
    best = trials[rate] if trials[rate].arrived else baseline_run(job, rate, bf16, curve(limit), folder)
    return best, f"{rate:g}, {'bfloat16' if bf16 else 'float32'}"


def draw(curves: dict[str, Curve], seconds: float, target: float) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(curves.items(), COLOURS, strict=True):
        axes.plot([second / 60 for second in curve.seconds], curve.losses, color=colour, label=name)
    axes.plot(seconds / 60, target, "o", color="#009e73", label="--budget 1m, preparation included")
    axes.axhline(target, color="grey", linestyle=":")
    axes.set(xlabel="minutes on two CPU cores", ylabel="validation loss on masked tokens, nats")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs" / "race.svg", metadata={"Date": None})


def run(options: Namespace) -> Table:
    limit, curves = 60 * options.limit, {}
    with tempfile.TemporaryDirectory() as folder:
        result, seconds = budgeted_run(options.data, 1, folder)
        same = {**wikipedia(options.data), **QUIET, **BERT_WITH_ADAMW, **SCHEDULE, "decay_share": None}
        same["tokenizer_name"] = result["output_dir"]
        jobs = {
            kind: pretraining_setup(**same | {"model_type": kind, "output_dir": f"{folder}/{kind}"})
            for kind in ("bert", "modernbert")
        }
        tok, validation = jobs["bert"][0].data.tokenizer, jobs["bert"][0].data.split("validation")["input_ids"][::4]
        collator = PCGMLMCollator(tok, seed=0)
        batches = [dict(collator(validation[at : at + 32])) for at in range(0, len(validation), 32)]

        def judge(model: Any) -> float:
            return masked_loss(model, batches, tok.mask_token_id)

        target = judge(transformers.AutoModelForMaskedLM.from_pretrained(result["output_dir"]))
        curve, settings = partial(Curve, judge, target), {}
        for name, (job, _) in zip(("transformers' BERT", "transformers' ModernBERT"), jobs.values(), strict=True):
            curves[name], settings[name] = best_baseline_run(job, curve, limit, folder)
        trainer = jobs["bert"][1]()
        curves["our BERT"], settings["our BERT"] = curve(limit), f"{trainer.args.learning_rate:g}, float32"
        trainer.add_callback(curves["our BERT"])
        trainer.train()
    draw(curves, seconds, target)
    yield [
        "model",
        "learning rate, precision",
        "steps",
        "last loss",
        f"time to {target:.2f} nats, over the budget's {seconds:.0f} s",
    ]
    for name, found in curves.items():
        ratio = f"{'' if found.arrived else 'more than '}{found.seconds[-1] / seconds:.1f} times"
        yield [name, settings[name], f"{found.steps:,}", f"{found.losses[-1]:.2f}", ratio]
