"""The frame of `train`, `finetune` and `distill`: everything that they do alike."""

import math
import os
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from ..errors import UsageError, as_usage_error
from ..model.ops.choice import seconds_to_prepare
from ..options.base import Values, seconds_in
from ..options.defaults import COMMON, evaluation_defaults
from ..options.record import Resume, ResumeRecord, discard_checkpoints, list_checkpoints, recordable, step_of
from ..options.training import MUON, TrainingOptions
from ..reports.cards import Card
from ..reports.result import RunResult
from ..utils.atomic import discard
from ..utils.display import printable
from .arguments import training_arguments
from .base import BaseTrainer
from .budget import Deadline, KeepToBudget, can_change_total, is_out_of_memory, steps_for_new_budget
from .callbacks import shorten_logs
from .describe import Plan, command_line, how_to_continue, plan_of
from .devices import broadcast
from .optimizers import muon_for
from .output import lock_output_dir, resumes_in_place, save_model
from .schedule import Schedule, finishing_total

SomeOptions = TypeVar("SomeOptions", bound=TrainingOptions)
SomeTrainer = TypeVar("SomeTrainer", bound=BaseTrainer)


class Run(Generic[SomeOptions]):
    """One training run. As a context, it locks the output folder and explains running out of memory.

    A command settles the options with `apply`, and then calls `plan`, `build_trainer`, `train` and `save`.

    Attributes:
        options: as far as they are settled.
        args: built from the user's options alone. They tell the device and the processes; the trainer has its own.
        positional: the command's arguments before its flags.
        hooks: the user's callbacks and metrics, for the trainer.
        schedule: the length and the learning rate, from `plan` on.
        notes: what the user should be told about the plan.
        state: what a resume needs besides the options.
        ends_at: when the budget is used up, by `time.monotonic`.
    """

    schedule: Schedule
    trainer: BaseTrainer

    def __init__(self, options: SomeOptions, *positional: object, hooks: Values | None = None) -> None:
        started = time.monotonic() if options.started is None else options.started
        self.options, self.positional, self.hooks = options, positional, dict(hooks or {})
        self.notes: list[str] = []
        self.state = dict(options.resume.state if options.resume else {})
        self.deadline: Deadline | None = None
        self.args = _checked_arguments(options)
        self.budget_seconds = seconds_in(options.budget) if options.budget else math.inf
        self.ends_at = started + self.budget_seconds
        if options.budget and options.is_new_run:
            self.ends_at += seconds_to_prepare(self.args.device)

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._stack.enter_context(lock_output_dir(self.options, self.args))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stack.close()
        if isinstance(error, RuntimeError | MemoryError) and is_out_of_memory(error):
            raise UsageError(_out_of_memory_advice(self.options, self.args)) from error

    def log(self, lines: Iterable[str]) -> None:
        """Print to stderr, from the first process only."""
        if self.args.process_index == 0:
            for line in lines:
                print(printable(line), file=sys.stderr)

    # Planning

    def apply(self, recipe: Values) -> None:
        """Fill the options that nobody has chosen."""
        self.options = self.options.fill(recipe)

    def choose(self, **choices: object) -> None:
        self.options = self.options.choose(**choices)

    def seconds_left(self) -> float:
        return broadcast(self.ends_at - time.monotonic())

    def follow_clock(self, steps: int, deadline: Deadline) -> None:
        """Plan for this many steps. If the run allows it, a clock corrects them to keep the deadline."""
        self.choose(max_steps=steps)
        if can_change_total(self.options, self.args):
            self.deadline = deadline
            self._fix_shares(steps)

    def _fix_shares(self, total: int) -> None:
        """Turn the options that are shares of this total and affect the weights into steps, so that they stay."""
        options = self.options
        if 0 < options.warmup_steps < 1:
            self.state["warmup_share"] = options.warmup_steps
            self.options = self.options.overrule(warmup_steps=math.ceil(options.warmup_steps * total))
        if self.deadline and options.load_best_model_at_end and 0 < (options.eval_steps or 0) < 1:
            interval = math.ceil((options.eval_steps or 0) * total)
            evaluations_per_save = round((options.save_steps or 0) / (options.eval_steps or 1))
            self.options = self.options.overrule(eval_steps=interval, save_steps=interval * evaluations_per_save)

    def plan(self, examples: int | None, most_steps: float | None = None) -> None:
        """Make the schedule. `examples` is None for a stream.

        A resumed run may have been given another total. With `most_steps`, it may also have been given another budget.
        """
        resume, has_new_total = self.options.resume, self.options.was_given("max_steps", "num_train_epochs")
        if resume and most_steps is not None and (steps := steps_for_new_budget(self.options)):
            most_steps, has_new_total = max(most_steps, resume.total), True
            if steps > most_steps:
                self.notes.append(
                    f"the text is too small for {self.options.budget}: the run stops after {most_steps:,} steps"
                )
            self.options = self.options.overrule(max_steps=int(min(steps, most_steps)))
        self.schedule = Schedule.of(self.options, examples, self.args.world_size)
        total = self.schedule.total
        if resume and has_new_total and resume.total not in (0, total) and self.schedule.planned_for(total):
            self._change_total(resume, total)
            self.schedule = Schedule.of(self.options, examples, self.args.world_size)

    def _change_total(self, resume: Resume, total: int) -> None:
        """Extend a resumed run, or finish it early."""
        if total < resume.step:
            raise UsageError(
                f"the run is already at step {resume.step:,}, so it cannot end at step {total:,}; "
                f"to finish it soon, pass --max_steps {finishing_total(resume.step)}"
            )
        self._fix_shares(resume.total)
        old = Schedule(self.options, resume.total, self.schedule.breakpoints)
        change = f"the total is now {total:,} steps, not {resume.total:,}"
        common = old.last_common_step(total, resume.step)
        usable = [path for path in list_checkpoints(resume.checkpoint.parent) if step_of(path) <= common]
        if self.options.decay_share is not None and total > resume.total and common < resume.step and usable:
            resume = replace(resume, checkpoint=usable[-1], step=step_of(usable[-1]))
            change += f". The run goes back to step {resume.step:,}, before its learning rate began to decay"
        new = old.replanned(resume.step, total)
        self.options = replace(self.options, resume=resume).overrule(earlier_totals=new.earlier_totals)

        before, after = (self.options.learning_rate * new.factor()(resume.step + later) for later in (0, 1))
        if not new.breakpoints:
            effect = f"It ends as a run planned for {total:,} steps would, with the same number of warm-up steps"
        elif total < resume.total:
            effect = f"The learning rate falls in a straight line from {before:.3g} to 0"
        else:
            effect = f"The learning rate jumps from {before:.3g} to {after:.3g}, its value in a run of that length"
        self.notes.append(f"{change}. {effect}")

    def describe(self, parameters: int, examples: int | None, mean_length: float) -> Plan:
        return plan_of(self.options, self.schedule.total, self.args, parameters, examples, mean_length)

    def dry_result(self, result: Values) -> RunResult:
        """Return the result of `--dry_run`, which also says where each option's value came from."""
        return RunResult(result, options=self.options.explain())

    def command(self, for_card: bool = False) -> str:
        return command_line(self.options, self.args.world_size, self.positional, for_card)

    def trainer_values(self, has_validation_set: bool) -> Values:
        """Return the options as the trainer gets them."""
        options, values = self.options, {**self.options.as_dict(), **self.schedule.trainer_arguments()}
        if has_validation_set:
            return values
        asks_to_evaluate = options.flags().get("eval_strategy", "no") != "no" or values.get("eval_on_start")
        if asks_to_evaluate or options.load_best_model_at_end:
            raise UsageError("there is no validation set to evaluate on; give a validation_file, or drop eval_strategy")
        return {**values, "eval_strategy": "no"}

    # Training

    def build_trainer(self, trainer_class: type[SomeTrainer], model: nn.Module, **keywords: Any) -> SomeTrainer:
        args = training_arguments(self.trainer_values(has_validation_set=keywords["eval_dataset"] is not None))
        optimizer = muon_for(model, args) if self.options.optim == MUON else None  # Trainer makes any other by itself
        with as_usage_error("report_to", RuntimeError, ValueError):
            for callback in get_reporting_integration_callbacks(args.report_to):
                callback()  # raises if its package is missing
        with as_usage_error("Trainer", ValueError, ImportError, OSError):  # it checks arguments and integrations
            trainer = trainer_class(model=model, args=args, optimizers=(optimizer, None), **keywords, **self.hooks)
        shorten_logs(trainer)
        self.trainer = trainer
        return trainer

    def train(self) -> dict[str, float]:
        """Train, from the resumed checkpoint if there is one, and return the metrics of training."""
        options, trainer = self.options, self.trainer
        trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save and not resumes_in_place(options):
            discard_checkpoints(options.output_dir)  # a later resume must not find the replaced run
        self._record_schedule()
        first: list[TrainerCallback] = [_FollowSchedule(self)]  # so that the others see the right total
        if self.deadline:
            trainer.args.max_steps = self.deadline.most_steps  # Trainer fixes its number of epochs before it begins
            first.insert(0, KeepToBudget(self.deadline, self))
        trainer.callback_handler.callbacks[:0] = first
        trainer.signals.how_to_continue = lambda step: how_to_continue(
            self.options, self.args.world_size, self.positional, min(finishing_total(step), self.schedule.total)
        )
        with as_usage_error("an option needs a package that is not installed", ImportError):
            metrics = trainer.train(str(options.checkpoint) if options.checkpoint else None).metrics
        seconds = max(metrics["train_runtime"], 1e-9)
        if self.deadline:  # Trainer computed this from the most steps that the run might take
            metrics["train_samples_per_second"] = round(
                trainer.state.global_step * trainer.global_batch_size() / seconds, 3
            )
        return {**metrics, "train_tokens_per_second": round(trainer.tokens_read / seconds, 1)}

    def change_schedule(self, schedule: Schedule) -> None:
        """Give a running trainer this schedule."""
        if schedule.total != self.schedule.total:
            self.options = self.options.overrule(max_steps=schedule.total, earlier_totals=schedule.earlier_totals)
        self.schedule, trainer = schedule, self.trainer
        if self.deadline:
            trainer.args.max_steps = trainer.state.max_steps = schedule.total
        self._record_schedule()
        scheduler: Any = getattr(
            trainer.lr_scheduler, "scheduler", trainer.lr_scheduler
        )  # accelerate may have wrapped it
        if hasattr(scheduler, "lr_lambdas"):
            scheduler.lr_lambdas = [schedule.factor()] * len(scheduler.lr_lambdas)

    def _record_schedule(self) -> None:
        """Tell the trainer what each checkpoint stores, so that a resume needs no flags, and which one to keep."""
        self.trainer.kept_step = self.schedule.kept_step
        self.trainer.plan_record = {
            "command": self.options.command,
            "started_in": os.path.relpath(Path.cwd(), Path(self.options.output_dir).resolve()),
            "flags": recordable(self.options.flags()),
            "options": recordable(self.options.as_dict()),
            "state": self.state,
            "steps": self.schedule.total,
        }

    # Saving

    def save(
        self, card: Card, train_results: Values, eval_results: Values, head_class: type[PreTrainedModel] | None = None
    ) -> Values:
        """Save the model with its card. Every process calls this. Returns what a result says of the saved model."""
        if self.trainer.args.should_save:
            results = {"eval_results": eval_results, "train_results": train_results}
            save_model(self.options, self.trainer, card, results, head_class)
        else:
            self.trainer.save_whole(None)  # all processes gather sharded weights together
        self.trainer.accelerator.wait_for_everyone()
        needs_us = card.model.config.model_type == "pcg-bert"
        return {"output_dir": self.options.output_dir, "pipeline": card.task, "needs_us": needs_us}


class _FollowSchedule(TrainerCallback):
    """Applies what Trainer cannot know of a schedule: its breakpoints, and the checkpoint to keep before the decay."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        run, schedule = self.run, self.run.schedule
        if args.auto_find_batch_size and not run.deadline and state.max_steps != schedule.total:
            run.change_schedule(
                Schedule(run.options, state.max_steps, schedule.breakpoints)
            )  # the epochs take more steps
        elif run.deadline or schedule.breakpoints:
            run.change_schedule(schedule)
        resume = run.options.resume
        if resume and resume.total not in (0, schedule.total) and resumes_in_place(run.options) and args.should_save:
            self._make_latest(resume.checkpoint, state.global_step)

    def _make_latest(self, checkpoint: Path, step: int) -> None:
        """Store the new total in the checkpoint that the trainer has accepted, so that a crash does not lose it."""
        if record := ResumeRecord.read(checkpoint):
            replace(record, plan=self.run.trainer.plan_record).write(checkpoint)
            for later in reversed(list_checkpoints(checkpoint.parent)):
                if step_of(later) > step:
                    discard(later)

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save |= state.global_step == self.run.schedule.kept_step


def _checked_arguments(options: TrainingOptions) -> TrainingArguments:
    """Have transformers check the user's options, before any slow work."""
    options = options.fill({**COMMON, "logging_steps": 0.05, **evaluation_defaults(options)})
    args = training_arguments(options.as_dict())
    Schedule(options, 10**9).factor()
    if options.optim == MUON and (options.is_sharded or args.optim_args):
        raise UsageError("optim muon needs whole matrices, so neither FSDP nor DeepSpeed; and it takes no optim_args")
    if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
        raise UsageError("DeepSpeed's stage 3 hides the weights that are checked and saved; use FSDP instead")
    return args


def _out_of_memory_advice(options: TrainingOptions, args: TrainingArguments) -> str:
    train_size = options.per_device_train_batch_size or args.per_device_train_batch_size
    eval_size = options.per_device_eval_batch_size or args.per_device_eval_batch_size
    length, model = (
        getattr(options, "max_seq_length", None),
        "--size" if getattr(options, "size", None) else "the model",
    )
    at_length = f" and a length of {length:,}" if length else ""
    return (
        f"the {args.device.type} ran out of memory at a batch size of {train_size:,} ({eval_size:,} in evaluation)"
        f"{at_length}. Lower --per_device_train_batch_size and raise --gradient_accumulation_steps to match; or lower "
        f"--per_device_eval_batch_size, --max_seq_length or {model}; or pass --gradient_checkpointing"
    )
