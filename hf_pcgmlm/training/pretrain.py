"""From raw text to a saved model with its card: what `pcgmlm train` runs."""

import math
import os
import sys
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import IntervalStrategy, SchedulerType, TrainingArguments, set_seed

from ..data.builtin import BuiltinPart
from ..data.collator_base import masking_settings
from ..data.corpus import Corpus, Preparation, prepare, summary_lines
from ..data.reading.documents import describe
from ..data.reading.sources import Part, file_parts, hub_parts, saved_validation_parts
from ..data.streaming import StreamedRows
from ..display import printable
from ..model.loading import max_positions, open_config, open_tokenizer
from .cards import Card, command_line, data_sources, training_section
from .inference import sample_blanks
from .models import make_config, make_model, model_class_for
from .runs import resume_point, run_training, save_run, training_arguments
from .settings import PRETRAIN_SETTINGS, SIZES, ModelSettings, build, check_known, pick
from .trainer import PCGMLMTrainer, data_seed, sampling_strategy

# The run without arguments, tuned to learn from context in about two minutes on two cores.
BUILTIN_DEFAULTS = {"max_seq_length": 32, "mlm_probability": 0.3, "vocab_size": 1500, "max_steps": 2800}
DEFAULT_LENGTH = 128
_TINY_ELECTRA_LENGTH = 32  # on longer rows, its discriminator takes thousands of steps to start using context
_USEFUL_STEPS = {"mlm": 2000, "electra": 3200, "t5": 2000}
_MOST_EPOCHS, DECAY_SHARE = 40, 0.3
_TASKS = {"mlm": "fill-mask", "electra": "feature-extraction", "t5": "text-generation"}


class Pretraining:
    """One run. Building it checks the options and prepares the data."""

    def __init__(self, given: dict[str, Any]) -> None:
        check_known(given, *PRETRAIN_SETTINGS, TrainingArguments)
        self.given, self.options = given, {**self._builtin_defaults(given), **given}
        self.run, self.data, self.rows, self.read, self.model, self.masking = (
            build(self.options, kind) for kind in PRETRAIN_SETTINGS
        )
        self.hub = {"cache_dir": self.data.cache_dir, "revision": self.model.model_revision, "token": self.model.token}
        self.args = training_arguments(pick(self.options, TrainingArguments), self._training_defaults())
        self.trains = given.get("do_train", True)
        if self.data.streaming and self.args.max_steps < 0 and not self.data.dry_run:
            raise ValueError("a stream has no known length; say how long to train with --max_steps")
        if self.data.streaming and sampling_strategy(self.args) == "group_by_length":
            raise ValueError("a stream cannot be grouped by length")
        self.checkpoint = resume_point(self.args, self.run.overwrite_output_dir, self.trains and not self.data.dry_run)
        self.length = self._row_length()
        self._prepare()

    @staticmethod
    def _builtin_defaults(given: dict[str, Any]) -> dict[str, Any]:
        if (
            given.get("train_file") is not None
            or given.get("dataset_name") is not None
            or given.get("model_name_or_path")
        ):
            return {}
        yields_to = {
            "vocab_size": given.get("tokenizer_name"),
            "max_steps": "num_train_epochs" in given,
            "mlm_probability": given.get("objective") == "t5",
        }
        return {name: value for name, value in BUILTIN_DEFAULTS.items() if not yields_to.get(name)}

    def _training_defaults(self) -> dict[str, Any]:
        defaults = {"output_dir": "ckpt", "warmup_steps": 0.1, "weight_decay": 0.01, "logging_steps": 0.025}
        if not self.model.model_name_or_path:
            rate = 1e-4 if self.model.config_name else self.model.preset.learning_rate
            rate *= 0.35 if self.model.objective == "electra" else 1  # its discriminator stalls at the masked LM's rate
            defaults |= {"learning_rate": rate, "adam_beta2": 0.98}
            defaults |= {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 32}
        return defaults

    def _row_length(self) -> int:
        source, asked = self.model.model_name_or_path or self.model.config_name, self.rows.max_seq_length
        config = open_config(source, self.hub) if source else None
        if config is not None:
            model_class_for(config, self.model.objective)
        elif self.model.objective == "electra" and self.model.preset is SIZES["tiny"]:
            return asked or _TINY_ELECTRA_LENGTH
        return asked or min(DEFAULT_LENGTH, (config and max_positions(config)) or DEFAULT_LENGTH)

    def _parts(self) -> tuple[list[Part], list[Part]]:
        run, data = self.run, self.data
        if data.dataset_name is not None and run.train_file is not None:
            raise ValueError("give train_file or dataset_name, not both")
        if data.dataset_name is not None:
            hub = {"cache_dir": data.cache_dir, "token": self.model.token}
            train, validation = hub_parts(data.dataset_name, data.dataset_config_name, data.streaming, **hub)
        elif run.train_file is not None:
            train, validation = file_parts(run.train_file, self.read), saved_validation_parts(run.train_file)
        else:
            train, validation = [BuiltinPart()], []
        if run.validation_file is not None:
            validation = file_parts(run.validation_file, self.read, validation=True)
        return train, validation

    def _prepare(self) -> None:
        """The first rank prepares. The others open its work, or repeat it once a node where no disk is shared."""
        settings: ModelSettings = self.model
        named = settings.tokenizer_name or settings.model_name_or_path
        tokenizer = open_tokenizer(named, {**self.hub, "use_fast": settings.use_fast_tokenizer}) if named else None
        if self.data.preprocessing_num_workers:
            os.environ["RAYON_NUM_THREADS"] = str(self.data.preprocessing_num_workers)
        self.plan = Preparation(
            self.read,
            self.length,
            self.rows.line_by_line,
            self.run.validation_split_percentage / 100,
            self.data.streaming,
            settings.vocab_size or settings.preset.vocab_size,
            settings.do_lower_case is not False,
            sentinels=100 if settings.objective == "t5" else 0,
        )
        with self.args.main_process_first(local=False):  # a download happens once
            self.parts, self.held_parts = self._parts()
        folder: list[Any] = [None]
        if self.args.process_index == 0:
            folder[0] = prepare(
                self.parts, self.held_parts, tokenizer, self.plan, self.data.cache_dir, self.data.overwrite_cache
            ).folder
        if self.args.world_size > 1:
            broadcast_object_list(folder)
        if Path(folder[0]).exists():
            self.corpus = Corpus(folder[0])
        else:
            self.corpus = prepare(self.parts, self.held_parts, tokenizer, self.plan, self.data.cache_dir)
        self.tokenizer = self.corpus.trained_tokenizer() if tokenizer is None else tokenizer
        self.config = make_config(settings, self.tokenizer, self.length, self.hub)
        model_class_for(self.config, settings.objective)
        if (limit := max_positions(self.config)) and self.length > limit:
            raise ValueError(f"max_seq_length is {self.length}, but the model has only {limit} positions")
        if tokenizer is None:
            self.tokenizer.model_max_length = limit or max(512, self.length)
        multiple = self.length if self.data.pad_to_max_length else None
        self.collator = self.masking.collator(self.tokenizer, settings.objective, pad_to_multiple_of=multiple)

    def _datasets(self) -> tuple[Any, Any]:
        train, held = (
            rows if rows is None or not most else rows.select(range(min(most, len(rows))))
            for rows, most in (
                (self.corpus.rows("train"), self.data.max_train_samples),
                (self.corpus.rows("validation"), self.data.max_eval_samples),
            )
        )
        if self.data.streaming:
            seed = None if sampling_strategy(self.args) == "sequential" else data_seed(self.args)
            train = StreamedRows(self.parts, self.tokenizer, self.plan, self.corpus.held_out, seed)
        return train, held

    def _schedule_from_scratch(self, train: Any) -> None:
        """A new model on a small corpus needs more than three epochs, and learns sooner if the rate stays up."""
        args, steps = self.args, self.args.max_steps
        if steps < 0:
            an_epoch = math.ceil(
                len(train) / (args.train_batch_size * args.gradient_accumulation_steps * args.world_size)
            )
            if "num_train_epochs" not in self.options:
                useful = _USEFUL_STEPS[self.model.objective] // an_epoch
                args.num_train_epochs = min(_MOST_EPOCHS, max(args.num_train_epochs, useful))
            steps = math.ceil(args.num_train_epochs * an_epoch)
        if not {"lr_scheduler_type", "lr_scheduler_kwargs"} & self.options.keys():
            args.lr_scheduler_type = SchedulerType.WARMUP_STABLE_DECAY
            args.lr_scheduler_kwargs = {"num_decay_steps": int(DECAY_SHARE * steps)}

    def trainer(self) -> PCGMLMTrainer:
        args, (train, held) = self.args, self._datasets()
        if held is None and (args.eval_strategy != "no" or args.eval_on_start):
            raise ValueError("there is no held-out text to evaluate on; give a validation_file, or drop eval_strategy")
        if not self.model.model_name_or_path:
            self._schedule_from_scratch(train)
        if held is not None and self.given.get("do_eval", True) and "eval_strategy" not in self.given:
            args.eval_strategy, args.eval_steps = IntervalStrategy.STEPS, args.eval_steps or 0.125
        set_seed(args.seed)
        return PCGMLMTrainer(
            model=make_model(self.model, self.config, self.hub),
            args=args,
            data_collator=self.collator,
            train_dataset=train,
            eval_dataset=held,
            processing_class=self.tokenizer,
            token_counts=self.corpus.token_counts,
            data_fingerprint=self.corpus.summary["fingerprint"],
        )

    def card(self, trainer: PCGMLMTrainer, metrics: dict[str, Any]) -> Card:
        summary = self.corpus.summary
        data = {
            **data_sources(self.parts, self.held_parts, trainer.eval_dataset is not None),
            **{name.replace("_", " "): summary[name] for name in ("documents", "train_tokens", "validation_tokens")},
            "skipped": describe(summary["skipped"]),
            "unknown tokens": f"{summary['unknown_share']:.2%}",
            "row length": self.length,
            "fingerprint": summary["fingerprint"],
        }
        if summary["head_of_stream_only"]:
            data["these figures cover"] = "the head of the stream"
        recipe = masking_settings(self.collator, self.args.seed)
        recipe = {name: str(value) for name, value in recipe.items() if value is not None and value is not False}
        recipe = {name: value for name, value in recipe.items() if name not in ("mlm", "special_ids", "mask_token_id")}
        return Card(
            Path(self.args.output_dir).resolve().name,
            _TASKS[self.model.objective],
            trainer.model,
            self.model.model_name_or_path,
            self.data.dataset_name,
            data,
            {"Masking": {"objective": self.model.objective, **recipe}, "Training": training_section(trainer)},
            metrics,
            command_line(["train"], self.given, self.args.world_size),
        )


def pretrain(**options: Any) -> dict[str, Any]:
    """Run `pcgmlm train`; each flag is a keyword. Returns the data's summary, the metrics and some filled blanks."""
    job = Pretraining(options)
    result = dict(job.corpus.summary)
    if job.data.dry_run:
        return result
    if job.args.process_index == 0:
        print(*map(printable, summary_lines(result)), sep="\n", file=sys.stderr)
    trainer = job.trainer()
    train_metrics = run_training(trainer, job.checkpoint) if job.trains else {}
    evaluates = trainer.eval_dataset is not None and options.get("do_eval", True)
    metrics = trainer.evaluate() if evaluates else {}
    if job.trains:
        save_run(trainer, job.card(trainer, metrics), train_metrics)
        result["output_dir"] = job.args.output_dir
    if job.data.streaming:
        tally = trainer.train_dataset.tally
        result["streamed"] = {"documents": tally.documents, "skipped": dict(+tally.skipped)}
    if evaluates and job.model.objective == "mlm":
        result["blanks"] = sample_blanks(trainer.model, job.tokenizer, trainer.eval_dataset)
    return {**result, **train_metrics, **metrics}
