"""What `--budget` chooses once the text is prepared: the number of steps, and how much to evaluate."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from transformers import TrainingArguments

from ...config import presets
from ...config.options import Values, seconds_in
from ...config.resolve import PretrainConfig
from ...errors import UsageError
from ...training.distributed import broadcast
from ...utils.display import duration
from ..common.arguments import is_sharded
from ..common.length import with_fixed_warmup
from ..pretrain.dataset import PretrainingData
from ..pretrain.setup import PretrainingSetup
from .deadline import Deadline, can_correct_total
from .timing import Throughput, evaluation_starts_slowly, measure_throughput

_TIMING_SHARE, _EVALUATION_SHARE = 0.03, 0.03  # of the budget
_ROUGH_TIMING_SECONDS, _MOST_GROWTH = 1.0, 4  # where the total is corrected later, and how many times it may grow
_MIN_STEPS, _MIN_EVAL_EXAMPLES, _MAX_EVALUATIONS = 10, 2048, 8
_RETIMED_EVAL_EXAMPLES = 128
_BUILDING_SECONDS, _CLOSING_SECONDS = 2.0, 1.0  # to build the model; to save it, fill some masks and exit


class NoTimeToTrain(UsageError):
    def __init__(self, budget: str, cause: str) -> None:
        super().__init__(f"a budget of {budget} leaves no time to train: {cause}. Give a longer --budget")
        self.cause = cause


@contextmanager
def as_part_of(budget: str | None) -> Iterator[None]:
    """Around a run that gets a share of the user's budget: have its refusal quote the whole, which the user knows."""
    try:
        yield
    except NoTimeToTrain as error:
        raise NoTimeToTrain(str(budget), error.cause) from None


def _plan_evaluation(
    config: PretrainConfig, args: TrainingArguments, data: PretrainingData, speed: Throughput, budget: float
) -> tuple[Values, float, float]:
    """Return options that keep evaluation to a small share of the budget, and its seconds in and outside training."""
    examples = min(data.summary["validation_rows"], config.data.max_eval_samples or math.inf)
    if not examples or not config.trainer.do_eval:
        return {}, 0.0, 0.0
    options: dict[str, object] = {}
    affordable = max(_MIN_EVAL_EXAMPLES, int(_EVALUATION_SHARE * budget / speed.seconds_per_eval_example))
    if examples > affordable and not config.data.max_eval_samples:
        examples = options["max_eval_samples"] = affordable
    seconds = speed.seconds_to_start_eval + examples * speed.seconds_per_eval_example
    during_training: float = min(_MAX_EVALUATIONS, int(_EVALUATION_SHARE * budget / seconds))
    if {"eval_strategy", "eval_steps", "load_best_model_at_end"} & config.sources.user.keys():
        per_epoch = data.epoch_size / config.global_batch_size(args.world_size) + 1
        interval = {"steps": args.eval_steps, "epoch": per_epoch, "no": math.inf}[args.eval_strategy.value]
        during_training = 1 / interval if interval < 1 else budget / (interval * speed.seconds_per_step + seconds)
    elif during_training < 2:
        options["eval_strategy"], during_training = "no", 0
    else:
        options["eval_steps"] = math.ceil(1000 / during_training) / 1000
    before_and_after = 2 if data.has_several_validation_sets else bool(config.model.model_name_or_path)
    return options, during_training * seconds, (1 + before_and_after) * seconds


def fit_steps(
    config: PretrainConfig, args: TrainingArguments, setup: PretrainingSetup, ends_at: float, notes: list[str]
) -> tuple[PretrainConfig, Deadline | None]:
    """Choose the steps and the evaluations that fill the time until `ends_at`. Any warning is added to `notes`."""
    budget, data, examples = seconds_in(str(config.data.budget)), setup.data, setup.data.epoch_size

    def seconds_left() -> float:
        return broadcast(ends_at - time.monotonic())

    corrects, timing = can_correct_total(config, args), min(60.0, max(2.5, _TIMING_SHARE * budget))
    speed = measure_throughput(config, setup, max(_ROUGH_TIMING_SECONDS, timing / 5) if corrects else timing)
    evaluation, seconds_during, seconds_outside = _plan_evaluation(config, args, data, speed, budget)
    overhead = speed.seconds_to_start + seconds_during + seconds_outside + _BUILDING_SECONDS + _CLOSING_SECONDS
    steps = int((seconds_left() - overhead) / speed.seconds_per_step)
    epochs = presets.MAX_ADAPTATION_EPOCHS if config.model.model_name_or_path else presets.MAX_EPOCHS
    limit = _MOST_GROWTH * steps
    if examples < math.inf:
        limit = min(limit, epochs * math.ceil(examples / config.global_batch_size(args.world_size)))
    if steps > limit > 0:
        steps = limit
        notes.append(
            f"the text is too small for {duration(budget)}: the run stops after {epochs} epochs, "
            f"in about {duration(steps * speed.seconds_per_step)}. More text would give a better model"
        )
    elif steps < _MIN_STEPS:
        cause = f"starting took {duration(budget - seconds_left())}, and a step takes {speed.seconds_per_step:.2g} s"
        raise NoTimeToTrain(str(config.data.budget), cause)
    overhead = budget - seconds_left() + _BUILDING_SECONDS + _CLOSING_SECONDS  # for a resume with another budget
    config = config.with_state(budget_overhead=round(overhead, 1)).with_choices(**evaluation, max_steps=steps)
    if not corrects:
        return config, None
    can_retime = seconds_outside > 0 and not evaluation_starts_slowly(args) and not is_sharded(config.values)
    deadline = Deadline(
        ends_at=ends_at,
        budget=budget,
        seconds_per_step=speed.seconds_per_step,
        evaluation_seconds=seconds_during,
        final_evaluation_seconds=seconds_outside / (2 if config.model.model_name_or_path else 1),
        closing_seconds=_CLOSING_SECONDS,
        most_steps=limit,
        evaluation_sample=data.split("validation", _RETIMED_EVAL_EXAMPLES * args.world_size) if can_retime else None,
        seconds_per_eval_example=speed.seconds_per_eval_example,
    )
    return with_fixed_warmup(config, steps), deadline
