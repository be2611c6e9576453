"""`pcgmlm finetune`: from a labelled file to a saved classifier."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
from transformers import (
    EvalPrediction,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from ...config.defaults import FINETUNING, evaluation_defaults
from ...config.options import FINETUNE_OPTIONS, Values
from ...config.presets import finetuning_learning_rate
from ...config.resolve import FinetuneConfig, Sources
from ...model.classifier_steps import training_without_padding
from ...model.io.loading import ModelSource, check_tokenizer_fits, load_config, load_tokenizer, max_sequence_length
from ...reports.cards import Card, data_sources
from ...reports.summary import labelled_facts, labelled_lines, plan_lines
from ...training.classifier import ClassifierTrainer
from ...utils.paths import Paths, Source
from ..common.arguments import Schedule, checked_arguments, log, training_arguments
from ..common.describe import card_metadata, command_line, plan_of, training_facts
from ..common.length import change_length
from ..common.objects import Data, Model, as_models, as_options, restoring_process_state
from ..common.output_dir import lock_output_dir
from ..common.pretrained import check_length, dropout_values, in_saved_format, length_warnings
from ..common.result import RunResult
from ..common.source import source_section
from ..common.train import build_trainer, explain_out_of_memory, run_training, save_run
from .data import LabelledData, build_classifier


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
    label_column: str | None = None,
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
        label_column: the column that holds the labels. It is found where it has a usual name.
        problem_type: the task, such as "regression". By default it is told from the labels.
        num_train_epochs: 3 by default.
        learning_rate: by default it follows the model's width: 1e-3 at 128 (2e-3 for a tagger), 5e-5 at 768.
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
    hooks: Values = {name: given.pop(name) for name in ("callbacks", "compute_metrics") if name in given}
    sources = Sources.read("finetune", given, FINETUNE_OPTIONS)
    model_config = in_saved_format(load_config(source), sources.chosen.get("save_as"), None, {})
    defaults = {**evaluation_defaults(sources.chosen, during_training=False), **FINETUNING}
    defaults["max_seq_length"] = max_sequence_length(model_config)
    config = FinetuneConfig.resolve(sources.defaulting_to(defaults))
    check_length(model_config, config.max_seq_length)
    args, tokenizer = checked_arguments(config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, model_config)
    with lock_output_dir(config, args), explain_out_of_memory(config, args):
        resuming, seed = bool(config.checkpoint), config.trainer.seed
        data = LabelledData(config.task, config.run, config.read, model_config, tokenizer, resuming, seed)
        learning_rate = finetuning_learning_rate(model_config.hidden_size, data.task.learning_rate_factor)
        config = config.with_defaults(learning_rate=learning_rate)
        result = _run(config, args, data, source, model_config, tokenizer, hooks)
    result.scored_sequences = data.test or data.validation
    return result


def _run(
    config: FinetuneConfig,
    args: TrainingArguments,
    data: LabelledData,
    source: ModelSource,
    model_config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    hooks: Values,
) -> RunResult:
    result, facts, trains = RunResult(data.summary), labelled_facts(data.summary), config.trainer.do_train
    config, changes = change_length(Schedule(config, args.world_size, len(data.train)), config)
    schedule = Schedule(config, args.world_size, len(data.train))
    args = training_arguments(schedule.trainer_values(has_validation_set=bool(data.validation)))
    set_seed(args.seed)
    data.record_in(model_config)
    model_config.update(dropout_values(model_config, config.task.dropout))
    model = build_classifier(source, model_config, data.task, data.names)
    result["warnings"] += changes + length_warnings(
        model, max(len(example["input_ids"]) for example in data.train + data.validation)
    )
    mean_length = float(np.mean([len(example["input_ids"]) for example in data.train]))
    result["plan"] = plan = plan_of(schedule, args, model.num_parameters(), len(data.train), mean_length)
    if config.run.dry_run:
        return RunResult(result, options=schedule.config.explain())
    log(args, [*labelled_lines(result), *(plan_lines(plan) if trains else ())])

    datasets = {"train_dataset": data.train, "eval_dataset": data.validation or None}
    task = {"task": data.task, "tokenizer": tokenizer, "fingerprint": result["fingerprint"]}
    trainer = build_trainer(ClassifierTrainer, model, args, config.values, **task, **datasets, **hooks)
    # On a GPU, finding the padding would make each step wait for the device; and a compiler wants few shapes.
    with training_without_padding(model) if args.device.type == "cpu" and not args.torch_compile else nullcontext():
        train_metrics = run_training(schedule, trainer, source) if trains else {}
    metrics = trainer.evaluate() if data.validation and config.trainer.do_eval else {}
    metrics = dict(sorted(metrics.items(), key=lambda item: "_entity_" not in item[0]))
    result["by_label"] = trainer.by_label
    if data.test:
        metrics |= trainer.evaluate(data.test, metric_key_prefix="test")
    if trains:
        result["learning_warnings"] = trainer.learning_warnings()
        card = Card(
            Path(args.output_dir).resolve().name,
            data.task.pipeline,
            trainer.model,
            str(source),
            None,
            data_sources(data.parts, data.validation_parts, bool(data.validation))
            | facts
            | {"sequence length": config.max_seq_length},
            {"Source model": source_section(source), "Training": training_facts(plan, trainer)},
            metrics,
            command_line(config, args.world_size, source, for_card=True),
            result["learning_warnings"],
            by_label=result["by_label"],
            about=dict(card_metadata(config, tokenizer)),
        )
        result.update(save_run(config, trainer, card, train_metrics, metrics))
    return RunResult(result | train_metrics | metrics).with_model_of(trainer)
