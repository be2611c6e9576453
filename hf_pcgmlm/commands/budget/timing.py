"""How fast this machine trains. Every rank calls these, and gets the first rank's answer."""

import gc
import tempfile
import time
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PrinterCallback, TrainerCallback

from ...training.distributed import broadcast, max_over_ranks
from ..build.model import make_model
from ..build.pretrain_plan import PretrainPlan
from ..build.trainer import Pretraining

_CPU_PROBE_ROWS, _WARM_UP, _FEWEST_STEPS, _EVAL_ROWS = 16, 2, 3, 64


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.monotonic()


def _probe(plan: PretrainPlan) -> float:
    args, tokenizer = plan.checked, plan.tokenizer_or_stand_in()
    config = plan.config(tokenizer)
    config.vocab_size = plan.model.vocab_size or config.vocab_size
    model = make_model(plan.model, plan.objective, config, tokenizer, plan.hub, None).to(args.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)  # its state takes memory too
    rows = min(args.train_batch_size, _CPU_PROBE_ROWS) if args.device.type == "cpu" else args.train_batch_size
    word = next(i for i in range(len(tokenizer)) if i not in tokenizer.all_special_ids)
    with warnings.catch_warnings(action="ignore"):  # they would be about the stand-in
        collator = plan.objective.collator(tokenizer, {**vars(plan.masking), "final_mlm_probability": None}, seed=0)
    batch, marks = collator([[word] * plan.length] * rows).to(args.device), []
    for _ in range(_WARM_UP + 2):
        with torch.autocast(args.device.type, torch.float16 if args.fp16 else torch.bfloat16, args.bf16 or args.fp16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        marks.append(_now(args.device))
    return 2 * rows * plan.length * args.world_size / (marks[-1] - marks[-3])


def rough_speed(plan: PretrainPlan) -> float:
    """Tokens a second over all ranks, from a few steps on made-up rows; 0 if a batch does not fit. It needs no text."""
    try:
        speed = _probe(plan)
    except torch.OutOfMemoryError:
        speed = 0.0
    return 0.0 if max_over_ranks(not speed) else broadcast(speed)


@dataclass(frozen=True)
class Throughput:
    step: float  # seconds
    held_row: float  # seconds to evaluate one


class _Stopwatch(TrainerCallback):
    def __init__(self, seconds: float) -> None:
        self.seconds, self.marks = seconds, list[float]()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(_now(args.device))
        timed = self.marks[_WARM_UP:]
        control.should_training_stop |= broadcast(len(timed) > _FEWEST_STEPS and timed[-1] - timed[0] >= self.seconds)


def pace(job: Pretraining, seconds: float) -> Throughput:
    """Of the job's own trainer, over about that many seconds. What it learns meanwhile is thrown away."""
    silent = {"logging_strategy": "no", "eval_strategy": "no", "save_strategy": "no", "report_to": "none"}
    silent |= dict.fromkeys(("push_to_hub", "eval_on_start", "load_best_model_at_end"), False)  # type: ignore[arg-type]
    with tempfile.TemporaryDirectory() as folder:
        trainer, watch = (
            job.trainer(**silent, max_steps=10**9, disable_tqdm=True, output_dir=folder),
            _Stopwatch(seconds),
        )
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(watch)
        trainer.train()
        timed, held_row = watch.marks[_WARM_UP:], 0.0
        if job.held_rows is not None:
            some = job.held_rows.select(range(min(len(job.held_rows), _EVAL_ROWS * trainer.args.world_size)))
            held_row = trainer.evaluate(some)["eval_runtime"] / len(some) + 1e-9
    del trainer
    gc.collect()  # of the model, before the real one is built
    return broadcast(Throughput((timed[-1] - timed[0]) / (len(timed) - 1), held_row))
