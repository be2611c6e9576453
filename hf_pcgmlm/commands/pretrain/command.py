"""`pcgmlm train`: from raw text to a saved model with its card."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from transformers import EvalPrediction, PreTrainedTokenizerBase, TrainerCallback, TrainerState, TrainingArguments

from pcgmlm_runtime.files import Source
from pcgmlm_runtime.settings import READING_LENGTH, reading_length

from ...config.options import Values
from ...config.resolve import PretrainConfig
from ...data.collators.base import masking_settings
from ...model.io.loading import load_config
from ...model.io.untrained import UntrainedParts
from ...reports.cards import CURVE, Card, data_sources
from ...reports.plots import loss_curve
from ...reports.summary import (
    corpus_facts,
    corpus_lines,
    learning_warnings,
    masking_facts,
    plan_lines,
    reshaping_facts,
)
from ...tasks import saved_task
from ...training.arguments import idle_gpus
from ...training.callbacks.progress import shorten_logs
from ...training.trainer import PCGMLMTrainer
from ...utils.atomic import replace_sealed_file
from ...utils.paths import Paths, without_root
from ..budget.deadline import KeepToBudget
from ..common.arguments import Schedule, checked_arguments, log
from ..common.describe import card_metadata, command_line, plan_of, training_facts
from ..common.objects import Data, Model, as_options, restoring_process_state
from ..common.output_dir import lock_output_dir
from ..common.pretrained import dropout_values
from ..common.result import RunResult
from ..common.source import source_section
from ..common.train import explain_out_of_memory, run_training, save_run
from ..fill import sample_predictions
from .context import run_stages
from .dataset import PretrainingData
from .model import build_model_config
from .plan import PlannedRun, plan_run
from .setup import PretrainingSetup, reshaping_of

Metrics = dict[str, float]
_TRAINER_HOOKS = ("callbacks", "compute_metrics", "preprocess_logits_for_metrics")


class RedrawCurve(TrainerCallback):
    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.is_world_process_zero and state.global_step < state.max_steps:  # the card draws the finished run's
            replace_sealed_file(Path(args.output_dir, CURVE), loss_curve(state.log_history, {}).encode())


@restoring_process_state()
def pretrain(
    *,
    train_dataset: Data | None = None,
    eval_dataset: Data | None = None,
    train_file: Paths | None = None,
    validation_file: Paths | None = None,
    text_column: str | None = None,
    budget: str | None = None,
    model_name_or_path: Model | None = None,
    tokenizer_name: Source | PreTrainedTokenizerBase | None = None,
    size: str | None = None,
    vocab_size: int | None = None,
    max_seq_length: int | None = None,
    max_steps: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    output_dir: Source | None = None,
    resume_from_checkpoint: bool | Source | None = None,
    callbacks: Sequence[TrainerCallback] | None = None,
    compute_metrics: Callable[[EvalPrediction], Metrics] | None = None,
    **options: object,
) -> RunResult:
    """Pretrain a masked LM, or adapt a pretrained one, and save it with its tokenizer and card. Runs `pcgmlm train`.

    An argument that is None takes the budget's choice, the value that a resumed run recorded, or the default below.

    Args:
        train_dataset: text in memory: a `Dataset`, `DatasetDict`, `IterableDataset`, DataFrame, or a list of strings
            or dicts.
        eval_dataset: the validation set, in the same forms. By default, 5% of the training text.
        train_file: files, folders or globs of text, or a folder that `prepare` wrote, instead of `train_dataset`.
        validation_file: the same, instead of `eval_dataset`.
        text_column: the column that holds the text. It is found where only one fits.
        budget: a time such as "10m". It chooses the size of the model and the number of steps.
        model_name_or_path: the model to adapt: a folder, a name on the Hub, a model or an earlier result. A model
            object is copied, and is not changed. By default a new model is trained.
        tokenizer_name: a tokenizer, its folder or its name. By default the model's own, or one trained on the text.
        size: the size of a new model, from "tiny" (the default) to "large".
        vocab_size: the size of a new vocabulary; 4,000 at the size "tiny". For a pretrained model, the size that its
            own vocabulary is trimmed to, unless `tokenizer_type` replaces it.
        max_seq_length: the tokens per sequence, 128 by default.
        max_steps: the length of the run. By default 3 epochs, or about 2,000 steps for a new model on little text.
        learning_rate: by default it follows `size`, or the width of a pretrained model.
        seed: decides the weights, the masks and the order of the data; 42 by default.
        output_dir: where the model goes, "ckpt" by default. A model that is there is never replaced unasked.
        resume_from_checkpoint: True continues the run in `output_dir`. With another `budget` or `max_steps`, that
            extends the run or finishes it early.
        callbacks: passed to the trainer.
        compute_metrics: passed to `PCGMLMTrainer`, as is the keyword `preprocess_logits_for_metrics`.
        **options: any other flag of `pcgmlm train` or field of `TrainingArguments`, as a keyword.

    Returns:
        A dict of the data's summary and the metrics, with the attributes `model`, `tokenizer` and `history`.

    Examples:
        >>> run = pretrain(train_dataset=texts, budget="5m")
        >>> fill_mask(run.model, run.tokenizer, "The [MASK] trial.")
    """
    given = as_options({name: value for name, value in locals().items() if name != "options"} | options)
    hooks = {name: given.pop(name) for name in _TRAINER_HOOKS if name in given}
    return run_pretraining(given, time.monotonic(), hooks)


def run_pretraining(options: Values, started: float, hooks: Values | None = None) -> RunResult:
    """Run `pcgmlm train`. A budget counts from `started`, and `hooks` are more keywords for the trainer."""
    return run_stages(options, started, partial(_plan_and_run, hooks=hooks or {}))


def _plan_and_run(config: PretrainConfig, started: float, hooks: Values) -> RunResult:
    args = checked_arguments(config)
    with lock_output_dir(config, args):
        with explain_out_of_memory(config, args):
            planned = plan_run(config, args, started)
        if idle_gpus() and args.device.type == "cuda":
            planned.notes.append(
                f"this runs on one of {idle_gpus() + 1} GPUs; to use all, start `accelerate launch -m hf_pcgmlm train`"
            )
        with explain_out_of_memory(config, args):
            return _run(planned, args, hooks)


def _validation_splits(config: PretrainConfig, data: PretrainingData) -> dict[str, str]:
    """Return the splits to score before and after training, by name: each of several, or a pretrained model's one."""
    if not (config.trainer.do_train and config.trainer.do_eval):
        return {}
    if data.has_several_validation_sets:
        return {name: f"validation-{at}" for at, name in enumerate(data.validation_names)}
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
    sources = data_sources(
        data.train_parts or data.train_names,
        data.validation_parts or data.validation_names,
        trainer.eval_dataset is not None,
    )
    sections: dict[str, Mapping[str, object]] = {}
    if source := config.model.model_name_or_path:
        sections["Source model"] = source_section(source, config.hub) | reshaping_facts(result.get("reshaped"))
    sections["Masking"] = {"objective": setup.objective.name, **masking_facts(masking)}
    sections["Training"] = training_facts(result["plan"], trainer) | init if config.trainer.do_train else {"steps": 0}
    return Card(
        Path(config.trainer.output_dir).resolve().name,
        setup.objective.pipeline,
        trainer.model,
        config.model.model_name_or_path,
        config.data.dataset_name,
        sources | corpus_facts(result, config.max_seq_length),
        sections,
        metrics,
        command_line(config, trainer.args.world_size, for_card=True),
        result["learning_warnings"],
        {without_root(name, result["by_file"]): scores for name, scores in result["by_file"].items()},
        about=card_metadata(config, data.tokenizer),
        is_trained=config.trainer.do_train,
    )


def _describe(planned: PlannedRun, schedule: Schedule, args: TrainingArguments) -> RunResult:
    """Return the part of the result that is known before training."""
    config, setup, data, notes = planned.config, planned.setup, planned.setup.data, planned.notes
    plan = plan_of(schedule, args, setup.parameters, data.examples, data.mean_length)
    if config.data.train_weights:
        plan["sources"] = data.mixture(plan["tokens_to_read"] or 0)
    result = RunResult(data.summary, warnings=data.summary["warnings"] + notes, plan=plan)
    if reshaping := reshaping_of(setup):
        result["reshaped"] = reshaping
    if (limit := config.data.max_eval_samples) and limit < data.summary["validation_rows"]:
        result["evaluated_sequences"] = limit
    if data.added_words:
        result["added_words"] = data.added_words
    if config.data.budget or (config.checkpoint and notes):
        result["command"] = command_line(schedule.config, args.world_size)
    return result


def _run(planned: PlannedRun, args: TrainingArguments, hooks: Values) -> RunResult:
    config, setup, data = planned.config, planned.setup, planned.setup.data
    schedule = setup.schedule(config)
    values = schedule.trainer_values(has_validation_set=data.summary["validation_rows"] > 0)
    result = _describe(planned, schedule, args)
    if config.run.dry_run:
        return RunResult(result, options=schedule.config.explain())
    trains = config.trainer.do_train
    log(args, [*corpus_lines(result), *plan_lines(result["plan"], shows_steps=not planned.deadline) * trains])

    trainer, splits = setup.trainer(values, **hooks), _validation_splits(config, data)
    if trains:
        trainer.add_callback(RedrawCurve)

    def score_splits() -> dict[str, Metrics]:
        return {
            name: trainer.measure(data.split(split, config.data.max_eval_samples) or ())
            for name, split in splits.items()
        }

    source = config.model.model_name_or_path
    if source and config.saves_model:
        trainer.untrained = UntrainedParts.read(source, trainer.model, config.hub)
    before = score_splits()
    if planned.deadline:
        KeepToBudget(planned.deadline, schedule, trainer).attach()
    if not trains:
        shorten_logs(trainer)
    train_metrics = run_training(schedule, trainer) if trains else {}
    if planned.deadline:
        config, result = config.resolve(schedule.config.sources), _describe(planned, schedule, args)
        examples = trainer.state.global_step * trainer.global_batch_size()  # Trainer counted the most it may take
        train_metrics["train_samples_per_second"] = round(examples / max(train_metrics["train_runtime"], 1e-9), 3)
    if source and config.model.dropout is not None:  # it was for this run, and fine-tuning wants the model's own
        own = build_model_config(replace(config.model, dropout=None), data.tokenizer, config.max_seq_length, config.hub)
        trainer.model.config.update(dropout_values(own))
    is_only_trimmed = config.model.trims and not (trains or config.model.num_layers)
    task = saved_task(setup.model_config) if is_only_trimmed else None  # then a classifier stays one
    if task and source:
        setattr(trainer.model.config, READING_LENGTH, reading_length(load_config(source, config.hub), task.is_tagger))
    evaluates = trainer.eval_dataset is not None and config.trainer.do_eval and not task
    metrics = _evaluate(trainer, data) if evaluates else {}
    if config.data.streaming:
        counts = [stream.tally for stream in data.streams]
        skipped = sum((each.skipped for each in counts), Counter())
        result["streamed"] = {
            "documents": sum(each.documents for each in counts),
            "skipped": dict(skipped),
            "share": data.share_read(trainer.spent["tokens"] if trains else 0),
        }
    if config.saves_model:
        overall = {name.removeprefix("eval_"): value for name, value in metrics.items()}
        after = score_splits() if len(splits) > 1 else dict.fromkeys(splits, overall)
        by_file = {
            name: {"before": first, "after": {key: after[name][key] for key in first}} for name, first in before.items()
        }
        result.update(learning_warnings=learning_warnings(metrics, config.values) if trains else [], by_file=by_file)
        eval_results = {**metrics, "by_file": by_file} if by_file else metrics
        card = _card(config, setup, trainer, result, metrics)
        card.task = task.pipeline if task else card.task
        result.update(save_run(config, trainer, card, train_metrics, eval_results, task.model_class if task else None))
    if metrics and setup.objective.fills_masks:
        result["blanks"] = sample_predictions(trainer.model, data.tokenizer, trainer.eval_dataset)
    return RunResult(result | train_metrics | metrics).with_model_of(trainer)
