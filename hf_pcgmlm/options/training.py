"""The options that `train`, `finetune` and `distill` share, and where each one's value came from.

None means that nobody has chosen a value yet. A recipe fills such options, and may fill none that the user gave.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

from ..errors import UsageError
from .base import (
    ReadOptions,
    Values,
    check_at_least,
    check_choice,
    check_known,
    internal,
    listed,
    option,
    seconds_in,
    setting,
)
from .record import Resume, read_resume, recordable

DEFAULT_OPTIMIZER, MUON = "adamw_torch_fused", "muon"
LOWER_IS_BETTER = ("loss", "perplexity", "mse")  # the endings of metrics' names
# Importing `TrainingArguments` takes seconds, so its fields are listed here. A test compares them with the real ones.
LISTED_VERSION = "5.27"
LIST_VALUED = ("include_for_metrics", "label_names", "debug")
_LISTED = """
output_dir per_device_train_batch_size num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
warmup_steps optim optim_args weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules
gradient_accumulation_steps average_tokens_across_devices max_grad_norm label_smoothing_factor bf16 fp16 bf16_full_eval
fp16_full_eval tf32 activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
gradient_checkpointing_kwargs torch_compile torch_compile_backend torch_compile_mode use_liger_kernel
liger_kernel_config use_cache neftune_noise_alpha torch_empty_cache_steps auto_find_batch_size logging_strategy
logging_steps logging_first_step log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level
log_level_replica disable_tqdm report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
eval_strategy eval_steps eval_delay per_device_eval_batch_size prediction_loss_only eval_on_start eval_do_concat_batches
eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics save_only_model save_strategy
save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub hub_token hub_private_repo hub_model_id
hub_strategy hub_always_push hub_revision load_best_model_at_end metric_for_best_model greater_is_better
ignore_data_skip restore_callback_states_from_checkpoint full_determinism seed data_seed use_cpu accelerator_config
parallelism_config dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns label_names
train_sampling_strategy length_column_name ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
ddp_static_graph ddp_backend ddp_timeout fsdp fsdp_config deepspeed debug skip_memory_metrics do_train do_eval
do_predict resume_from_checkpoint local_rank
"""
_PYTHON_ONLY = ("train_dataset", "eval_dataset", "callbacks", "compute_metrics")  # known here only to suggest them

# The origins of a value.
USER, PREPARED = "user", "prepared"  # this call gave it, or the call of `prepare` that wrote the training folder
RECORDED_FLAG, RECORDED_DEFAULT = "recorded flag", "recorded default"  # the resumed run had it
BUDGET, DATA = "budget", "data"  # the run chose it to suit one of these
DEFAULT = "default"


def trainer_option_names(exact: bool = True) -> list[str]:
    """The fields of `TrainingArguments`. With `exact`, a version of transformers other than the listed one is asked."""
    if not exact or version("transformers").startswith(f"{LISTED_VERSION}."):
        return _LISTED.split()
    from transformers import TrainingArguments

    return [field.name for field in fields(TrainingArguments) if field.init]


@dataclass(frozen=True)
class TrainingOptions(ReadOptions):
    command: ClassVar[str]
    default_output_dir: ClassVar[str]
    # A checkpoint restores these, so another value would be ignored. The trainer checks the masking and the data.
    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        "learning_rate",
        "weight_decay",
        "adam_beta1",
        "adam_beta2",
        "adam_epsilon",
        "optim",
        "optim_args",
    )

    train_file: list[str] | None = option(None, "Files, folders, globs or save_to_disk directories.")
    validation_file: list[str] | None = option(
        None, "The validation set. By default it is split off the training data."
    )
    validation_split_percentage: float = option(5.0, "The size of that split, where there is no validation_file.")
    overwrite_output_dir: bool = option(False, "Replace the model and the checkpoints in output_dir.")
    save_as: str | None = option(
        None, "'stock' saves a pcg-bert as transformers' BERT, which opens without this package."
    )
    license: str | None = option(None, "For the card, by its name on the Hub, such as apache-2.0.")
    language: list[str] | None = option(None, "For the card: ISO 639 codes, such as en.")
    decay_share: float | None = option(
        None, "Hold the learning rate, then decay it over this last share of the run; 0.6 in train."
    )
    earlier_totals: list[int] | None = option(
        None, "Repeats a run whose length changed. In each pair TOTAL STEP, it was planned for TOTAL steps until STEP."
    )
    dry_run: bool = option(False, "Prepare the data, print the plan and where each option comes from, and stop.")
    budget: str | None = setting()

    # The fields of `TrainingArguments` that this package reads. Those whose type lacks None are filled by every recipe.
    output_dir: str = setting()
    seed: int = setting()
    optim: str = setting()
    optim_args: str | None = setting()
    learning_rate: float = setting()
    warmup_steps: float = setting()
    lr_scheduler_type: str | None = setting()
    lr_scheduler_kwargs: dict | str | None = setting()
    max_steps: int | None = setting()
    num_train_epochs: float | None = setting()
    per_device_train_batch_size: int = setting()
    per_device_eval_batch_size: int | None = setting()
    gradient_accumulation_steps: int = setting()
    dataloader_num_workers: int | None = setting()
    dataloader_drop_last: bool | None = setting()
    bf16: bool | None = setting()
    fp16: bool | None = setting()
    do_train: bool = setting(True)
    do_eval: bool = setting(True)
    eval_strategy: str | None = setting()
    eval_steps: float | None = setting()
    save_strategy: str | None = setting()
    save_steps: float | None = setting()
    load_best_model_at_end: bool | None = setting()
    metric_for_best_model: str | None = setting()

    # For the command line, and for a command of which this run is one stage.
    started: float | None = internal()  # the `time.monotonic` from which the budget counts
    whole_budget: str | None = internal()  # the one that the user gave, for messages
    how_to_continue: str | None = internal()  # what to say after Ctrl-C

    other_arguments: Values = field(default_factory=dict)  # the remaining fields of `TrainingArguments`
    origins: Mapping[str, str] = field(default_factory=dict)  # of each option that has been given a value
    resume: Resume | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("save_as", self.save_as, ("stock",))
        for code in listed(self.language or []):
            if not re.fullmatch("[a-z]{2,3}|multilingual|code", str(code)):
                raise UsageError(f"language takes ISO 639 codes, such as en or swa, or multilingual; got {code!r}")
        if not 0 <= self.validation_split_percentage <= 50:
            raise UsageError(f"validation_split_percentage must be 0 to 50, got {self.validation_split_percentage}")
        if len(self.earlier_totals or ()) % 2:
            raise UsageError(f"earlier_totals takes pairs of a total and a step, got {self.earlier_totals}")
        if not 0 <= (self.decay_share or 0) <= 1:
            raise UsageError(f"decay_share must be 0 to 1, got {self.decay_share}")
        check_at_least(self, per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=1)
        if self.budget is not None:
            seconds_in(self.budget)
        self._check_trainer_options()

    def _check_trainer_options(self) -> None:
        if self.other_arguments.get("do_predict"):
            raise UsageError("do_predict does not apply: there is no test set to predict")
        if self.max_steps == 0 or (self.num_train_epochs is not None and self.num_train_epochs <= 0):
            raise UsageError("max_steps and num_train_epochs must be above 0; pass --do_train false to train nothing")
        if self.decay_share is not None and self.has_own_scheduler:
            raise UsageError("decay_share is a schedule of its own; drop it, or the lr_scheduler options")
        metric = self.metric_for_best_model or ""
        if self.other_arguments.get("greater_is_better") and metric.removeprefix("eval_") in LOWER_IS_BETTER[1:]:
            raise UsageError(f"a lower {metric} is better; drop greater_is_better")
        if self.resume and not self.do_train:
            raise UsageError("without training nothing is resumed; to score a checkpoint, run `pcgmlm eval` on it")
        if self.budget and not self.do_train:
            raise UsageError("a budget is for training; drop it, or do_train false")

    # Building

    @classmethod
    def of(cls, given: Values) -> Self:
        """Build the options from a call's keywords, and from the record of the run that they resume."""
        check_known(given, [*cls.names(), *trainer_option_names(), *_PYTHON_ONLY])
        user = {name: value for name, value in given.items() if value is not None or name == "save_total_limit"}
        if user.get("max_steps", 0) < 0:  # Trainer's way to say that it is not set
            del user["max_steps"]
        output_dir = os.path.expanduser(user.get("output_dir", cls.default_output_dir))
        if os.path.exists(output_dir) and not os.path.isdir(output_dir):
            raise UsageError(f"output_dir {output_dir} is a file")
        resume = read_resume(cls.command, user, Path(output_dir), cls.fixed_on_resume)
        layers: dict[str, Values] = {}
        if resume:
            layers = {RECORDED_DEFAULT: resume.options, RECORDED_FLAG: resume.flags}
            if user.get("warmup_steps", -1) == resume.state.get("warmup_share"):
                del user["warmup_steps"]  # it is a share of the run's first total, and the record has it in steps
        layers |= cls._given_layers(user, resume)
        values = {name: value for layer in layers.values() for name, value in layer.items()}
        origins = {name: origin for origin, layer in layers.items() for name in layer}
        if (
            user.keys() & {"lr_scheduler_type", "lr_scheduler_kwargs"}
            and origins.get("decay_share") == RECORDED_DEFAULT
        ):
            values["decay_share"] = None
        return cls._build({**values, "output_dir": output_dir}, {"output_dir": DEFAULT, **origins}, resume)

    @classmethod
    def _given_layers(cls, user: Values, resume: Resume | None) -> dict[str, Values]:
        """Return the options of this call, by their origin."""
        return {USER: user}

    @classmethod
    def _build(cls, values: Values, origins: Mapping[str, str], resume: Resume | None) -> Self:
        names = set(cls.names())
        own = {name: value for name, value in values.items() if name in names}
        others = {name: value for name, value in values.items() if name not in names}
        return cls(**own, other_arguments=others, origins=origins, resume=resume)

    def _with(self, values: Values, origin: str) -> Self:
        return self._build({**self.as_dict(), **values}, {**self.origins, **dict.fromkeys(values, origin)}, self.resume)

    def fill(self, defaults: Values) -> Self:
        """Give defaults to the options that nobody has chosen. A resumed run keeps the defaults that it began with."""
        if self.resume and self.resume.has_all_options:
            return self
        return self._with({name: x for name, x in defaults.items() if not self.is_chosen(name)}, DEFAULT)

    def choose(self, **choices: object) -> Self:
        """Set options to suit the budget or the data, unless the user has. The card's command repeats them."""
        free = {name: x for name, x in choices.items() if self.origins.get(name, DEFAULT) in (DEFAULT, BUDGET, DATA)}
        return self.overrule(**free)

    def overrule(self, **values: object) -> Self:
        """Set options whoever has chosen them, as when a run's total changes."""
        return self._with(values, BUDGET if self.was_given("budget") else DATA)

    # Who chose what. Only the recipes, the checks of a resume and the card ask

    def is_chosen(self, *names: str) -> bool:
        """Return whether one of these options has a value other than this call's default."""
        return any(self.origins.get(name, DEFAULT) != DEFAULT for name in names)

    def was_given(self, *names: str) -> bool:
        """Return whether the user gave one of these options in this call."""
        return any(self.origins.get(name) in (USER, PREPARED) for name in names)

    def flags(self) -> dict[str, Any]:
        """Return the options that repeat the run: what the user gave and what the run chose, in all of its calls."""
        return {name: x for name, x in self.as_dict().items() if self.origins[name] not in (DEFAULT, RECORDED_DEFAULT)}

    def as_given(self) -> Self:
        """Return these options with only this call's own counted as flags."""
        return replace(self, origins={name: origin for name, origin in self.origins.items() if origin == USER})

    def explain(self) -> dict[str, dict[str, object]]:
        """Return each option's value and origin, for `--dry_run`."""
        shown = {RECORDED_FLAG: "record", RECORDED_DEFAULT: "record"}
        values, origins = recordable(self.as_dict()), self.origins
        return {
            name: {"value": values[name], "origin": shown.get(origins[name], origins[name])}
            for name in sorted(values.keys() - self.internal_names())
        }

    @property
    def fills_budget(self) -> bool:
        """Whether the budget decides the run's length. The user's own number of steps or epochs overrules it."""
        return self.budget is not None and not self.was_given("max_steps", "num_train_epochs")

    # Reading

    def as_dict(self) -> dict[str, Any]:
        """Return every option that has been given a value."""
        others = self.other_arguments
        return {name: others[name] if name in others else getattr(self, name) for name in self.origins}

    @property
    def checkpoint(self) -> Path | None:
        return self.resume.checkpoint if self.resume else None

    @property
    def is_new_run(self) -> bool:
        """Whether the run has yet to make its choices. One from a plain Trainer's checkpoint has no record of any."""
        return self.resume is None or not self.resume.has_record

    @property
    def saves_model(self) -> bool:
        return self.do_train

    @property
    def has_own_scheduler(self) -> bool:
        return self.lr_scheduler_type is not None or self.lr_scheduler_kwargs is not None

    @property
    def is_sharded(self) -> bool:
        """Whether the options or the launcher ask for FSDP or DeepSpeed."""
        launched = [os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() for engine in ("FSDP", "DEEPSPEED")]
        return bool(self.other_arguments.get("fsdp") or self.other_arguments.get("deepspeed") or "true" in launched)

    def global_batch_size(self, processes: int) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * processes
