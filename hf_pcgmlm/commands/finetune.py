"""`pcgmlm finetune`: from a labelled file to a saved classifier."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from transformers import EvalPrediction, PreTrainedTokenizerBase, TrainerCallback, set_seed

from pcgmlm_runtime.files import Source
from pcgmlm_runtime.settings import check_length

from ..calls import Data, ModelLike, as_options, open_models, restoring_process_state, take_hooks
from ..errors import UsageError
from ..finetuning.baseline import baseline_scores, baseline_warnings
from ..finetuning.data import LabelledData, read_labelled
from ..finetuning.models import build_classifier
from ..finetuning.probe import pools_by_mean, use_mean_pooling
from ..finetuning.recipe import check_options, default_length, plan_time, with_recipe
from ..finetuning.trainer import ClassifierTrainer, train_classifier
from ..model.bert.checkpoint import in_saved_format
from ..model.checkpoint import Checkpoint, check_tokenizer_fits
from ..options.base import Values
from ..options.classifiers import FinetuneOptions
from ..options.defaults import FEW_EXAMPLES
from ..reports.cards import Card, data_sources
from ..reports.result import RunResult
from ..reports.summary import chosen_step, fact_lines, labelled_facts, labelled_lines, plan_lines
from ..tasks.base import headline_interval
from ..training.describe import card_metadata, source_section, training_facts
from ..training.devices import without_autocast
from ..training.run import Run
from ..utils.display import duration
from ..utils.paths import Paths

_CHECKED_EXAMPLES = 256


@restoring_process_state()
def finetune(
    model: ModelLike,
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
    budget: str | None = None,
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
        eval_dataset: the validation set, in the same forms. By default 5% of the training examples, if that makes 100.
        test_dataset: examples to score the finished model on, once.
        train_file: labelled files, instead of `train_dataset`.
        validation_file: the same, instead of `eval_dataset`.
        test_file: the same, instead of `test_dataset`.
        tokenizer: the tokenizer of a model object. By default, that of the folder that the model was loaded from.
        text_column: the column that holds the text. It is found where only one fits.
        label_column: the column of the labels, or a column of 0 and 1 for each. It is found where it has a usual name.
        problem_type: the task, such as "regression". By default it is told from the labels.
        budget: the longest that the run may take, such as "10m". It gets fewer steps if the usual ones do not fit.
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
    (checkpoint,), given = open_models([model], given), as_options(given)
    hooks = take_hooks(given)
    if "compute_metrics" in hooks:
        given.setdefault("do_eval", True)
    return _finetune(checkpoint, FinetuneOptions.of(given), hooks)


def _finetune(checkpoint: Checkpoint, options: FinetuneOptions, hooks: Values) -> RunResult:
    config = in_saved_format(checkpoint.copy_config(), options.save_as)
    if options.train_file is None:
        raise UsageError("finetune needs labelled data; give it with --train_file")
    check_length(config, options.max_seq_length or 0)
    check_tokenizer_fits(checkpoint.tokenizer, config)
    with Run(options, checkpoint, hooks=hooks) as run:
        examples = read_labelled(options, checkpoint.tokenizer)
        run.apply({"max_seq_length": default_length(config, examples.task)})
        data = LabelledData(examples, run.options, checkpoint, run.args.seed)
        data.record_in(config)
        is_embedder = pools_by_mean(checkpoint)
        run.options = with_recipe(run.options, run.args, config, data, is_embedder)
        check_options(run.options, data, has_own_metrics="compute_metrics" in hooks)

        set_seed(run.args.seed)
        model = build_classifier(checkpoint, config, data, run.options.dropout)
        if run.options.linear_probe and is_embedder:
            use_mean_pooling(model)
        seconds = plan_time(run, model, data)
        run.plan(len(data.train), most_steps=math.inf)
        run.trainer_values(has_validation_set=bool(data.validation))  # which checks them
        result = RunResult(data.summary, warnings=data.summary["warnings"] + run.notes)
        result["plan"] = run.describe(model.num_parameters(), len(data.train), data.mean_length)
        if options.show_data and not options.dry_run:
            run.log(labelled_lines(result))
        if options.do_train and not options.dry_run:
            run.log(plan_lines(result["plan"], shows_steps=not run.deadline))
        if seconds is not None:
            run.log(fact_lines({"expected time": f"about {duration(seconds)}"}))
        if options.dry_run:
            return run.dry_result(result)

        scored = {"eval": data.split[1] if run.options.do_eval else [], "test": examples.test if data.test else []}
        result["baseline"] = baseline_scores(data.task, data.split[0], scored, data.scored_names, run.budget_seconds)
        trainer, train_metrics = train_classifier(run, model, data, data.task.loss)
        result["plan"] = run.describe(model.num_parameters(), len(data.train), data.mean_length)  # as it came out
        metrics = _evaluate(trainer, run.options, data, result)
        if options.budget:
            result["command"] = run.command()
        if options.do_train:
            result.update(run.save(_card(run, checkpoint, data, result, metrics), train_metrics, metrics))
    result.update(train_metrics | metrics)
    return result.with_model(without_autocast(trainer), trainer)


def _evaluate(
    trainer: ClassifierTrainer, options: FinetuneOptions, data: LabelledData, result: RunResult
) -> dict[str, float]:
    """Return the metrics of the model as it is saved, and add what else evaluation shows to `result`."""
    without_autocast(trainer)
    task, names, metrics, judged = data.task, data.scored_names, dict[str, float](), None
    result.update(by_label={}, intervals={})
    for prefix, sequences in {"eval": data.validation if options.do_eval else [], "test": data.test}.items():
        if sequences:
            metrics |= trainer.evaluate(sequences, metric_key_prefix=prefix)
            result.outcomes = trainer.outcomes
            result["intervals"][f"{prefix}_{task.headline_metric}"] = headline_interval(task, trainer.outcomes)
        if sequences and prefix == "eval":
            result["by_label"] = task.by_label(trainer.outcomes, names)
            judged = trainer.outcomes if len(sequences) >= FEW_EXAMPLES else None
    result.scored_sequences = data.test or data.validation
    if options.do_train:
        if judged is None:  # a model that has not learnt its training examples has learnt nothing
            trainer.measure(data.train[:: 1 + len(data.train) // _CHECKED_EXAMPLES])
        result["learning_warnings"] = task.learning_warnings(trainer.outcomes if judged is None else judged, names)
        result["learning_warnings"] = result["learning_warnings"] or baseline_warnings(
            task, metrics, result["baseline"]
        )
        best = trainer.state.best_global_step if trainer.args.load_best_model_at_end else None
        result.update(trained_steps=trainer.state.global_step, chosen_step=best or trainer.state.global_step)
        result["chosen_by"] = trainer.args.metric_for_best_model.removeprefix("eval_") if best else None
    return metrics


def _card(
    run: Run[FinetuneOptions], source: Checkpoint, data: LabelledData, result: RunResult, metrics: Values
) -> Card:
    train, validation, test = data.examples.parts
    facts = data_sources(train, validation, bool(data.validation), test) | labelled_facts(data.summary)
    training = training_facts(result["plan"], run.trainer) | {"saved model": chosen_step(result)}
    return Card(
        name=Path(run.options.output_dir).resolve().name,
        task=data.task.pipeline,
        model=run.trainer.model,
        base_model=source.name,
        dataset=None,
        data=facts | {"sequence length": data.chunk_length},
        sections={"Source model": source_section(source), "Training": training},
        metrics=metrics,
        command=run.command(for_card=True),
        warnings=result["learning_warnings"],
        about=card_metadata(run.options, data.tokenizer),
        result=result,
        truncates=run.options.truncate,
    )
