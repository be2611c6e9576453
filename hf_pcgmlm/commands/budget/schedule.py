"""`--budget`: a time becomes explicit flags. The run then goes by those, and never by the clock."""

import math
import time
from typing import Any

from ...config import budget_presets as ladder
from ...config.options import seconds_in
from ...errors import UsageError
from ...training.distributed import broadcast
from ...utils.display import duration
from ..build.pretrain_plan import PretrainPlan, plan_pretraining
from ..build.trainer import Pretraining
from .preset import before_the_text
from .timing import Throughput, pace

_TIMING_SHARE, _EVALUATION_SHARE = 0.03, 0.03
_FEWEST_STEPS, _FEWEST_HELD_ROWS, _MOST_EVALUATIONS = 10, 2048, 8
_CLOSING_SECONDS = 3.0  # to build the model, save it, fill some blanks and exit


def _rows_in_an_epoch(job: Pretraining) -> float:
    if not job.plan.data.streaming:
        return len(job.rows)
    return math.inf if job.text.summary["head_of_stream_only"] else job.text.summary["train_rows"]


def _evaluations(job: Pretraining, given: Any, speed: Throughput, budget: float) -> tuple[dict[str, Any], float]:
    """The flags that keep evaluation to a small share of the time, and the seconds that it will take."""
    if job.held_rows is None or not job.plan.evaluates:
        return {}, 0.0
    flags: dict[str, Any] = {}
    rows, affordable = len(job.held_rows), max(_FEWEST_HELD_ROWS, int(_EVALUATION_SHARE * budget / speed.held_row))
    if rows > affordable and "max_eval_samples" not in given:
        rows = flags["max_eval_samples"] = affordable
    once, args = rows * speed.held_row, job.plan.checked
    along_the_way: float = min(_MOST_EVALUATIONS, int(_EVALUATION_SHARE * budget / once))
    if {"eval_strategy", "eval_steps", "load_best_model_at_end"} & given.keys():
        every = {"steps": args.eval_steps, "epoch": _rows_in_an_epoch(job) / job.plan.rows_a_step + 1, "no": math.inf}
        steps = every[args.eval_strategy.value]
        along_the_way = 1 / steps if steps < 1 else budget / (steps * speed.step + once)
    elif along_the_way < 2:
        flags["eval_strategy"], along_the_way = "no", 0
    else:
        flags["eval_steps"] = math.ceil(1000 / along_the_way) / 1000
    by_file = 2 if job.text.reading.held_sources else bool(job.plan.model.model_name_or_path)
    return flags, (1 + along_the_way + by_file) * once


def fit_to_budget(base: PretrainPlan, started: float) -> tuple[Pretraining, list[str]]:
    """The job that ends when the budget does, counted from `started`, and what the user should know of it."""
    given, budget, notes = base.past.flags, seconds_in(str(base.data.budget)), []

    def left() -> float:
        return broadcast(started + budget - time.monotonic())

    flags, tokens = before_the_text(base, left())
    job = Pretraining(plan_pretraining({**flags, **given}))
    rows = _rows_in_an_epoch(job)
    if "dropout" in flags and "dropout" not in given and tokens > ladder.PLAIN_EPOCHS * rows * job.text.row_tokens:
        flags["dropout"] = ladder.DROPOUT
        job = Pretraining(plan_pretraining({**flags, **given}), job.text)
        notes.append(f"the text is small for this time, so the model gets a dropout of {ladder.DROPOUT}")
    if {"max_steps", "num_train_epochs"} & given.keys():
        return job, notes

    speed = pace(job, min(60.0, max(2.5, _TIMING_SHARE * budget)))
    evaluating, seconds = _evaluations(job, given, speed, budget)
    steps = int((left() - _CLOSING_SECONDS - seconds) / speed.step)
    epochs = ladder.MOST_EPOCHS_FROM_WEIGHTS if base.model.model_name_or_path else ladder.MOST_EPOCHS
    if rows < math.inf and steps > (most := epochs * math.ceil(rows / job.plan.rows_a_step)):
        notes.append(
            f"the text is too small for {duration(budget)}: the run stops after {epochs} epochs, "
            f"in about {duration(most * speed.step)}. More text would give a better model"
        )
        steps = most
    elif steps < _FEWEST_STEPS:
        raise UsageError(
            f"a budget of {duration(budget)} leaves no time to train: starting took {duration(budget - left())}, "
            f"and a step takes {speed.step:.2g} s. Give more time; the prepared text is kept"
        )
    return Pretraining(plan_pretraining({**flags, **evaluating, "max_steps": steps, **given}), job.text), notes
