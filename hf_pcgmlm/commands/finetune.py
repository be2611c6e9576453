"""From a labelled file to a saved classifier: what `pcgmlm finetune` runs."""

from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainingArguments, set_seed

from ..config.options import FINETUNE_OPTIONS, build, check_known
from ..config.presets import fine_tuning_rate
from ..config.resume import recall
from ..errors import UsageError
from ..model.io.loading import check_tokenizer_fits, load_config, load_tokenizer, max_sequence_length
from ..reports.cards import Card, data_sources
from ..reports.summary import fact_lines, labelled_facts, plan_lines
from ..training.classifier import ClassifierTrainer
from ..utils.paths import Source
from .build.guards import claimed_folder, within_memory
from .build.labelled import LabelledData, build_classifier
from .build.plan import Plan, checked_arguments, resolve, training_arguments
from .build.pretrained import check_length, length_warnings
from .build.runs import about, needs_us, outline, repeating_command, run_training, save_run, say, training_section
from .build.schedule import schedule
from .inference.evaluate_classifier import scores

_DEFAULTS = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "warmup_steps": 0.06,
    "logging_steps": 0.05,
}


def _plan(given: dict[str, Any], config: Any, learning_rate_factor: float = 1.0) -> Plan:
    check_known(given, *FINETUNE_OPTIONS, TrainingArguments)
    past = recall("finetune", given, "finetuned")
    rate = {} if past.first_format else {"learning_rate": fine_tuning_rate(config.hidden_size, learning_rate_factor)}
    options = resolve(past, {**_DEFAULTS, **rate, "max_seq_length": max_sequence_length(config)}, False)
    settings, run, _ = (build(options, kind) for kind in FINETUNE_OPTIONS)
    if run.train_file is None:
        raise UsageError("finetune needs labelled data; give it with --train_file")
    check_length(config, settings.max_seq_length)
    return Plan(past, options, checked_arguments(past, options))


def finetune(model: Source, **options: Any) -> dict[str, Any]:
    """Run `pcgmlm finetune`; each flag is a keyword. Returns the data's summary and the held-out metrics."""
    return run_finetuning(model, load_config(model), options)


def run_finetuning(source: Source, config: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The class of `config` decides whose classifier trains, ours or stock's."""
    plan, tokenizer = _plan(given, config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, config)
    with claimed_folder(plan), within_memory(plan):
        settings, run, read = (build(plan.options, kind) for kind in FINETUNE_OPTIONS)
        data = LabelledData(
            settings, run, read, config, tokenizer, bool(plan.past.checkpoint)
        )  # which tells the task, and so the rate
        return _run(_plan(given, config, data.task.learning_rate_factor), data, source, config, tokenizer)


def _run(plan: Plan, data: LabelledData, source: Source, config: Any, tokenizer: Any) -> dict[str, Any]:
    summary, timetable = data.summary, schedule(plan, len(data.train), bool(data.held))
    args, facts = training_arguments(plan.past, timetable.arguments), labelled_facts(summary)
    set_seed(args.seed)
    model = build_classifier(source, config, data.task, data.names)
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
