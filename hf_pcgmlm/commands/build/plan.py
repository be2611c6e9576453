"""A training command's options, with every default filled in and checked before any slow work. Nothing changes it."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from transformers import TrainingArguments

from ...config.options import RunOptions, build, check_at_least, pick
from ...config.resume import ResumeState
from ...errors import UsageError
from ...training.base import LOWER_IS_BETTER
from ...training.optimizers import DEFAULT_OPTIMIZER, MUON, muon_for

# Those that equal Trainer's own are spelt out too, so that a run's record holds them whatever Trainer's become.
_DEFAULTS = {
    "report_to": "none",
    "save_total_limit": 2,
    "seed": 42,
    "optim": DEFAULT_OPTIMIZER,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "logging_nan_inf_filter": False,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
}
_EVAL_SHARE = 0.125


@dataclass(frozen=True)
class Plan:
    past: ResumeState
    options: Mapping[str, Any]  # every setting, by its flag's name
    checked: TrainingArguments  # tells the device and the ranks. The trainer's are built once the data is known

    @property
    def run(self) -> RunOptions:
        return build(self.options, RunOptions)

    @property
    def trains(self) -> bool:
        return self.options.get("do_train", True)

    @property
    def evaluates(self) -> bool:
        return self.options.get("do_eval", True)

    @property
    def rows_a_step(self) -> int:
        return self.checked.train_batch_size * self.checked.gradient_accumulation_steps * self.checked.world_size

    @property
    def speaks(self) -> bool:
        return self.checked.process_index == 0

    def optimizers(self, model: Any) -> tuple[Any, None]:
        """For Trainer, which makes its own where there is None."""
        return muon_for(model, self.checked) if self.options["optim"] == MUON else None, None


class OneGpuArguments(TrainingArguments):
    """Without a launcher, Trainer would spread each batch over all GPUs from one process, which is slow."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


def idle_gpus() -> int:
    return 0 if "LOCAL_RANK" in os.environ else max(0, torch.cuda.device_count() - 1)


def training_arguments(past: ResumeState, options: Mapping[str, Any]) -> TrainingArguments:
    """With the defaults that follow the machine, and so are in no record."""
    machine: dict[str, Any] = {} if sys.stderr.isatty() else {"disable_tqdm": True}
    if not torch.accelerator.is_available():
        machine["use_cpu"] = True  # without it, launched processes would each train alone
    known = {"optim": DEFAULT_OPTIMIZER} if options["optim"] == MUON else {}
    kind = OneGpuArguments if idle_gpus() and past.command == "train" else TrainingArguments
    return kind(**{**machine, **pick(options, TrainingArguments), **known})


def is_sharded(args: TrainingArguments) -> bool:
    return bool(args.fsdp or args.deepspeed_plugin) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"


def _evaluation_defaults(given: Mapping[str, Any], along_the_way: bool) -> dict[str, Any]:
    """To keep the best model, a run must save whenever it evaluates."""
    best, metric = given.get("load_best_model_at_end"), given.get("metric_for_best_model")
    defaults: dict[str, Any] = {"greater_is_better": not metric.endswith(LOWER_IS_BETTER)} if metric else {}
    if best:
        saving = given.get("save_strategy")
        strategy = given.get("eval_strategy", saving if saving in ("steps", "epoch") else "steps")
        every = given.get("eval_steps", given.get("save_steps", _EVAL_SHARE))
        return defaults | {
            "eval_strategy": strategy,
            "save_strategy": strategy,
            "eval_steps": every,
            "save_steps": every,
        }
    if along_the_way and given.get("do_eval", True) and "eval_strategy" not in given:
        return defaults | {"eval_strategy": "steps", "eval_steps": _EVAL_SHARE}
    return defaults


def resolve(past: ResumeState, defaults: Mapping[str, Any], evaluates_along_the_way: bool) -> Mapping[str, Any]:
    """Flags win over the record of the run that is resumed, and that over today's defaults."""
    chosen = past.chosen
    options = {**_DEFAULTS, **_evaluation_defaults(chosen, evaluates_along_the_way), **defaults, **chosen}
    if {"lr_scheduler_type", "lr_scheduler_kwargs"} & chosen.keys():
        if past.flags.get("decay_share") is not None:
            raise UsageError("decay_share is a schedule of its own; drop it, or the lr_scheduler options")
        options["decay_share"] = None
    return MappingProxyType({**options, "output_dir": os.fspath(past.output_dir)})


def checked_arguments(past: ResumeState, options: Mapping[str, Any]) -> TrainingArguments:
    build(options, RunOptions)
    if options.get("do_predict"):
        raise UsageError("do_predict does not apply: there is no test set to predict")
    if options.get("greater_is_better") and options.get("metric_for_best_model", "").endswith(LOWER_IS_BETTER[1:]):
        raise UsageError(f"a lower {options['metric_for_best_model']} is better; drop greater_is_better")
    if past.checkpoint and not options.get("do_train", True):
        raise UsageError("without training nothing is resumed; to score a checkpoint, run `pcgmlm eval` on it")
    args = training_arguments(past, options)
    check_at_least(args, per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=1)
    if args.max_steps == 0 or args.num_train_epochs <= 0:
        raise UsageError("max_steps and num_train_epochs must be above 0; pass --do_train false to train nothing")
    if options["optim"] == MUON and (is_sharded(args) or args.optim_args):
        raise UsageError("optim muon needs whole matrices, so neither FSDP nor DeepSpeed; and it takes no optim_args")
    if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
        raise UsageError(
            "DeepSpeed's stage 3 is not supported: it hides the weights that are checked and saved; use FSDP"
        )
    if options.get("do_train", True) and not (options.get("dry_run") or options.get("overwrite_output_dir")):
        past.refuse_to_replace(Path(args.output_dir))
    return args
