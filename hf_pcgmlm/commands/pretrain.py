"""`pcgmlm train`: from raw text to a saved model with its card."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from accelerate import PartialState
from transformers import (
    EvalPrediction,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)

from pcgmlm_runtime.files import Source
from pcgmlm_runtime.settings import READING_LENGTH, reading_length

from ..calls import Data, ModelLike, as_options, restoring_process_state, take_hooks
from ..data.collators.base import masking_settings
from ..errors import UsageError
from ..model.architectures import dropout_values
from ..model.checkpoint import check_size
from ..model.untrained import UntrainedParts
from ..options.base import Values, seconds_in
from ..options.pretraining import ModelOptions, PretrainOptions
from ..options.record import SECRETS, discard_checkpoints, list_checkpoints
from ..pretraining.config import InitialCheckpoints, config_overrides
from ..pretraining.data import PretrainingData, build_collator
from ..pretraining.inference import sample_predictions
from ..pretraining.model import InitialModel, final_config, initial_model, reshaping_of
from ..pretraining.recipe import cpu_precision, dropout_choice, epochs_default, freezing_choice, with_defaults
from ..pretraining.sizing import choose_steps, most_steps, prepare_text
from ..reports.cards import CURVE, Card, data_sources
from ..reports.plots import loss_curve
from ..reports.result import RunResult
from ..reports.summary import corpus_facts, corpus_lines, learning_warnings, masking_facts, plan_lines, reshaping_facts
from ..tasks import saved_task
from ..tasks.base import Task
from ..training.arguments import idle_gpus
from ..training.callbacks import FreezeEncoder
from ..training.describe import card_metadata, source_section, training_facts
from ..training.devices import prefers_bfloat16, without_autocast
from ..training.objectives import objective_named
from ..training.run import Run
from ..training.trainer import PCGMLMTrainer
from ..utils.atomic import replace_sealed_file
from ..utils.paths import Paths, without_root

Metrics = dict[str, float]

_SECONDS_BETWEEN_CURVES = 15  # drawing one takes a tenth of a second
_SHORT_FOLDER = "short-context"  # in the output folder of a run with two stages
_LONG_SHARE, _LONG_RATE_SHARE = 0.2, 0.25  # of the steps or the budget, and of the first stage's learning rate
_LEAST_LONG_SECONDS = 15  # that the second stage needs to start and to end
_OF_THE_SHORT_STAGE = {
    *("max_seq_length", "max_steps", "num_train_epochs", "earlier_totals", "warmup_steps", "resume_from_checkpoint"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "push_to_hub"),
    *("started", *ModelOptions.names()),
} - {"objective", "dtype", "dropout", "context_length", *SECRETS}


@restoring_process_state()
def pretrain(
    *,
    train_dataset: Data | None = None,
    eval_dataset: Data | None = None,
    train_file: Paths | None = None,
    validation_file: Paths | None = None,
    text_column: str | None = None,
    budget: str | None = None,
    model_name_or_path: ModelLike | None = None,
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
    hooks = take_hooks(given)
    first = _first_stage(given)
    if not first.context_length or first.model_name_or_path:
        return _pretrain(first, hooks)
    return _pretrain_in_two_stages(first, given, hooks)


def _pretrain(options: PretrainOptions, hooks: Values) -> RunResult:
    with Run(options, hooks=hooks) as run:
        initial = InitialCheckpoints.open(options)
        data, budget_tokens = prepare_text(run, initial)
        config, start = _plan(run, initial, data, budget_tokens)
        result = _describe(run, initial, config, data)
        run.trainer_values(has_validation_set=data.summary["validation_rows"] > 0)  # which checks them
        if start is None or options.dry_run:
            return run.dry_result(result)
        run.log(corpus_lines(result))
        if options.do_train:
            run.log(plan_lines(result["plan"], shows_steps=not run.deadline))

        trainer = _build_trainer(run, initial, start, data)
        before = _score_each_file(run, data)
        train_metrics = run.train() if options.do_train else {}

        result = _describe(run, initial, config, data)  # the total may have changed
        task = _restore_settings(run.options, initial, trainer.model)
        metrics = _evaluate(trainer, data) if trainer.eval_dataset is not None and options.do_eval and not task else {}
        if run.options.streaming:
            result["streamed"] = data.streamed(trainer.spent["tokens"] if options.do_train else 0)
        if options.saves_model:
            result["by_file"] = _before_and_after(run, data, before, metrics)
            result["learning_warnings"] = learning_warnings(metrics, run.options.as_dict()) if options.do_train else []
            eval_results = {**metrics, "by_file": result["by_file"]} if before else metrics
            card = _card(run, initial, data, result, metrics, task)
            result.update(run.save(card, train_metrics, eval_results, task.model_class if task else None))
        if metrics and objective_named(options.objective).fills_masks:
            result["blanks"] = sample_predictions(trainer.model, data.tokenizer, trainer.eval_dataset)
        return RunResult(result | train_metrics | metrics).with_model(without_autocast(trainer), trainer)


def _plan(
    run: Run[PretrainOptions], initial: InitialCheckpoints, data: PretrainingData, budget_tokens: float
) -> tuple[PreTrainedConfig, InitialModel | None]:
    """Settle the options that follow from the text, and build the model. A dry run does without it where it can."""
    processes, is_new = run.args.world_size, run.options.is_new_run
    run.apply(epochs_default(run.options, data, processes))
    if is_new and (dropout := dropout_choice(run.options, data, processes, budget_tokens)):
        run.choose(**dropout)
        if run.options.dropout:
            run.notes.append(f"the text is small for this run, so the model gets a dropout of {run.options.dropout}")
    config = final_config(run.options, initial, data.tokenizer)
    check_size(config, objective_named(run.options.objective).model_class, "the config")
    if not run.options.budget and prefers_bfloat16(run.args, config):
        run.apply(cpu_precision(run.options, run.args, config.model_type))

    chooses_steps, start = is_new and run.options.fills_budget, None
    if chooses_steps or initial.model or not run.options.dry_run:
        start = initial_model(run.options, initial, config, data)
    if start and chooses_steps:
        choose_steps(run, start.model, data)
    run.plan(data.examples, most_steps(run.options, data, processes))
    if start and is_new and not start.head_fits:
        run.choose(**freezing_choice(run.options, run.schedule.total))
    if idle_gpus() and run.args.device.type == "cuda":
        run.notes.append(
            f"this runs on one of {idle_gpus() + 1} GPUs; to use all, start `accelerate launch -m hf_pcgmlm train`"
        )
    return config, start


def _describe(
    run: Run[PretrainOptions], initial: InitialCheckpoints, config: PreTrainedConfig, data: PretrainingData
) -> RunResult:
    """Return the part of the result that is known before training."""
    options = run.options
    parameters = check_size(config, objective_named(options.objective).model_class, "the config")
    plan = run.describe(parameters, data.examples, data.mean_length)
    if options.train_weights:
        plan["sources"] = data.mixture(plan["tokens_to_read"] or 0)
    result = RunResult(data.summary, warnings=data.summary["warnings"] + run.notes, plan=plan)
    if reshaping := reshaping_of(options, initial, config, data):
        result["reshaped"] = reshaping
    if (limit := options.max_eval_samples) and limit < data.summary["validation_rows"]:
        result["evaluated_sequences"] = limit
    if data.added_words:
        result["added_words"] = data.added_words
    if options.budget or (options.checkpoint and run.notes):
        result["command"] = run.command()
    return result


class _RedrawCurve(TrainerCallback):
    """Keeps the loss curve in the output folder up to date. The card draws the finished run's."""

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.drawn_at = time.perf_counter()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        is_running = state.is_world_process_zero and 0 < state.global_step < state.max_steps
        if is_running and time.perf_counter() - self.drawn_at >= _SECONDS_BETWEEN_CURVES:
            replace_sealed_file(Path(args.output_dir, CURVE), loss_curve(state.log_history, {}).encode())
            self.drawn_at = time.perf_counter()


def _build_trainer(
    run: Run[PretrainOptions], initial: InitialCheckpoints, start: InitialModel, data: PretrainingData
) -> PCGMLMTrainer:
    options = run.options
    trainer = run.build_trainer(
        PCGMLMTrainer,
        start.model,
        data_collator=build_collator(options, data.tokenizer),
        train_dataset=data.train,
        eval_dataset=data.split("validation", options.max_eval_samples),
        processing_class=data.tokenizer,
        token_counts=data.corpus.token_counts,
        data_fingerprint=data.summary["fingerprint"],
    )
    trainer.add_callback(_RedrawCurve)
    if options.freeze_encoder_steps:
        trainer.add_callback(FreezeEncoder(start.model, options.freeze_encoder_steps, start.has_new_tokens))
    if initial.model and options.saves_model:
        trainer.untrained = UntrainedParts.read(initial.model, trainer.model)
    return trainer


def _restore_settings(options: PretrainOptions, initial: InitialCheckpoints, model: PreTrainedModel) -> Task | None:
    """Give a pretrained model back what was changed only for this run. Returns its task if it stays a classifier."""
    if initial.model is None:
        return None
    if options.dropout is not None:  # fine-tuning wants the model's own
        overridden = config_overrides(options.config_overrides, type(model.config), objective_named(options.objective))
        own = dropout_values(initial.model.config)
        model.config.update({name: overridden.get(name, value) for name, value in own.items()})
    is_only_trimmed = options.trims and not (options.do_train or options.num_layers)
    if task := saved_task(model.config) if is_only_trimmed else None:
        setattr(model.config, READING_LENGTH, reading_length(initial.model.config, task.is_tagger))
    return task


def _score_each_file(run: Run[PretrainOptions], data: PretrainingData) -> dict[str, Metrics]:
    """Score what is compared before and after training: each of several validation sets, or a pretrained model's."""
    options, splits = run.options, {}
    if data.has_several_validation_sets:
        splits = {name: f"validation-{at}" for at, name in enumerate(data.validation_names)}
    elif options.model_name_or_path and data.summary["validation_rows"]:
        splits = {"held out": "validation"}
    if not (options.do_train and options.do_eval):
        return {}
    return {
        name: run.trainer.measure(data.split(split, options.max_eval_samples) or ()) for name, split in splits.items()
    }


def _before_and_after(
    run: Run[PretrainOptions], data: PretrainingData, before: dict[str, Metrics], metrics: Metrics
) -> Values:
    overall = {name.removeprefix("eval_"): value for name, value in metrics.items()}
    after = _score_each_file(run, data) if len(before) > 1 else dict.fromkeys(before, overall)
    return {
        name: {"before": first, "after": {key: after[name][key] for key in first}} for name, first in before.items()
    }


def _evaluate(trainer: PCGMLMTrainer, data: PretrainingData) -> Metrics:
    if trainer.args.device.type == "cpu":  # without autocast, so that `pcgmlm eval` gives the same figures
        without_autocast(trainer)
    metrics = trainer.evaluate()
    if "eval_blank_loss" in metrics and data.summary["validation_characters"]:
        tokens_per_character = data.summary["validation_tokens"] / data.summary["validation_characters"]
        metrics["eval_bits_per_character"] = metrics["eval_blank_loss"] * tokens_per_character / math.log(2)
    return metrics


def _card(
    run: Run[PretrainOptions],
    initial: InitialCheckpoints,
    data: PretrainingData,
    result: RunResult,
    metrics: Metrics,
    task: Task | None,
) -> Card:
    options, trainer, objective = run.options, run.trainer, objective_named(run.options.objective)
    sections: dict[str, Mapping[str, object]] = {}
    if initial.model:
        sections["Source model"] = source_section(initial.model) | reshaping_facts(result.get("reshaped"))
    sections["Masking"] = {
        "objective": objective.name,
        **masking_facts(masking_settings(trainer.data_collator, options.seed)),
    }
    sections["Training"] = {"steps": 0}
    if options.do_train:
        init = {"initialization": options.init} if options.init else {}
        sections["Training"] = training_facts(result["plan"], trainer) | init
    parts = data.train_parts or data.train_names, data.validation_parts or data.validation_names
    return Card(
        name=Path(options.output_dir).resolve().name,
        task=task.pipeline if task else objective.pipeline,
        model=trainer.model,
        base_model=initial.model.name if initial.model else None,
        dataset=options.dataset_name,
        data=data_sources(*parts, trainer.eval_dataset is not None) | corpus_facts(result, options.max_seq_length),
        sections=sections,
        metrics=metrics,
        command=run.command(for_card=True),
        warnings=result["learning_warnings"],
        by_file={without_root(name, result["by_file"]): scores for name, scores in result["by_file"].items()},
        about=card_metadata(options, data.tokenizer),
        is_trained=options.do_train,
    )


# `--context_length` for a new model: a run on short sequences, and then a run from its model on long ones


def _first_stage(given: Values) -> PretrainOptions:
    """Return the call's options. A resume of a run that stopped on the short sequences gets those of that stage."""
    short = Path(given.get("output_dir", PretrainOptions.default_output_dir), _SHORT_FOLDER).expanduser()
    resumes = str(given.get("resume_from_checkpoint")).lower() in ("true", "auto")
    if resumes and list_checkpoints(short) and not list_checkpoints(short.parent):
        return PretrainOptions.of({**given, "output_dir": short, "push_to_hub": None})
    return PretrainOptions.of(given)


def _short_stage(options: PretrainOptions, given: Values) -> PretrainOptions:
    """Check a new run, clear away the checkpoints of one that it replaces, and return its first stage's options."""
    length = with_defaults(options, InitialCheckpoints.open(options)).max_seq_length
    if options.checkpoint or options.prepared or (options.context_length or 0) <= length:
        raise UsageError(
            f"context_length must be above max_seq_length, {length}, and needs a new run on raw text; "
            "to extend a finished model, give it as --model_name_or_path"
        )
    with Run(options) as run:
        if run.args.should_save and not options.dry_run:
            discard_checkpoints(options.output_dir)
    shorter: dict[str, object] = {"output_dir": Path(options.output_dir, _SHORT_FOLDER), "push_to_hub": None}
    if options.budget:
        shorter["budget"] = f"{(1 - _LONG_SHARE) * seconds_in(options.budget):.3f}s"
    if options.max_steps:
        shorter["max_steps"] = math.ceil((1 - _LONG_SHARE) * options.max_steps)
    return PretrainOptions.of({**given, **shorter, "whole_budget": options.budget})


def _pretrain_in_two_stages(options: PretrainOptions, given: Values, hooks: Values) -> RunResult:
    short = options if Path(options.output_dir).name == _SHORT_FOLDER else _short_stage(options, given)
    result = _pretrain(short, hooks)
    if short.dry_run:
        return result
    plan, length, ratio = result["plan"], short.context_length or 0, _LONG_SHARE / (1 - _LONG_SHARE)
    first, processes = with_defaults(short, InitialCheckpoints.open(short)), PartialState().num_processes
    step_tokens = plan["rows_a_step"] * first.max_seq_length
    batch_size = max(1, round(step_tokens / length / processes))
    longer = {name: value for name, value in short.flags().items() if name not in _OF_THE_SHORT_STAGE}
    longer |= {name: first.as_dict()[name] for name in ("optim", "weight_decay", "adam_beta2")}
    longer |= {
        "model_name_or_path": short.output_dir,
        "output_dir": Path(short.output_dir).parent,
        "push_to_hub": given.get("push_to_hub"),
        "learning_rate": _LONG_RATE_SHARE * plan["learning_rate"],
        "per_device_train_batch_size": batch_size,
    }
    if short.budget:
        longer["budget"] = f"{max(_LEAST_LONG_SECONDS, ratio * seconds_in(short.budget)):.3f}s"
    if not short.budget or "max_steps" in given:
        longer["max_steps"] = max(1, round(ratio * plan["steps"] * step_tokens / (batch_size * processes * length)))
    return _pretrain(PretrainOptions.of(longer), hooks)
