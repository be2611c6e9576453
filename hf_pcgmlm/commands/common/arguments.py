"""From a configuration to `TrainingArguments`, with the schedule that depends on the size of the dataset."""

import json
import math
import os
import sys
from collections.abc import Iterable

import torch
from transformers import TrainingArguments, get_scheduler
from transformers.utils import is_in_notebook

from ...config.options import Values
from ...config.presets import MAX_EPOCHS
from ...config.resolve import RunConfig
from ...config.trainer_options import DEFAULT_OPTIMIZER, MUON, trainer_option_names
from ...errors import UsageError, as_usage_error
from ...training.arguments import OneGpuArguments, idle_gpus
from ...training.callbacks.schedule import Factor
from ...utils.display import printable

_EPOCHS = 3.0


def training_arguments(values: Values) -> TrainingArguments:
    """Build the arguments. The defaults of `disable_tqdm` and `use_cpu` depend on the machine, so no run saves them."""
    keywords: dict[str, object] = {} if sys.stderr.isatty() or is_in_notebook() else {"disable_tqdm": True}
    if not torch.accelerator.is_available():
        keywords["use_cpu"] = True  # without it, launched processes would each train alone
    keywords |= {name: values[name] for name in trainer_option_names() if name in values}
    if keywords["optim"] == MUON:  # Trainer does not know it, and is given the optimizer itself
        keywords["optim"] = DEFAULT_OPTIMIZER
    with as_usage_error("TrainingArguments", ValueError, ImportError, OSError):
        return (OneGpuArguments if idle_gpus() else TrainingArguments)(**keywords)


def is_sharded(values: Values) -> bool:
    """Return whether the options or the launcher ask for FSDP or DeepSpeed."""
    launched = (os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true" for engine in ("FSDP", "DEEPSPEED"))
    return bool(values.get("fsdp") or values.get("deepspeed") or any(launched))


def checked_arguments(config: RunConfig) -> TrainingArguments:
    """Have transformers check the options before any slow work. The result also tells the device and the processes."""
    args = training_arguments(config.values)
    learning_rate_factor(config, 10**9)
    if config.trainer.optim == MUON and (is_sharded(config.values) or args.optim_args):
        raise UsageError("optim muon needs whole matrices, so neither FSDP nor DeepSpeed; and it takes no optim_args")
    if args.deepspeed_plugin and args.deepspeed_plugin.zero_stage == 3:
        raise UsageError("DeepSpeed's stage 3 hides the weights that are checked and saved; use FSDP instead")
    return args


def log(args: TrainingArguments, lines: Iterable[str]) -> None:
    """Print to stderr, from the first process only."""
    if args.process_index == 0:
        print(*map(printable, lines), sep="\n", file=sys.stderr)


def learning_rate_factor(config: RunConfig, total: int) -> Factor | None:
    """Return the schedule that Trainer gives a run of `total` steps, or None for one that reacts to metrics."""
    kind, keywords = config.values.get("lr_scheduler_type", "linear"), config.values.get("lr_scheduler_kwargs")
    if config.run.decay_share is not None:
        kind, keywords = "warmup_stable_decay", {"num_decay_steps": int(config.run.decay_share * total)}
    warmup = config.values["warmup_steps"]
    optimizer = torch.optim.SGD([torch.zeros(())], config.trainer.learning_rate or 1.0)
    with as_usage_error("lr_scheduler_type and lr_scheduler_kwargs", ValueError, TypeError):
        keywords = json.loads(keywords) if isinstance(keywords, str) else keywords
        scheduler = get_scheduler(kind, optimizer, int(warmup) or math.ceil(warmup * total), total, keywords)
    return scheduler.lr_lambdas[0] if hasattr(scheduler, "lr_lambdas") else None


class Schedule:
    """The length of a run, and the options that follow from it."""

    def __init__(self, config: RunConfig, processes: int, examples: int | None, useful_steps: int = 0) -> None:
        """`examples` is None for a stream. A small dataset gets more than three epochs, up to about `useful_steps`."""
        trainer = config.trainer
        self.steps = self._decay_basis = trainer.max_steps
        if self.steps < 0 and examples is not None:
            per_epoch = math.ceil(examples / config.global_batch_size(processes))
            if "num_train_epochs" not in config.values:
                config = config.with_defaults(num_train_epochs=min(MAX_EPOCHS, max(_EPOCHS, useful_steps // per_epoch)))
            epochs = config.values["num_train_epochs"]
            self.steps = self._decay_basis = math.ceil(epochs * per_epoch)
            if config.values.get("dataloader_drop_last"):
                batches = examples // (trainer.per_device_train_batch_size * processes)
                self.steps = math.ceil(epochs * math.ceil(batches / trainer.gradient_accumulation_steps))
        self.config = config  # with its number of epochs: this is what a checkpoint records

    def change_total(self, total: int, earlier_totals: list[int]) -> None:
        """Set another total, as a budget does when it corrects its choice during the run."""
        history = {"earlier_totals": earlier_totals} if earlier_totals else {}
        self.config, self.steps, self._decay_basis = self.config.with_choices(max_steps=total, **history), total, total

    @property
    def decay_steps(self) -> int:
        return int((self.config.run.decay_share or 0) * self._decay_basis)

    def trainer_values(self, has_validation_set: bool) -> Values:
        values, keeps_best = dict(self.config.values), self.config.values.get("load_best_model_at_end")
        if self.config.run.decay_share is not None:
            values["lr_scheduler_type"] = "warmup_stable_decay"
            values["lr_scheduler_kwargs"] = {"num_decay_steps": self.decay_steps}
        if not has_validation_set:
            if (
                self.config.sources.flags.get("eval_strategy", "no") != "no"
                or values.get("eval_on_start")
                or keeps_best
            ):
                raise UsageError(
                    "there is no validation set to evaluate on; give a validation_file, or drop eval_strategy"
                )
            values["eval_strategy"] = "no"
        # Trainer stores these intervals in steps, and on a resume would take a share of the run for a changed value.
        for name in ("logging_steps",) if keeps_best else ("logging_steps", "eval_steps", "save_steps"):
            if self.steps > 0 and 0 < (values.get(name) or 0) < 1:
                values[name] = math.ceil(values[name] * self.steps)
        return values
