"""From a labelled file to a saved classifier: what `pcgmlm finetune` runs."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainingArguments, set_seed

from ..data.corpus import tokenizer_warnings, unknown_share
from ..data.holdout import Survey, choose
from ..data.labelled import Example, label_warnings, read_examples
from ..data.reading.documents import Tally, names_of
from ..data.reading.sources import file_parts, saved_validation_parts
from ..data.tokenizing.coverage import loss_warnings, measure
from ..model.loading import check_fit, longest_row, open_config, open_model, open_tokenizer
from ..paths import Source
from ..reports.cards import Card, data_sources
from ..reports.summary import fact_lines, labelled_facts, plan_lines
from ..tasks import find_task, task_named
from ..tasks.base import RowMaker, Task, stored_labels
from ..tasks.token_classification import GOES_ON
from ..training.classifier import ClassifierTrainer
from .classifying import scores
from .guards import claimed_folder, within_memory
from .models import check_length, length_warnings
from .plan import Plan, checked_arguments, resolve, training_arguments
from .resuming import recall
from .runs import about, needs_us, outline, repeating_command, run_training, save_run, say, training_section
from .schedule import schedule
from .settings import FINETUNE_SETTINGS, build, check_known
from .sizes import fine_tuning_rate

_MANY_LABELS = 20
_DEFAULTS = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "warmup_steps": 0.06,
    "logging_steps": 0.05,
}


def _plan(given: dict[str, Any], config: Any, rate_factor: float = 1.0) -> Plan:
    check_known(given, *FINETUNE_SETTINGS, TrainingArguments)
    past = recall("finetune", given, "finetuned")
    rate = {} if past.first_format else {"learning_rate": fine_tuning_rate(config.hidden_size, rate_factor)}
    options = resolve(past, {**_DEFAULTS, **rate, "max_seq_length": longest_row(config)}, False)
    settings, run, _ = (build(options, kind) for kind in FINETUNE_SETTINGS)
    if run.train_file is None:
        raise ValueError("finetune needs labelled data; give it with --train_file")
    check_length(config, settings.max_seq_length)
    return Plan(past, options, checked_arguments(past, options))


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


class LabelledRows:
    """A plan's data: its task, its labels, its rows and their summary."""

    def __init__(self, plan: Plan, config: Any, tokenizer: Any) -> None:
        settings, run, read = (build(plan.options, kind) for kind in FINETUNE_SETTINGS)
        self.parts = file_parts(run.train_file, read, labelled=True)
        self.held_parts = (
            file_parts(run.validation_file, read, validation=True, labelled=True)
            if run.validation_file
            else saved_validation_parts(run.train_file)
        )
        columns, tally = (read.text_column, settings.text_pair_column, settings.label_column), Tally()
        examples, held_tally = read_examples(self.parts, *columns, tally), Tally()
        held = read_examples(self.held_parts, *columns, held_tally) if self.held_parts else []
        self.task = task = task_named(settings.problem_type) if settings.problem_type else find_task(examples + held)
        task.settle(examples + held)
        self.names = task.label_names(examples)
        if len(self.names) < task.fewest_labels:
            raise ValueError(f"{names_of(self.parts)} has only the labels {self.names}; a classifier needs more")
        if (
            len(self.names) > max(_MANY_LABELS, len(examples) / 2)
            and task is task_named(Task.name)
            and not plan.past.checkpoint
        ):
            raise ValueError(
                f"{names_of(self.parts)} has {len(self.names):,} labels in {len(examples):,} examples, too few "
                "of each to learn. If these are queries and their answers, train an embedder or a reranker: see "
                "examples/embedder.py"
            )
        if set(self.names) == set(config.id2label.values()):
            self.names = stored_labels(config)
        ids = {name: i for i, name in enumerate(self.names)}
        maker = RowMaker(ids, tokenizer, settings.max_seq_length, settings.truncate, tally)
        splits = _split(examples, held, run.validation_split_percentage / 100, tally)
        self.train, self.held = (task.rows(split, maker) for split in splits)
        tested = (
            read_examples(file_parts(settings.test_file, read, True, True), *columns, held_tally)
            if settings.test_file
            else []
        )
        task.settle(tested)
        self.test = task.rows(tested, maker)
        plain = [[{k: v for k, v in row.items() if k != GOES_ON} for row in rows] for rows in (self.train, self.held)]
        counts = np.bincount([i for row in self.train + self.held for i in row["input_ids"]], minlength=len(tokenizer))
        unknown, some = unknown_share(counts, tokenizer), examples[:: 1 + len(examples) // 2000]
        found = measure(tokenizer, [e.text if isinstance(e.text, str) else " ".join(e.text) for e in some])
        self.summary: dict[str, Any] = {
            "problem_type": task.name,
            "columns": tally.roles,
            "labels": self.names,
            "documents": tally.documents + held_tally.documents,
            "tokens": int(counts.sum()),
            "train_rows": len(self.train),
            "validation_rows": len(self.held),
            "skipped": dict(tally.skipped + held_tally.skipped),
            "unknown_share": unknown,
            "fingerprint": hashlib.sha256(repr((self.names, *plain)).encode()).hexdigest()[:32],
            "warnings": loss_warnings(found, trained=False) + tokenizer_warnings(unknown) + label_warnings(self.names),
        }


def _classifier(source: Source, config: Any, task: Task, names: list[str]) -> Any:
    """A head that the checkpoint has is kept if the task can use it, and replaced if not."""
    keeps_head = task.keeps_head(names, stored_labels(config))
    config.id2label, config.label2id = dict(enumerate(names)), {name: i for i, name in enumerate(names)}
    config.problem_type = task.problem_type
    model = open_model(source, task.model_class, config, new_head=True)
    if not keeps_head and not any(name.startswith("classifier.") for name in model.fresh_tensors):
        for name, parameter in model.named_parameters():
            if name.startswith("classifier."):
                parameter.data.normal_(0, 0.02 if parameter.ndim > 1 else 0)
    return model


def finetune(model: Source, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm finetune`; each flag is a keyword. Returns the data's summary and the held-out metrics."""
    return run_finetuning(model, open_config(model), options)


def run_finetuning(source: Source, config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The class of `config` decides whose classifier trains, ours or stock's."""
    plan, tokenizer = _plan(given, config), open_tokenizer(source)
    check_fit(tokenizer, config)
    with claimed_folder(plan), within_memory(plan):
        data = LabelledRows(plan, config, tokenizer)  # which tells the task, and so the rate
        return _run(_plan(given, config, data.task.rate_factor), data, source, config, tokenizer)


def _run(plan: Plan, data: LabelledRows, source: Source, config: Any, tokenizer: Any) -> dict[str, Any]:
    summary, timetable = data.summary, schedule(plan, len(data.train), bool(data.held))
    args, facts = training_arguments(plan.past, timetable.arguments), labelled_facts(summary)
    set_seed(args.seed)
    model = _classifier(source, config, data.task, data.names)
    summary["warnings"] += length_warnings(model, max(len(row["input_ids"]) for row in data.train + data.held))
    row_tokens = float(np.mean([len(row["input_ids"]) for row in data.train]))
    summary["plan"] = figures = outline(plan, timetable, model.num_parameters(), len(data.train), row_tokens)
    say(plan, [*fact_lines(facts, summary["warnings"]), *(plan_lines(figures) if plan.trains else ())])

    rows = {"train_dataset": data.train, "eval_dataset": data.held or None}
    trainer = ClassifierTrainer(
        data.task, tokenizer, summary["fingerprint"], model=model, args=args, optimizers=plan.optimizers(model), **rows
    )
    train_metrics = run_training(plan, timetable, trainer) if plan.trains else {}
    metrics = trainer.evaluate() if data.held and plan.evaluates else {}
    metrics = dict(sorted(metrics.items(), key=lambda item: "_entity_" not in item[0]))
    if data.test:
        found = scores(trainer.model, tokenizer, data.task, data.test, args.eval_batch_size)[0]
        metrics |= {f"test_{name}": value for name, value in found.items()}
    summary["by_label"] = trainer.by_label
    if plan.trains:
        card = Card(
            Path(args.output_dir).resolve().name,
            data.task.pipeline,
            trainer.model,
            str(source),
            None,
            data_sources(data.parts, data.held_parts, bool(data.held))
            | facts
            | {"row length": plan.options["max_seq_length"]},
            {"Training": training_section(figures, trainer)},
            metrics,
            repeating_command(plan, str(source)),
            by_label=trainer.by_label,
            about=about(plan, tokenizer),
        )
        save_run(plan, trainer, card, train_metrics)
        summary |= {"output_dir": args.output_dir, "pipeline": data.task.pipeline, "needs_us": needs_us(plan)}
    return {**summary, **train_metrics, **metrics}
