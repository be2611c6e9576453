"""`--context_length` for a new model: a run on short sequences, and then a run from its model on long ones."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from ...config.options import PRETRAIN_OPTIONS, ModelOptions, Values, field_names, seconds_in
from ...config.record import discard_checkpoints, list_checkpoints
from ...config.resolve import PretrainConfig, Sources
from ...config.resume import SECRETS
from ...errors import UsageError
from ..budget.fit import as_part_of
from ..common.arguments import checked_arguments
from ..common.output_dir import lock_output_dir
from ..common.result import RunResult
from ..common.train import SHORT_FOLDER
from .config import resolve_pretraining

_LONG_SHARE, _RATE_SHARE = 0.2, 0.25  # of the steps or the budget, and of the first run's learning rate
_LEAST_SECONDS = 15  # that the second run needs to start and to end
_OF_THE_FIRST_RUN = {
    *("max_seq_length", "max_steps", "num_train_epochs", "earlier_totals", "warmup_steps", "resume_from_checkpoint"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "push_to_hub"),
    *field_names(ModelOptions),
} - {"objective", "dtype", "dropout", "context_length", *SECRETS}


def _resolved(options: Values) -> PretrainConfig:
    return resolve_pretraining(Sources.read("train", options, PRETRAIN_OPTIONS))


def _first_run(config: PretrainConfig, options: Values) -> Values:
    """Check a new run, clear away the checkpoints of one that it replaces, and return its first part's options."""
    if config.checkpoint or config.sources.prepared or (config.model.context_length or 0) <= config.max_seq_length:
        raise UsageError(
            f"context_length must be above max_seq_length, {config.max_seq_length}, and needs a new run on raw text; "
            "to extend a finished model, give it as --model_name_or_path"
        )
    with lock_output_dir(config, args := checked_arguments(config)):
        if args.should_save and not config.run.dry_run:
            discard_checkpoints(config.trainer.output_dir)
    shorter: dict[str, object] = {"output_dir": Path(config.trainer.output_dir, SHORT_FOLDER), "push_to_hub": None}
    if config.data.budget:
        shorter["budget"] = f"{(1 - _LONG_SHARE) * seconds_in(config.data.budget):.3f}s"
    if "max_steps" in config.sources.user:
        shorter["max_steps"] = math.ceil((1 - _LONG_SHARE) * config.trainer.max_steps)
    return {**options, **shorter}


def run_stages(options: Values, started: float, run: Callable[[PretrainConfig, float], RunResult]) -> RunResult:
    """Call `run` once, or twice for a new model with a `context_length`. A resume finds the run that it is in."""
    short = Path(options.get("output_dir", "ckpt"), SHORT_FOLDER).expanduser()
    in_first_run = list_checkpoints(short) and not list_checkpoints(short.parent)
    resumes = str(options.get("resume_from_checkpoint")).lower() in ("true", "auto")
    config = _resolved({**options, "output_dir": short, "push_to_hub": None} if resumes and in_first_run else options)
    if not (length := config.model.context_length) or config.model.model_name_or_path:
        return run(config, started)
    budget, ratio = config.data.budget, _LONG_SHARE / (1 - _LONG_SHARE)
    if Path(config.trainer.output_dir).name != SHORT_FOLDER:
        config = _resolved(_first_run(config, options))
    with as_part_of(budget):
        result = run(config, started)
    if config.run.dry_run:
        return result
    plan, short = result["plan"], Path(config.trainer.output_dir)
    step_tokens, processes = plan["rows_a_step"] * config.max_seq_length, checked_arguments(config).world_size
    batch_size = max(1, round(step_tokens / length / processes))
    longer = {name: value for name, value in config.sources.flags.items() if name not in _OF_THE_FIRST_RUN}
    longer |= {"model_name_or_path": str(short), "output_dir": short.parent, "push_to_hub": options.get("push_to_hub")}
    longer |= {name: config.values[name] for name in ("optim", "weight_decay", "adam_beta2")}
    longer |= {"learning_rate": _RATE_SHARE * plan["learning_rate"], "per_device_train_batch_size": batch_size}
    if config.data.budget:
        longer["budget"] = f"{max(_LEAST_SECONDS, ratio * seconds_in(config.data.budget)):.3f}s"
    if not config.data.budget or "max_steps" in config.sources.user:
        longer["max_steps"] = max(1, round(ratio * plan["steps"] * step_tokens / (batch_size * processes * length)))
    with as_part_of(budget):
        return run(_resolved(longer), time.monotonic())
