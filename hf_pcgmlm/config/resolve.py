"""One frozen configuration for a training command.

An option takes its value from the last of these that has one: the defaults, what the run chose to suit its budget
or its data, the record of the resumed run, and the user.
"""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Self, get_type_hints

from ..errors import UsageError
from ..utils.paths import as_list
from .defaults import COMMON, LOWER_IS_BETTER
from .legacy import format_1_defaults
from .options import (
    DataOptions,
    DistillOptions,
    FinetuneOptions,
    MaskingOptions,
    ModelOptions,
    RunOptions,
    SequenceOptions,
    Values,
    build,
    check_known,
)
from .prepared import PreparedFolder
from .reading import ReadOptions
from .resume import ResumeState, read_resume_state, recordable
from .trainer_options import TrainerOptions, trainer_option_names

_DEFAULT_OUTPUT_DIRS = {"train": "ckpt", "finetune": "finetuned", "distill": "distilled"}
_RECIPE = "recipe"  # in a run's state: absent up to release 0.3.0, 2 in release 0.4.0, and 3 since
_PYTHON_ONLY = ("train_dataset", "eval_dataset", "callbacks", "compute_metrics")  # here, only to suggest them


@dataclass(frozen=True)
class Sources:
    """The options of one call, by where they come from."""

    command: str
    user: Values
    resume: ResumeState | None = None
    choices: Values = field(default_factory=dict)  # what the run chose to suit its budget or its data
    defaults: Values = field(default_factory=dict)
    state: Values = field(default_factory=dict)  # no options, but needed on a resume: `warmup_share`, `budget_overhead`
    prepared: PreparedFolder | None = None
    from_prepared: frozenset[str] = frozenset()  # options that count as the user's, who gave them to `prepare`

    @classmethod
    def read(cls, command: str, given: Values, groups: tuple[type, ...]) -> Self:
        """Check the names of the user's options, and read the record of the run that they resume."""
        check_known(given, *groups, also=[*trainer_option_names(), *_PYTHON_ONLY])
        user = {name: value for name, value in given.items() if value is not None or name == "save_total_limit"}
        output_dir = Path(user.get("output_dir", _DEFAULT_OUTPUT_DIRS[command])).expanduser()
        if output_dir.exists() and not output_dir.is_dir():
            raise UsageError(f"output_dir {output_dir} is a file")
        resume = read_resume_state(command, user, output_dir)
        recorded, state = (resume.options, resume.state) if resume else ({}, {})
        state = state if resume and resume.record_format else {_RECIPE: 3}
        if "warmup_share" in state and user.get("warmup_steps") == state["warmup_share"]:
            del user["warmup_steps"]  # it is a share of the run's first total, and the record has it in steps
        prepared = PreparedFolder.find({**recorded, **user}.get("train_file")) if command == "train" else None
        if prepared is None:
            return cls(command, user, resume, state=state)
        kept, added = prepared.apply(user, resuming=bool(recorded))
        return cls(command, {**kept, **added}, resume, state=state, prepared=prepared, from_prepared=frozenset(added))

    def defaulting_to(self, defaults: Values) -> Self:
        """Add a command's defaults. A resumed run keeps those that it began with, whatever they have become since."""
        if self.from_format_1:
            defaults = format_1_defaults(self.command, defaults, self.on_builtin_corpus)
        return replace(self, defaults=COMMON if self.recorded else {**COMMON, **defaults})

    @property
    def recorded(self) -> Values:
        """The options of the run that is resumed."""
        return self.resume.options if self.resume else {}

    @property
    def flags(self) -> Values:
        """What the user set and the run chose, in this call and in those that it resumes."""
        return {**self.choices, **(self.resume.flags if self.resume else {}), **self.user}

    @property
    def chosen(self) -> Values:
        """Everything but this call's defaults."""
        return {**self.choices, **self.recorded, **self.flags}

    @property
    def from_format_1(self) -> bool:
        return self.resume is not None and self.resume.record_format == 1

    @property
    def from_older_release(self) -> bool:
        """Whether the run began with release 0.3.0 or earlier, and so must go on preparing its data in that way."""
        return self.resume is not None and self.resume.record_format is not None and _RECIPE not in self.state

    @property
    def interleaves_streams(self) -> bool:
        """Whether a stream draws from all over its sources. One that began with release 0.4.0 or earlier does not."""
        return self.state.get(_RECIPE, 0) >= 3

    @property
    def on_builtin_corpus(self) -> bool:
        return not {"train_file", "dataset_name"} & self.chosen.keys()

    def origin(self, name: str) -> str:
        layers = {"prepared": self.from_prepared, "user": self.user, "record": self.recorded}
        layers["budget" if "budget" in self.user else "data"] = self.choices
        return next((origin for origin, values in layers.items() if name in values), "default")

    def merged(self) -> Values:
        chosen = self.chosen
        values = {**self.defaults, **chosen}
        if {"lr_scheduler_type", "lr_scheduler_kwargs"} & chosen.keys():
            if self.flags.get("decay_share") is not None:
                raise UsageError("decay_share is a schedule of its own; drop it, or the lr_scheduler options")
            values["decay_share"] = None
        values["output_dir"] = os.path.expanduser(values.get("output_dir", _DEFAULT_OUTPUT_DIRS[self.command]))
        return MappingProxyType(values)


@dataclass(frozen=True)
class RunConfig:
    """What `train` and `finetune` share. Each field after `values` is a typed view of some of the values."""

    sources: Sources
    values: Values
    run: RunOptions
    read: ReadOptions
    trainer: TrainerOptions

    @classmethod
    def resolve(cls, sources: Sources) -> Self:
        values = sources.merged()
        groups = list(get_type_hints(cls).values())[2:]
        return cls(sources, values, *(build(values, group) for group in groups))

    def __post_init__(self) -> None:
        metric = self.values.get("metric_for_best_model", "")
        if self.values.get("greater_is_better") and metric.removeprefix("eval_") in LOWER_IS_BETTER[1:]:
            raise UsageError(f"a lower {metric} is better; drop greater_is_better")
        if self.checkpoint and not self.trainer.do_train:
            raise UsageError("without training nothing is resumed; to score a checkpoint, run `pcgmlm eval` on it")

    def with_defaults(self, **values: object) -> Self:
        """Add defaults that are known only once the data has been read."""
        return self.resolve(replace(self.sources, defaults={**self.sources.defaults, **values}))

    def with_choices(self, **values: object) -> Self:
        """Add what the run chose to suit its budget or its data, where no default depends on it."""
        return self.resolve(replace(self.sources, choices={**self.sources.choices, **values}))

    def with_state(self, **values: object) -> Self:
        return self.resolve(replace(self.sources, state={**self.sources.state, **values}))

    def with_user(self, **values: object) -> Self:
        """Add the options that follow from the new total that the user has given a resumed run."""
        return self.resolve(replace(self.sources, user={**self.sources.user, **values}))

    @property
    def checkpoint(self) -> Path | None:
        return self.sources.resume.checkpoint if self.sources.resume else None

    @property
    def saves_model(self) -> bool:
        return self.trainer.do_train

    @property
    def max_seq_length(self) -> int:
        return self.values["max_seq_length"]

    def global_batch_size(self, processes: int) -> int:
        return self.trainer.per_device_train_batch_size * self.trainer.gradient_accumulation_steps * processes

    def record(self) -> dict[str, object]:
        """Return what each checkpoint stores, so that a resume needs no flags."""
        return {
            "command": self.sources.command,
            "started_in": os.path.relpath(Path.cwd(), Path(self.trainer.output_dir).resolve()),
            "flags": recordable(self.sources.flags),
            "options": recordable(self.values),
            "state": self.sources.state,
        }

    def explain(self) -> dict[str, dict[str, object]]:
        """Return each option's value and origin, for `--dry_run`."""
        values = recordable(self.values)
        return {name: {"value": values[name], "origin": self.sources.origin(name)} for name in sorted(values)}


@dataclass(frozen=True)
class PretrainConfig(RunConfig):
    data: DataOptions
    sequence: SequenceOptions
    model: ModelOptions
    masking: MaskingOptions

    def __post_init__(self) -> None:
        super().__post_init__()
        data, weights = self.data, self.data.train_weights
        if data.dataset_name is not None and self.run.train_file is not None:
            raise UsageError("give train_file or dataset_name, not both")
        if weights and not self.sources.prepared and len(weights) != len(as_list(self.run.train_file or ())):
            raise UsageError(f"train_weights needs one number for each train_file, and has {len(weights)}")
        if data.budget and not self.trainer.do_train:
            raise UsageError("a budget is for training; drop it, or do_train false")
        if data.streaming and self.trainer.max_steps < 0 and not (data.budget or self.run.dry_run):
            raise UsageError("a stream has no known length; say how long to train with --max_steps")

    @property
    def saves_model(self) -> bool:
        """Whether the run saves a model. One that was trimmed or cut is saved even without training."""
        return self.trainer.do_train or self.model.reshapes

    @property
    def hub(self) -> dict[str, str | None]:
        return hub_arguments(self.values)


@dataclass(frozen=True)
class FinetuneConfig(RunConfig):
    task: FinetuneOptions

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.run.train_file is None:
            raise UsageError("finetune needs labelled data; give it with --train_file")


@dataclass(frozen=True)
class DistillConfig(RunConfig):
    task: FinetuneOptions
    distill: DistillOptions


def hub_arguments(values: Values) -> dict[str, str | None]:
    """Return the keywords of `from_pretrained` that say how to reach the Hub."""
    revision = values.get("model_revision", "main")
    return {"cache_dir": values.get("cache_dir"), "revision": revision, "token": values.get("token")}
