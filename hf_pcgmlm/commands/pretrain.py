"""`pcgmlm train`: from raw text to a saved model with its card."""

import math
import time
from collections import Counter
from pathlib import Path

from transformers import TrainingArguments

from ..config.options import PRETRAIN_OPTIONS, Values
from ..config.resolve import PretrainConfig, Sources
from ..data.collators.base import masking_settings
from ..model.io.untrained import UntrainedParts
from ..model.ops.linear import limit_onednn_caches
from ..reports.cards import Card, data_sources
from ..reports.summary import corpus_facts, corpus_lines, learning_warnings, masking_facts, plan_lines
from ..training.arguments import idle_gpus
from ..training.trainer import PCGMLMTrainer
from ..utils.paths import as_list, without_root
from .budget.fit import fit_to_budget
from .build.arguments import checked_arguments, log
from .build.config import check_pretraining, resolve_pretraining
from .build.dataset import PretrainingData, find_parts
from .build.trainer import PretrainingSetup
from .inference.fill import sample_predictions
from .run.describe import card_metadata, command_line, plan_of, training_facts
from .run.output_dir import lock_output_dir
from .run.result import RunResult
from .run.train import explain_out_of_memory, run_training, save_run

Metrics = dict[str, float]


def pretrain(**options: object) -> RunResult:
    """Run `pcgmlm train`; each flag is a keyword. Returns the data's summary, the metrics and some filled masks."""
    return run_pretraining(options, time.monotonic())


def run_pretraining(options: Values, started: float) -> RunResult:
    """`started` is the time from which a budget counts."""
    limit_onednn_caches()  # before a budget times any model
    config = resolve_pretraining(Sources.read("train", options, PRETRAIN_OPTIONS))
    args = checked_arguments(config)
    with lock_output_dir(config, args):
        with explain_out_of_memory(config, args):
            if config.data.budget and not _was_planned(config):
                config, setup, notes = fit_to_budget(config, args, started)
            else:
                check_pretraining(config, args)
                data = PretrainingData(config, args, find_parts(config, args))
                setup, notes = PretrainingSetup(config, data, args.world_size), []
        if idle_gpus() and args.device.type == "cuda":
            notes.append(
                f"this runs on one of {idle_gpus() + 1} GPUs; to use all, start `accelerate launch -m hf_pcgmlm train`"
            )
        with explain_out_of_memory(config, args):
            return _run(config, args, setup, notes)


def _was_planned(config: PretrainConfig) -> bool:
    return bool(config.sources.resume and config.sources.resume.options)


def _validation_splits(config: PretrainConfig, data: PretrainingData) -> dict[str, str]:
    """The splits to score before and after training, by name: several validation files, or a pretrained model's one."""
    if not (config.trainer.do_train and config.trainer.do_eval):
        return {}
    if data.spec.held_sources:
        return {name: f"validation-{at}" for at, name in enumerate(as_list(config.run.validation_file or ()))}
    return {"held out": "validation"} if config.model.model_name_or_path and data.summary["validation_rows"] else {}


def _evaluate(trainer: PCGMLMTrainer, data: PretrainingData) -> Metrics:
    metrics = trainer.evaluate()
    if "eval_blank_loss" in metrics and data.summary["validation_characters"]:
        tokens_per_character = data.summary["validation_tokens"] / data.summary["validation_characters"]
        metrics["eval_bits_per_character"] = metrics["eval_blank_loss"] * tokens_per_character / math.log(2)
    return metrics


def _card(
    config: PretrainConfig, setup: PretrainingSetup, trainer: PCGMLMTrainer, result: RunResult, metrics: Metrics
) -> Card:
    data, masking = setup.data, masking_settings(setup.collator, config.trainer.seed)
    init = {"initialization": config.model.init} if config.model.init else {}
    sources = data_sources(data.train_parts, data.validation_parts, trainer.eval_dataset is not None)
    return Card(
        Path(config.trainer.output_dir).resolve().name,
        setup.objective.pipeline,
        trainer.model,
        config.model.model_name_or_path,
        config.data.dataset_name,
        sources | corpus_facts(data.summary, config.max_seq_length),
        {
            "Masking": {"objective": setup.objective.name, **masking_facts(masking)},
            "Training": training_facts(result["plan"], trainer) | init,
        },
        metrics,
        command_line(config, trainer.args.world_size, for_card=True),
        result["learning_warnings"],
        {without_root(name, result["by_file"]): scores for name, scores in result["by_file"].items()},
        about=dict(card_metadata(config, data.tokenizer)),
    )


def _run(config: PretrainConfig, args: TrainingArguments, setup: PretrainingSetup, notes: list[str]) -> RunResult:
    data, schedule = setup.data, setup.schedule(config)
    values = schedule.trainer_values(has_validation_set=data.summary["validation_rows"] > 0)
    plan = plan_of(schedule, args, setup.parameters, data.examples, data.mean_length)
    if config.data.train_weights:
        plan["sources"] = data.mixture(plan["tokens_to_read"] or 0)
    result = RunResult(data.summary, warnings=data.summary["warnings"] + notes, plan=plan)
    if data.added_words:
        result["added_words"] = data.added_words
    if config.data.budget:
        result["command"] = command_line(config, args.world_size)
    if config.run.dry_run:
        return RunResult(result, options=schedule.config.explain())
    trains = config.trainer.do_train
    log(args, [*corpus_lines(result), *(plan_lines(plan, result.get("command")) if trains else ())])

    trainer, splits = setup.trainer(values), _validation_splits(config, data)

    def score_splits() -> dict[str, Metrics]:
        return {
            name: trainer.measure(data.split(split, config.data.max_eval_samples) or ())
            for name, split in splits.items()
        }

    source = config.model.model_name_or_path
    untrained = UntrainedParts.read(source, trainer.model, config.hub) if source and trains else None
    before = score_splits()
    train_metrics = run_training(schedule.config, trainer) if trains else {}
    metrics = _evaluate(trainer, data) if trainer.eval_dataset is not None and config.trainer.do_eval else {}
    if trains:
        overall = {name.removeprefix("eval_"): value for name, value in metrics.items()}
        after = score_splits() if len(splits) > 1 else dict.fromkeys(splits, overall)
        by_file = {
            name: {"before": first, "after": {key: after[name][key] for key in first}} for name, first in before.items()
        }
        result.update(learning_warnings=learning_warnings(metrics, config.values), by_file=by_file)
        eval_results = {**metrics, "by_file": by_file} if by_file else metrics
        card = _card(config, setup, trainer, result, metrics)
        result.update(save_run(config, trainer, card, train_metrics, eval_results, untrained))
    if config.data.streaming:
        counts = [stream.tally for stream in data.streams]
        skipped = sum((each.skipped for each in counts), Counter())
        result["streamed"] = {"documents": sum(each.documents for each in counts), "skipped": dict(skipped)}
    if metrics and setup.objective.fills_masks:
        result["blanks"] = sample_predictions(trainer.model, data.tokenizer, trainer.eval_dataset)
    return RunResult(result | train_metrics | metrics)
