"""Extending a resumed run, or finishing it early."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from transformers import TrainerCallback, TrainerState, TrainingArguments

from ...config.record import Record, list_checkpoints, step_of
from ...config.resolve import RunConfig
from ...errors import UsageError
from ...training.base import BaseTrainer
from ...training.callbacks.schedule import Factor, SaveAtStep, UseSchedule, replanned_factor, set_factor
from ...utils.atomic import discard
from .arguments import Schedule, learning_rate_factor
from .output_dir import resumes_in_place

Config = TypeVar("Config", bound=RunConfig)


def finishing_total(step: int) -> int:
    """Return a total that leaves a short decay: a tenth as many steps as have been trained."""
    return step + math.ceil(step / 10)


def _planned_for(config: RunConfig) -> Callable[[int], Factor]:
    return lambda total: learning_rate_factor(config, total) or (lambda step: 1.0)


def _last_common_step(one: Factor, other: Factor, up_to: int) -> int:
    return next((step for step in range(up_to + 1) if one(step) != other(step)), up_to + 1) - 1


def with_fixed_warmup(config: Config, total: int) -> Config:
    """Turn a warm-up that is a share of this total into steps, so that it does not move with the total."""
    if not 0 < (share := config.values["warmup_steps"]) < 1:
        return config
    with_steps = config.with_choices if config.sources.origin("warmup_steps") == "default" else config.with_user
    return with_steps(warmup_steps=math.ceil(share * total)).with_state(warmup_share=share)


def change_length(schedule: Schedule, config: Config) -> tuple[Config, list[str]]:
    """Return the configuration for a resumed run that the user has given another total, and notes on the effect."""
    resume, total = config.sources.resume, schedule.steps
    asked = {"max_steps", "num_train_epochs"} & config.sources.user.keys()
    if not (resume and resume.options and asked) or total == resume.total or not learning_rate_factor(config, total):
        return config, []
    if total < resume.step:
        raise UsageError(
            f"the run is already at step {resume.step:,}, so it cannot end at step {total:,}; "
            f"to finish it soon, pass --max_steps {finishing_total(resume.step)}"
        )
    config = with_fixed_warmup(config, resume.total)
    history, planned_for = config.run.earlier_totals or [], _planned_for(config)
    old, new = replanned_factor(planned_for, history, resume.total), planned_for(total)
    common, change = _last_common_step(old, new, resume.step), f"the total is now {total:,} steps, not {resume.total:,}"

    usable = [path for path in list_checkpoints(resume.checkpoint.parent) if step_of(path) <= common]
    if config.run.decay_share is not None and total > resume.total and common < resume.step and usable:
        resume = replace(resume, checkpoint=usable[-1], step=step_of(usable[-1]))
        config = config.resolve(replace(config.sources, resume=resume))
        change += f". The run goes back to step {resume.step:,}, before its learning rate began to decay"
    decays_in_time = config.run.decay_share is not None and new(total) < 1 and config.values["warmup_steps"] < total
    if resume.step <= common and (total > resume.total or decays_in_time):
        effect = f"It ends as a run planned for {total:,} steps would, with the same number of warm-up steps"
        return config.with_user(earlier_totals=None), [f"{change}. {effect}"]

    rate = config.trainer.learning_rate * old(resume.step)
    if total < resume.total:
        effect = f"The learning rate falls in a straight line from {rate:.3g} to 0"
    else:
        effect = f"The learning rate jumps from {rate:.3g} to {config.trainer.learning_rate * new(resume.step + 1):.3g}"
        effect += ", its value in a run of that length"
    return config.with_user(earlier_totals=[*history, resume.total, resume.step]), [f"{change}. {effect}"]


class _AdoptPlan(TrainerCallback):
    """Once the trainer has accepted the checkpoint, make it the run's latest, so that a crash keeps the new total."""

    def __init__(self, checkpoint: Path, plan: dict[str, object] | None) -> None:
        self.checkpoint, self.plan = checkpoint, plan

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if args.should_save and (record := Record.read(self.checkpoint)):
            replace(record, plan=self.plan).write(self.checkpoint)
            for later in reversed(list_checkpoints(self.checkpoint.parent)):
                if step_of(later) > state.global_step:
                    discard(later)


class _FollowFoundBatchSize(TrainerCallback):
    """With `auto_find_batch_size`, the same epochs take more steps than were planned, and the decay must follow."""

    def __init__(self, schedule: Schedule, trainer: BaseTrainer) -> None:
        self.schedule, self.trainer = schedule, trainer

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.max_steps != self.schedule.steps:
            self.schedule.change_total(state.max_steps, self.schedule.config.run.earlier_totals or [])
            record_schedule(self.schedule, self.trainer)
            if self.schedule.config.run.decay_share is not None:  # Trainer makes any other schedule anew by itself
                set_factor(self.trainer.lr_scheduler, schedule_factor(self.schedule))


def schedule_factor(schedule: Schedule) -> Factor:
    config = schedule.config
    return replanned_factor(_planned_for(config), config.run.earlier_totals or [], schedule.steps)


def record_schedule(schedule: Schedule, trainer: BaseTrainer) -> None:
    """Tell the trainer what its checkpoints record, and which one is the last before the decay."""
    config, total = schedule.config, schedule.steps
    trainer.plan_record = {**config.record(), "steps": total}
    if config.run.decay_share and trainer.args.save_strategy != "no":
        history = config.run.earlier_totals or []
        first_total, changed_at = history[:2] or (total, total)
        decay_steps = int(config.run.decay_share * first_total) if history else schedule.decay_steps
        trainer.kept_step = min(first_total - decay_steps, changed_at)


def follow_schedule(schedule: Schedule, trainer: BaseTrainer) -> None:
    """Set the trainer up to record the plan, to follow earlier totals, and to keep the checkpoint before the decay."""
    config, resume = schedule.config, schedule.config.sources.resume
    record_schedule(schedule, trainer)
    if trainer.args.auto_find_batch_size:
        trainer.add_callback(_FollowFoundBatchSize(schedule, trainer))
    if config.run.earlier_totals:
        trainer.add_callback(UseSchedule(schedule_factor(schedule)))
    if resume and resume.options and resume.total != schedule.steps and resumes_in_place(config):
        trainer.add_callback(_AdoptPlan(resume.checkpoint, trainer.plan_record))
    if trainer.kept_step is not None:
        trainer.add_callback(SaveAtStep(lambda: trainer.kept_step))  # a budget may move it
