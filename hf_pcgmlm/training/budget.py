"""Keeping to a time budget: a probe estimates the number of steps, and a clock corrects it while the run trains."""

import copy
import math
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from accelerate.utils import send_to_device
from transformers import PreTrainedModel, TrainerCallback, TrainerState, TrainingArguments

from ..errors import UsageError
from ..model.speed_up import fast_path
from ..options.base import seconds_in
from ..options.training import MUON, TrainingOptions
from ..utils.display import duration
from ..utils.process import reusing_memory
from .devices import broadcast
from .objectives import Batch
from .optimizers import muon_for
from .schedule import finishing_total

if TYPE_CHECKING:
    from .run import Run

STARTING_SECONDS, CLOSING_SECONDS = 1.0, 1.0  # to build the trainer; to save the model and exit
MIN_STEPS = 10
_MOST_GROWTH = 4  # how many times the probe's total the clock may choose
_PROBE_SHARE, _LONGEST_PROBE = 0.03, 60.0  # of the budget, and in seconds, where no clock will correct the probe
_FORWARD_SHARE = 1 / 3  # of a training step: the first estimate of what evaluating an example costs
_OUT_OF_MEMORY = ("allocate memory", "not enough memory", "out of memory", "bad_alloc", "No executable batch size")

_CHECK_SHARE, _TOLERATED_SHARE = 0.005, 0.01  # of the budget: the time between checks, and the miss that is left alone
_CHECKS_PER_ESTIMATE = 7  # their median ignores a checkpoint, an evaluation or a compilation
_TOLERATED_SHARE_OF_DECAY = 0.15  # of the steps that remain. A smaller miss may be noise, and can be corrected later
_LARGE_SPEED_CHANGE = 1.5  # a factor. Beyond it, evaluation cannot be assumed to follow the steps, and is timed again
TIMED_EVAL_EXAMPLES = 128


# The probe


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


def time_batch(
    model: PreTrainedModel, batch: Batch, options: TrainingOptions, args: TrainingArguments, seconds: float = 0.0
) -> float:
    """Train on one batch for at least two steps and this long, and return the seconds per step. It ruins the model."""
    device = args.device
    model, batch = model.to(device).train(), send_to_device(batch, device)
    if args.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = muon_for(model, args) if options.optim == MUON else torch.optim.AdamW(model.parameters(), fused=True)
    # DDP keeps a copy of the gradients in its buckets, and a second one while it rebuilds them after the first step.
    buckets = [torch.empty_like(parameter) for parameter in model.parameters() for _ in range(2) if args.world_size > 1]
    dtype, is_mixed = torch.float16 if options.fp16 else torch.bfloat16, bool(options.bf16 or options.fp16)

    def time_after(steps: int) -> float:
        for _ in range(steps):
            with fast_path(model), torch.autocast(device.type, dtype, is_mixed):
                outputs = model(**batch)
            (outputs.loss if "labels" in batch else outputs.logits.float().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    at_once = 2 if device.type == "cpu" else 5  # an accelerator's host works ahead, and must not wait at each step
    start = time_after(at_once // 2)
    steps, now = at_once, time_after(at_once)
    while now - start < seconds:
        steps, now = steps + at_once, time_after(at_once)
    buckets.clear()
    return (now - start) / steps


class Throughput(NamedTuple):
    seconds_per_step: float
    seconds_per_eval_example: float


def measure_throughput(
    model: PreTrainedModel, batch_of: Callable[[int], Batch], options: TrainingOptions, args: TrainingArguments
) -> Throughput:
    """Time a copy of the model. `batch_of` returns a typical batch of a given size."""
    seconds = 0.0
    if options.budget and not can_change_total(options, args):
        seconds = min(_LONGEST_PROBE, _PROBE_SHARE * seconds_in(options.budget))
    size, per_example = options.per_device_train_batch_size, None
    while per_example is None:
        try:
            batch = batch_of(size)
            with reusing_memory(args.device.type == "cpu"):  # as training will
                per_example = time_batch(copy.deepcopy(model), batch, options, args, seconds) / size
        except (RuntimeError, MemoryError) as error:
            if size == 1 or not is_out_of_memory(error):
                raise
            size //= 2  # training may yet fit, by sharding or by finding its batch size
    per_example = broadcast(per_example)
    return Throughput(per_example * options.global_batch_size(1), _FORWARD_SHARE * per_example / args.world_size)


# The plan


class Evaluation(NamedTuple):
    """The seconds that a run will spend on evaluation, and some examples on which the clock can time that."""

    before: float = 0.0
    during: float = 0.0
    after: float = 0.0
    sample: Any = None

    @property
    def seconds(self) -> float:
        return self.before + self.during + self.after


def evaluations_in(
    options: TrainingOptions, seconds: float, steps_per_epoch: float, per_step: float, per_evaluation: float
) -> float:
    """Return how often a run of this many seconds evaluates while it trains, by its own options."""
    if options.eval_strategy not in ("steps", "epoch"):
        return 0
    interval = steps_per_epoch if options.eval_strategy == "epoch" else options.eval_steps
    interval = interval or options.other_arguments["logging_steps"]
    return 1 / interval if interval < 1 else seconds / (interval * per_step + per_evaluation)


def steps_that_fit(run: "Run", speed: Throughput, evaluation: Evaluation) -> int:
    seconds = run.seconds_left() - STARTING_SECONDS - evaluation.seconds - CLOSING_SECONDS
    return int(seconds / speed.seconds_per_step)


def fill_budget(run: "Run", speed: Throughput, evaluation: Evaluation, most_steps: float) -> int:
    """Give the run as many steps as fit into its budget, up to `most_steps`, and a clock. Returns those that fit."""
    fitting, spent = steps_that_fit(run, speed, evaluation), run.budget_seconds - run.seconds_left()
    if fitting < min(MIN_STEPS, most_steps):
        raise UsageError(
            f"a budget of {run.options.whole_budget or run.options.budget} leaves no time to train: starting took "
            f"{duration(spent)}, and a step takes {speed.seconds_per_step:.2g} s. Give a longer --budget"
        )
    run.state["budget_overhead"] = round(spent + STARTING_SECONDS + CLOSING_SECONDS, 1)  # for a resume with another
    most_steps = int(min(most_steps, _MOST_GROWTH * fitting))
    run.follow_clock(min(fitting, most_steps), Deadline(run.budget_seconds, speed, most_steps, evaluation))
    return fitting


def steps_for_new_budget(options: TrainingOptions) -> int | None:
    """Return the total of a resumed run that has been given another budget, at the run's own speed so far."""
    resume = options.resume
    if not (resume and resume.total and options.budget and options.fills_budget):
        return None
    if resume.options.get("budget") and seconds_in(resume.options["budget"]) == seconds_in(options.budget):
        return None
    seconds_per_step = max(resume.seconds, 1e-9) / resume.step
    steps = int((seconds_in(options.budget) - resume.state.get("budget_overhead", 0)) / seconds_per_step)
    if steps < resume.step:
        raise UsageError(
            f"the run has already trained for {duration(resume.seconds)}, which leaves nothing of {options.budget}; "
            f"to finish it soon, pass --max_steps {finishing_total(resume.step)}"
        )
    return steps


# The clock


def can_change_total(options: TrainingOptions, args: TrainingArguments) -> bool:
    """Return whether the total may change mid-run. It may not when the masks or DeepSpeed's scheduler depend on it."""
    follows_total = getattr(options, "final_mlm_probability", None) is not None or args.deepspeed_plugin
    return not (follows_total or options.earlier_totals)


class Deadline(NamedTuple):
    seconds: float  # of which the clock's intervals and tolerances are shares
    speed: Throughput
    most_steps: int
    evaluation: Evaluation = Evaluation()
    closing_seconds: float | None = None  # by default `CLOSING_SECONDS`. A busy core hardly slows that work


class KeepToBudget(TrainerCallback):
    """Changes the run's total when the machine's speed is not the probe's. The first process's clock decides for all.

    A scheduler that the user has named keeps its shape, so its total changes only during the warm-up.
    """

    def __init__(self, deadline: Deadline, run: "Run") -> None:
        self.deadline, self.run = deadline, run
        self.step_times: deque[float] = deque(maxlen=_CHECKS_PER_ESTIMATE)
        self.last_check: tuple[int, float] | None = None  # its step and its time
        self.next_check = 1
        self.evaluation_slowdown = 1.0  # beside the probe's estimate
        self.step_time_at_evaluation: float | None = None  # when evaluation was last timed

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        step, schedule = state.global_step, self.run.schedule
        if step != self.next_check or step >= schedule.total:
            return
        seconds = self._time_steps(step)
        can_time = self.deadline.evaluation.sample and args.device.type == "cpu" and not args.dataloader_num_workers
        if can_time and not self.run.options.is_sharded and broadcast(self._evaluation_needs_timing(seconds)):
            self._time_evaluation(step, seconds)
        total, self.next_check = broadcast((self._total(step, seconds), self._next_check(step, seconds)))
        if total != schedule.total:
            replanned = schedule.replanned(step, total)
            if not (replanned.breakpoints and self.run.options.has_own_scheduler):
                self.run.change_schedule(replanned)

    def _time_steps(self, step: int) -> float:
        """Return the seconds that a step has taken lately."""
        now = time.monotonic()
        if self.last_check:
            self.step_times.append((now - self.last_check[1]) / (step - self.last_check[0]))
        self.last_check = step, now
        return statistics.median(self.step_times or [0.0]) or self.deadline.speed.seconds_per_step

    @property
    def _has_estimate(self) -> bool:
        return len(self.step_times) == _CHECKS_PER_ESTIMATE and any(self.step_times)

    def _evaluation_needs_timing(self, seconds: float) -> bool:
        change = seconds / self.step_time_at_evaluation if self.step_time_at_evaluation else math.inf
        return self._has_estimate and max(change, 1 / change) > _LARGE_SPEED_CHANGE

    def _time_evaluation(self, step: int, seconds_per_step: float) -> None:
        start, trainer, sample = time.monotonic(), self.run.trainer, self.deadline.evaluation.sample
        with trainer.accelerator.autocast():
            trainer.measure(sample)
        now = time.monotonic()
        self.evaluation_slowdown = (now - start) / len(sample) / self.deadline.speed.seconds_per_eval_example
        self.step_time_at_evaluation, self.last_check = seconds_per_step, (step, now)

    def _next_check(self, step: int, seconds: float) -> int:
        interval, warmup = math.ceil(_CHECK_SHARE * self.deadline.seconds / seconds), self.run.schedule.warmup_steps
        if self.run.options.has_own_scheduler and step < warmup:
            interval = min(interval, max(1, warmup // (2 * _CHECKS_PER_ESTIMATE)))
        return step + interval

    def _total(self, step: int, seconds: float) -> int:
        """Return the total from here on, if a step takes this many seconds."""
        deadline, schedule, total = self.deadline, self.run.schedule, self.run.schedule.total
        if not self._has_estimate:
            return total
        evaluating = deadline.evaluation.after + deadline.evaluation.during * (1 - step / total)
        evaluating *= (
            self.evaluation_slowdown * seconds / (self.step_time_at_evaluation or deadline.speed.seconds_per_step)
        )
        closing = deadline.closing_seconds or CLOSING_SECONDS
        remaining = (self.run.ends_at - time.monotonic() - evaluating - closing) / seconds
        is_decaying = bool(schedule.breakpoints) or step > schedule.decay_start(total)
        fewest = step + 1 if is_decaying else min(total, finishing_total(step))  # a run never ends without a decay
        wanted = max(fewest, min(step + int(remaining), deadline.most_steps))
        tolerated = _TOLERATED_SHARE * deadline.seconds / seconds
        if is_decaying or step > schedule.decay_start(wanted):
            tolerated = max(tolerated, _TOLERATED_SHARE_OF_DECAY * (total - step))
        return wanted if abs(wanted - total) > tolerated else total
