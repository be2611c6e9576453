"""What of a plan depends on the data: its steps, the fall of its rate, and when it logs and saves. A pure step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from .plan import Plan

_EPOCHS, _MOST_EPOCHS = 3.0, 40


@dataclass(frozen=True)
class Schedule:
    steps: int
    options: Mapping[str, Any]  # the plan's, and the number of epochs: what a checkpoint records
    arguments: Mapping[str, Any]  # those, as Trainer takes them


def _whole_steps(share_or_steps: float, steps: int) -> float:
    return math.ceil(share_or_steps * steps) if 0 < share_or_steps < 1 else share_or_steps


def schedule(plan: Plan, rows: int | None, has_held_rows: bool, useful_steps: int = 0) -> Schedule:
    """`rows` is None for a stream. A small corpus gets more than three epochs, up to about `useful_steps`."""
    args, options = plan.checked, dict(plan.options)
    steps = scheduled = args.max_steps
    if steps < 0 and rows is not None:
        an_epoch = math.ceil(rows / plan.rows_a_step)
        epochs = options.setdefault("num_train_epochs", min(_MOST_EPOCHS, max(_EPOCHS, useful_steps // an_epoch)))
        steps = scheduled = math.ceil(epochs * an_epoch)
        if args.dataloader_drop_last:
            batches = rows // (args.train_batch_size * args.world_size)
            steps = math.ceil(epochs * math.ceil(batches / args.gradient_accumulation_steps))

    arguments = dict(options)
    if (share := plan.run.decay_share) is not None:
        arguments["lr_scheduler_type"] = "warmup_stable_decay"
        arguments["lr_scheduler_kwargs"] = {"num_decay_steps": int(share * scheduled)}
    if not has_held_rows:
        asked = plan.past.flags.get("eval_strategy", "no") != "no" or args.eval_on_start or args.load_best_model_at_end
        if asked:
            raise UsageError("there is no held-out text to evaluate on; give a validation_file, or drop eval_strategy")
        arguments["eval_strategy"] = "no"
    if steps > 0:  # a resume would take a share of the run for a change in the stored number
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if name in options and not (args.load_best_model_at_end and name != "logging_steps"):
                arguments[name] = _whole_steps(options[name] or 0, steps) or options[name]
    return Schedule(steps, options, arguments)
