"""`pcgmlm finetune`: from a labelled file to a saved classifier."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, TrainingArguments, set_seed

from ..config.defaults import COMMON, FINETUNING, evaluation_defaults
from ..config.options import FINETUNE_OPTIONS, Values
from ..config.presets import finetuning_learning_rate
from ..config.resolve import FinetuneConfig, Sources
from ..model.io.loading import check_tokenizer_fits, load_config, load_tokenizer, max_sequence_length
from ..reports.cards import Card, data_sources
from ..reports.summary import fact_lines, labelled_facts, plan_lines
from ..training.classifier import ClassifierTrainer
from ..utils.paths import Source
from .build.arguments import Schedule, checked_arguments, log, training_arguments
from .build.labelled import LabelledData, build_classifier
from .build.pretrained import check_length, length_warnings
from .build.trainer import build_trainer
from .inference.evaluate_classifier import scores
from .run.describe import card_metadata, command_line, plan_of, training_facts
from .run.output_dir import lock_output_dir
from .run.result import RunResult
from .run.train import explain_out_of_memory, run_training, save_run


def finetune(model: Source, **options: object) -> RunResult:
    """Run `pcgmlm finetune`; each flag is a keyword. Returns the data's summary and the validation metrics."""
    return run_finetuning(model, load_config(model), options)


def run_finetuning(source: Source, model_config: PreTrainedConfig, options: Values) -> RunResult:
    """The class of `model_config` decides whose classifier is trained: this package's or transformers'."""
    sources = Sources.read("finetune", options, FINETUNE_OPTIONS)
    defaults = {**COMMON, **evaluation_defaults(sources.chosen, during_training=False), **FINETUNING}
    defaults["max_seq_length"] = max_sequence_length(model_config)
    config = FinetuneConfig.resolve(replace(sources, defaults=defaults))
    check_length(model_config, config.max_seq_length)
    args, tokenizer = checked_arguments(config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, model_config)
    with lock_output_dir(config, args), explain_out_of_memory(config, args):
        data = LabelledData(config.task, config.run, config.read, model_config, tokenizer, bool(config.checkpoint))
        learning_rate = finetuning_learning_rate(model_config.hidden_size, data.task.learning_rate_factor)
        return _run(config.with_defaults(learning_rate=learning_rate), args, data, source, model_config, tokenizer)


def _run(
    config: FinetuneConfig,
    args: TrainingArguments,
    data: LabelledData,
    source: Source,
    model_config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
) -> RunResult:
    result, facts, trains = RunResult(data.summary), labelled_facts(data.summary), config.trainer.do_train
    schedule = Schedule(config, args.world_size, len(data.train))
    args = training_arguments(schedule.trainer_values(has_validation_set=bool(data.held)))
    set_seed(args.seed)
    model = build_classifier(source, model_config, data.task, data.names)
    result["warnings"] += length_warnings(model, max(len(example["input_ids"]) for example in data.train + data.held))
    mean_length = float(np.mean([len(example["input_ids"]) for example in data.train]))
    result["plan"] = plan = plan_of(schedule, args, model.num_parameters(), len(data.train), mean_length)
    if config.run.dry_run:
        return RunResult(result, options=schedule.config.explain())
    log(args, [*fact_lines(facts, result["warnings"]), *(plan_lines(plan) if trains else ())])

    datasets = {"train_dataset": data.train, "eval_dataset": data.held or None}
    task = {"task": data.task, "tokenizer": tokenizer, "fingerprint": result["fingerprint"]}
    trainer = build_trainer(ClassifierTrainer, model, args, config.values, **task, **datasets)
    train_metrics = run_training(schedule.config, trainer) if trains else {}
    metrics = trainer.evaluate() if data.held and config.trainer.do_eval else {}
    metrics = dict(sorted(metrics.items(), key=lambda item: "_entity_" not in item[0]))
    result["by_label"] = trainer.by_label
    if data.test:
        found = scores(trainer.model, tokenizer, data.task, data.test, args.eval_batch_size)[0]
        metrics |= {f"test_{name}": value for name, value in found.items()}
    if trains:
        card = Card(
            Path(args.output_dir).resolve().name,
            data.task.pipeline,
            trainer.model,
            str(source),
            None,
            data_sources(data.parts, data.held_parts, bool(data.held))
            | facts
            | {"sequence length": config.max_seq_length},
            {"Training": training_facts(plan, trainer)},
            metrics,
            command_line(config, args.world_size, str(source), for_card=True),
            by_label=result["by_label"],
            about=dict(card_metadata(config, tokenizer)),
        )
        result.update(save_run(config, trainer, card, train_metrics, metrics))
    return RunResult(result | train_metrics | metrics)
