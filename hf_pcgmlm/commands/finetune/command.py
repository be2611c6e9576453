"""`pcgmlm finetune`: from a labelled file to a saved classifier."""

from collections.abc import Callable, Sequence
from pathlib import Path

from transformers import (
    EvalPrediction,
    PreTrainedTokenizerBase,
    TrainerCallback,
    set_seed,
)

from pcgmlm_runtime.files import Source
from pcgmlm_runtime.settings import check_length, max_sequence_length

from ...config.defaults import FEW_EXAMPLES, FINETUNING, evaluation_defaults
from ...config.options import FINETUNE_OPTIONS, Values
from ...config.resolve import FinetuneConfig, Sources
from ...model.io.lengths import classifier_length
from ...model.io.loading import ModelSource, check_tokenizer_fits, load_config, load_tokenizer
from ...reports.cards import Card, data_sources
from ...reports.summary import chosen_step, labelled_facts, labelled_lines, plan_lines
from ...tasks.intervals import headline_interval
from ...training.classifier import ClassifierTrainer
from ...utils.paths import Paths
from ..common.arguments import Schedule, checked_arguments, log, training_arguments
from ..common.describe import card_metadata, command_line, plan_of, training_facts
from ..common.length import change_length
from ..common.objects import Data, Model, as_models, as_options, restoring_process_state
from ..common.output_dir import lock_output_dir
from ..common.pretrained import in_saved_format
from ..common.result import RunResult
from ..common.source import source_section
from ..common.train import explain_out_of_memory, save_run
from .data import LabelledData
from .recipe import check_options, with_recipe
from .train import build_classifier, train_classifier

HOOKS = ("callbacks", "compute_metrics")  # keywords that go to the trainer
_CHECKED_EXAMPLES = 256


@restoring_process_state()
def finetune(
    model: Model,
    *,
    train_dataset: Data | None = None,
    eval_dataset: Data | None = None,
    test_dataset: Data | None = None,
    train_file: Paths | None = None,
    validation_file: Paths | None = None,
    test_file: Paths | None = None,
    tokenizer: Source | PreTrainedTokenizerBase | None = None,
    text_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    problem_type: str | None = None,
    num_train_epochs: float | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    output_dir: Source | None = None,
    callbacks: Sequence[TrainerCallback] | None = None,
    compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
    **options: object,
) -> RunResult:
    """Train a classifier or a tagger, and save it with its tokenizer and card. Runs `pcgmlm finetune`.

    An argument that is None takes the value that a resumed run recorded, or the default below.

    Args:
        model: a folder, a name on the Hub, a model, or the result of `pretrain`. A model object is copied, and is not
            changed.
        train_dataset: labelled examples in memory: a `Dataset`, `DatasetDict`, DataFrame, or a list of dicts.
        eval_dataset: the validation set, in the same forms. By default, 5% of the training examples.
        test_dataset: examples to score the finished model on, once.
        train_file: labelled files, instead of `train_dataset`.
        validation_file: the same, instead of `eval_dataset`.
        test_file: the same, instead of `test_dataset`.
        tokenizer: the tokenizer of a model object. By default, that of the folder that the model was loaded from.
        text_column: the column that holds the text. It is found where only one fits.
        label_column: the column of the labels, or a column of 0 and 1 for each. It is found where it has a usual name.
        problem_type: the task, such as "regression". By default it is told from the labels.
        num_train_epochs: by default it follows the number of examples and the model.
        learning_rate: by default it follows the model's width, depth and origin.
        seed: 42 by default.
        output_dir: where the model goes, "finetuned" by default. A model that is there is never replaced unasked.
        callbacks: passed to the trainer.
        compute_metrics: gets the logits and the labels, as with `Trainer`. Its metrics are added to the task's own.
        **options: any other flag of `pcgmlm finetune` or field of `TrainingArguments`, as a keyword.

    Returns:
        A dict of the data's summary and the metrics, with the attributes `model`, `tokenizer` and `history`.

    Examples:
        >>> tuned = finetune("ckpt", train_dataset=dataframe)
        >>> predict(tuned, ["some new text"])
    """
    given = {name: value for name, value in locals().items() if name not in ("model", "options")} | options
    (source,), given = as_models([model], given), as_options(given)
    hooks: Values = {name: given.pop(name) for name in HOOKS if name in given}
    return run_finetuning(source, given, hooks)


def run_finetuning(source: ModelSource, options: Values, hooks: Values, shows_data: bool = True) -> RunResult:
    """Run `pcgmlm finetune`. `hooks` are more keywords for the trainer."""
    sources = Sources.read("finetune", options, FINETUNE_OPTIONS)
    model_config = in_saved_format(load_config(source), sources.chosen.get("save_as"), None, {})
    defaults = {**evaluation_defaults(sources.chosen, during_training=False), **FINETUNING}
    length = (max_sequence_length if sources.from_older_release else classifier_length)(model_config)
    config = FinetuneConfig.resolve(sources.defaulting_to({**defaults, "max_seq_length": length}))
    check_length(model_config, config.max_seq_length)
    args, tokenizer = checked_arguments(config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, model_config)
    with lock_output_dir(config, args), explain_out_of_memory(config, args):
        data = LabelledData(config, model_config, tokenizer, args.seed)
        data.record_in(model_config)
        config = with_recipe(config, args, model_config, data)
        check_options(config, data, has_own_metrics="compute_metrics" in hooks)
        config, changes = change_length(Schedule(config, args.world_size, len(data.train)), config)
        schedule = Schedule(config, args.world_size, len(data.train))
        args = training_arguments(schedule.trainer_values(has_validation_set=bool(data.validation)))
        set_seed(args.seed)
        model = build_classifier(source, model_config, data, config.task.dropout)

        result = RunResult(data.summary, warnings=data.summary["warnings"] + changes)
        result["plan"] = plan_of(schedule, args, model.num_parameters(), len(data.train), data.mean_length)
        if config.run.dry_run:
            return RunResult(result, options=schedule.config.explain())
        log(args, [*labelled_lines(result) * shows_data, *plan_lines(result["plan"]) * config.trainer.do_train])
        trainer, train_metrics = train_classifier(model, schedule, args, data, source, hooks)
        result["plan"]["steps"] = schedule.steps  # `auto_find_batch_size` may have changed it
        metrics = _evaluate(trainer, config, data, result)
        if config.trainer.do_train:
            result.update(
                save_run(config, trainer, _card(trainer, config, data, source, result, metrics), train_metrics, metrics)
            )
    result.update(train_metrics | metrics)
    return result.with_model_of(trainer)


def _evaluate(
    trainer: ClassifierTrainer, config: FinetuneConfig, data: LabelledData, result: RunResult
) -> dict[str, float]:
    """Return the metrics of the model as it is saved, and add what else evaluation shows to `result`."""
    trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False)
    task, names, metrics, judged = data.task, data.scored_names, dict[str, float](), None
    result.update(by_label={}, intervals={})
    for prefix, sequences in {"eval": data.validation if config.trainer.do_eval else [], "test": data.test}.items():
        if sequences:
            metrics |= trainer.evaluate(sequences, metric_key_prefix=prefix)
            result.outcomes = trainer.outcomes
            result["intervals"][f"{prefix}_{task.headline_metric}"] = headline_interval(task, trainer.outcomes)
        if sequences and prefix == "eval":
            result["by_label"] = task.by_label(trainer.outcomes, names)
            judged = trainer.outcomes if len(sequences) >= FEW_EXAMPLES else None
    result.scored_sequences = data.test or data.validation
    if config.trainer.do_train:
        if judged is None:  # a model that has not learnt its training examples has learnt nothing
            trainer.score(data.train[:: 1 + len(data.train) // _CHECKED_EXAMPLES])
        result["learning_warnings"] = task.learning_warnings(trainer.outcomes if judged is None else judged, names)
        best = trainer.state.best_global_step if trainer.args.load_best_model_at_end else None
        result.update(trained_steps=trainer.state.global_step, chosen_step=best or trainer.state.global_step)
        result["chosen_by"] = trainer.args.metric_for_best_model.removeprefix("eval_") if best else None
    return metrics


def _card(
    trainer: ClassifierTrainer,
    config: FinetuneConfig,
    data: LabelledData,
    source: ModelSource,
    result: RunResult,
    metrics: Values,
) -> Card:
    sources = data_sources(data.parts, data.validation_parts, bool(data.validation), data.test_parts)
    facts = sources | labelled_facts(data.summary)
    training = training_facts(result["plan"], trainer) | {"saved model": chosen_step(result)}
    return Card(
        Path(config.trainer.output_dir).resolve().name,
        data.task.pipeline,
        trainer.model,
        str(source),
        None,
        facts | {"sequence length": data.window},
        {"Source model": source_section(source), "Training": training},
        metrics,
        command_line(config, trainer.args.world_size, source, for_card=True),
        result["learning_warnings"],
        about=card_metadata(config, data.tokenizer),
        result=result,
        truncates=config.task.truncate,
    )
