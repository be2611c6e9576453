"""From a labelled file to a saved classifier: what `pcgmlm finetune` runs."""

import hashlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    TrainingArguments,
    set_seed,
)

from ..data.corpus import tokenizer_warnings, unknown_share
from ..data.holdout import Survey, choose
from ..data.labelled import (
    MULTI,
    PROBLEMS,
    REGRESSION,
    TOKENS,
    Example,
    find_problem,
    label_names,
    label_warnings,
    read_examples,
)
from ..data.reading.documents import Tally, describe, names_of
from ..data.reading.options import ReadOptions, option
from ..data.reading.sources import file_parts, saved_validation_parts
from ..display import number, printable
from ..model.loading import Source, check_fit, max_positions, open_config, open_model, open_tokenizer
from .cards import Card, command_line, data_sources, training_section
from .checkpoints import CheckpointingTrainer
from .classification import decide, make_rows, measure
from .runs import resume_point, run_training, save_run, training_arguments
from .settings import RunSettings, build, check_at_least, check_choice, check_known, pick


@dataclass(frozen=True)
class FinetuneSettings:
    label_column: str | None = option(None, "The column that holds the labels. Found where it has a usual name.")
    text_pair_column: str | None = option(None, "A second text, for tasks on pairs.")
    problem_type: str | None = option(None, f"One of {', '.join(PROBLEMS)}. By default it is told from the labels.")
    max_seq_length: int | None = option(None, "Tokens in a row. By default as many as the model takes.")
    truncate: bool = option(False, "Cut texts that are too long for a row, and count them, instead of stopping.")

    def __post_init__(self) -> None:
        check_choice("problem_type", self.problem_type, PROBLEMS)
        check_at_least(self, max_seq_length=4)


FINETUNE_SETTINGS = (FinetuneSettings, RunSettings, ReadOptions)
_DEFAULTS = {
    "output_dir": "finetuned",
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "warmup_steps": 0.06,
    "weight_decay": 0.01,
    "logging_steps": 0.05,
}


class _ClassifierTrainer(CheckpointingTrainer):
    fingerprint = ""

    def _run_settings(self) -> dict[str, Any]:
        return {"data fingerprint": self.fingerprint, "seed": self.args.seed, "rows a step": self._rows_per_step()}


def _split(
    train: list[Example], held: list[Example], share: float, tally: Tally
) -> tuple[list[Example], list[Example]]:
    """No held-out text stays in the training examples."""
    surveys = [Survey.of(repr((e.text, e.pair)) for e in examples) for examples in (train, held)]
    is_held = np.isin(surveys[0].hashes, surveys[1].hashes if held else choose(surveys[0], share))
    if is_held.all():
        raise ValueError("every training example is also in the validation data; give other data, or none")
    if held:
        tally.skipped["also in the validation data"] = int(is_held.sum())
    return [train[i] for i in np.flatnonzero(~is_held)], held or [train[i] for i in np.flatnonzero(is_held)]


def _classifier(source: Source, config: Any, problem: str, names: list[str]) -> Any:
    """A head that the checkpoint has for the same labels, or for one number, is kept. Any other is replaced."""
    same_labels = problem == REGRESSION or names == [config.id2label[i] for i in range(config.num_labels)]
    config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    config.problem_type = None if problem == TOKENS else problem
    auto = AutoModelForTokenClassification if problem == TOKENS else AutoModelForSequenceClassification
    model = open_model(source, auto, config, new_head=True)
    if not same_labels and not any(name.startswith("classifier.") for name in model.fresh_tensors):
        for name, parameter in model.named_parameters():
            if name.startswith("classifier."):
                parameter.data.normal_(0, 0.02 if parameter.ndim > 1 else 0)
    return model


def finetune(model: Source, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm finetune`; each flag is a keyword. Returns the data's summary and the held-out metrics."""
    return run_finetuning(model, open_config(model), options)


def run_finetuning(source: Source, config: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The class of `config` decides whose classifier trains, ours or stock's."""
    check_known(options, *FINETUNE_SETTINGS, TrainingArguments)
    settings, run, read = (build(options, kind) for kind in FINETUNE_SETTINGS)
    if run.train_file is None:
        raise ValueError("finetune needs labelled data; give it with --train_file")
    args = training_arguments(pick(options, TrainingArguments), _DEFAULTS)
    trains = options.get("do_train", True)
    checkpoint = resume_point(args, run.overwrite_output_dir, trains)
    tokenizer, limit = open_tokenizer(source), max_positions(config) or 512
    check_fit(tokenizer, config)
    if (length := settings.max_seq_length or limit) > limit:
        raise ValueError(f"max_seq_length is {length}, but the model has only {limit} positions")

    parts = file_parts(run.train_file, read)
    held_parts = (
        file_parts(run.validation_file, read, validation=True)
        if run.validation_file
        else saved_validation_parts(run.train_file)
    )
    columns, tally, held_tally = (read.text_column, settings.text_pair_column, settings.label_column), Tally(), Tally()
    examples = read_examples(parts, *columns, tally)
    held = read_examples(held_parts, *columns, held_tally) if held_parts else []
    problem = find_problem(examples + held, settings.problem_type)
    names = ["value"] if problem == REGRESSION else label_names(examples)
    if problem != REGRESSION and len(names) < (1 if problem == MULTI else 2):
        raise ValueError(f"{names_of(parts)} has only the labels {names}; a classifier needs more")
    if set(names) == set(config.id2label.values()):
        names = [config.id2label[i] for i in range(config.num_labels)]
    train_rows, held_rows = (
        make_rows(split, problem, names, tokenizer, length, settings.truncate, tally)
        for split in _split(examples, held, run.validation_split_percentage / 100, tally)
    )
    counts = np.bincount([i for row in train_rows + held_rows for i in row["input_ids"]], minlength=len(tokenizer))
    summary: dict[str, Any] = {
        "problem_type": problem,
        "labels": names,
        "documents": tally.documents + held_tally.documents,
        "tokens": int(counts.sum()),
        "train_rows": len(train_rows),
        "validation_rows": len(held_rows),
        "skipped": dict(tally.skipped + held_tally.skipped),
        "unknown_share": unknown_share(counts, tokenizer),
        "fingerprint": hashlib.sha256(repr((names, train_rows, held_rows)).encode()).hexdigest()[:32],
    }
    shown = {**summary, "labels": ", ".join(names), "skipped": describe(summary["skipped"])}
    shown["unknown_share"] = f"{summary['unknown_share']:.2%}"
    shown = {name.replace("_", " "): number(value) for name, value in shown.items()}
    summary["warnings"] = tokenizer_warnings(summary["unknown_share"]) + label_warnings(names)
    if args.process_index == 0:
        warnings = [printable(f"warning: {text}") for text in summary["warnings"]]
        print(
            *(printable(f"{name:<16} {value}") for name, value in shown.items()), *warnings, sep="\n", file=sys.stderr
        )

    set_seed(args.seed)
    trainer = _ClassifierTrainer(
        model=_classifier(source, config, problem, names),
        args=args,
        data_collator=(DataCollatorForTokenClassification if problem == TOKENS else DataCollatorWithPadding)(tokenizer),
        train_dataset=train_rows,
        eval_dataset=held_rows or None,
        processing_class=tokenizer,
        preprocess_logits_for_metrics=lambda logits, _: decide(problem, logits),
        compute_metrics=lambda result: measure(problem, result.predictions, result.label_ids),
    )
    trainer.fingerprint = summary["fingerprint"]
    if config.model_type != "pcg-bert":
        trainer.model_accepts_loss_kwargs = False  # stock classifiers take num_items_in_batch, and ignore it
    train_metrics = run_training(trainer, checkpoint) if trains else {}
    metrics = trainer.evaluate() if held_rows and options.get("do_eval", True) else {}
    if trains:
        card = Card(
            Path(args.output_dir).resolve().name,
            "token-classification" if problem == TOKENS else "text-classification",
            trainer.model,
            str(source),
            None,
            {**data_sources(parts, held_parts, bool(held_rows)), **shown},
            {"Training": training_section(trainer)},
            metrics,
            command_line(["finetune", str(source)], options, args.world_size),
        )
        save_run(trainer, card, train_metrics)
        summary["output_dir"] = args.output_dir
    return {**summary, **train_metrics, **metrics}
