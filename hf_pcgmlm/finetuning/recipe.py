"""The defaults of `finetune` that follow the model and the data, and its budget. docs/downstream.md lists them."""

import math

from transformers import PreTrainedConfig, PreTrainedModel, TrainingArguments

from pcgmlm_runtime.settings import TAGGER_LENGTH

from ..data.chunks import chunks_of
from ..data.collators.padding import padded_inputs
from ..errors import UsageError
from ..model.architectures import dropout_values
from ..model.modernbert.models import classifier_length
from ..options.classifiers import FinetuneOptions
from ..options.defaults import COMMON, FINETUNING, evaluation_defaults
from ..tasks.base import Task
from ..tasks.sequence_classification import Regression
from ..training.budget import TIMED_EVAL_EXAMPLES, Evaluation, evaluations_in, fill_budget, measure_throughput
from ..training.devices import prefers_bfloat16
from ..training.objectives import Batch
from ..training.run import Run
from ..training.schedule import Schedule
from .data import MIN_EXAMPLES_TO_CHOOSE, LabelledData

_EVALUATIONS, _PATIENCE = 10, 4
_MAX_EPOCHS, _MIN_EXAMPLES_TO_MASK = 50, 1000
_EMBEDDER_EPOCHS, _EMBEDDER_EXAMPLES = 6, 3000  # the least that halving an embedder's run leaves, counting repeats
_SENTENCE_TOKENS, _STEP_TOKENS = 128, 8192
_EVALUATION_SHARE = 0.15  # of a budget
_FEWEST_STEPS_TO_TIME = 100  # timing a shorter run would add more than a few percent to it


def _size(model: PreTrainedConfig) -> float:
    """Return the model's width times its depth, as a share of BERT-base's."""
    return model.hidden_size * model.num_hidden_layers / (768 * 12)


def default_learning_rate(model: PreTrainedConfig) -> float:
    """Return a rate that falls with the model's size.

    Adam's steps do not scale with the weights, so a model that was pretrained from larger weights than BERT's, as the
    small ones of `pcgmlm train` are, takes a higher rate.
    """
    origin = min(max(getattr(model, "initializer_range", 0.02) / 0.02, 1), 3)
    return float(f"{origin * min(5e-5 / _size(model) ** 0.65, 5e-4):.1e}")


def default_epochs(model: PreTrainedConfig, examples: float) -> int:
    """Return a run's length. The examples that it sees grow with the root of their number, and as a model shrinks."""
    return min(_MAX_EPOCHS, math.ceil(min(250 / _size(model) ** 0.3, 600) / math.sqrt(examples)))


def _for_embedder(learning_rate: float, epochs: int, examples: float) -> tuple[float, int]:
    """Return a gentler run for a sentence embedder. Its probe is good already, and few examples soon distort it."""
    fewer = min(epochs, math.ceil(max(epochs / 2, _EMBEDDER_EPOCHS, _EMBEDDER_EXAMPLES / examples)))
    return float(f"{learning_rate * math.sqrt(fewer / epochs):.1e}"), fewer


def default_batch_size(mean_length: float) -> int:
    return max(1, min(32, round(_STEP_TOKENS / mean_length)))


def default_length(config: PreTrainedConfig, task: Task) -> int:
    length = classifier_length(config)
    return min(length, TAGGER_LENGTH) if task.is_tagger else length


def with_recipe(
    options: FinetuneOptions, args: TrainingArguments, config: PreTrainedConfig, data: LabelledData, is_embedder: bool
) -> FinetuneOptions:
    examples = len(data.train) * max(1, data.mean_length / _SENTENCE_TOKENS)  # a long text counts as several
    defaults = {**COMMON, **FINETUNING, "per_device_train_batch_size": default_batch_size(data.mean_length)}
    if (own := dropout_values(config)) and not any(own.values()):
        defaults["dropout"] = 0.1
    if data.task.is_tagger:
        can_mask = examples >= _MIN_EXAMPLES_TO_MASK and data.tokenizer.mask_token_id is not None
        defaults["token_dropout"] = 0.15 if can_mask else 0.0
    elif data.task.name == "regression":
        defaults["standardize_labels"] = True
    else:
        defaults["class_balance"] = 0.5
        defaults["linear_probe"] = not (data.has_trained_head or options.is_sharded)
    rate, epochs = default_learning_rate(config), default_epochs(config, examples)
    has_own_length = options.num_train_epochs is not None or options.max_steps is not None
    if is_embedder and options.fill(defaults).linear_probe and not has_own_length:
        rate, epochs = _for_embedder(rate, epochs, examples)
    defaults["learning_rate"] = rate
    if options.max_steps is None:
        defaults["num_train_epochs"] = epochs
    if prefers_bfloat16(args, config):
        defaults["bf16"] = True
    options = _with_model_selection(options.fill(defaults), data, args.world_size)
    return options.fill(evaluation_defaults(options))


def _with_model_selection(options: FinetuneOptions, data: LabelledData, processes: int) -> FinetuneOptions:
    """Keep the step with the best metric, unless the user's own options rule that out."""
    is_possible = options.do_train and options.do_eval and "no" not in (options.eval_strategy, options.save_strategy)
    if is_possible and data.summary["validation_examples"] >= MIN_EXAMPLES_TO_CHOOSE:
        options = options.fill({"load_best_model_at_end": True})
    if not options.load_best_model_at_end:
        return options
    defaults = {"metric_for_best_model": data.task.headline_metric, "early_stopping_patience": _PATIENCE}
    if options.save_steps is None:
        defaults["eval_steps"] = math.ceil(Schedule.of(options, len(data.train), processes).total / _EVALUATIONS)
    return options.fill(defaults)


def stops_early(options: FinetuneOptions) -> bool:
    """Return whether the run may end before its total. By default it may not if its length was chosen."""
    flags = options.flags()
    is_wanted = "early_stopping_patience" in flags or not flags.keys() & {"max_steps", "num_train_epochs"}
    return bool(options.early_stopping_patience) and is_wanted


def plan_time(run: Run[FinetuneOptions], model: PreTrainedModel, data: LabelledData) -> float | None:
    """Shorten the run to fit its budget, if it has one. Returns the seconds that it should take, where it is timed."""
    options, processes = run.options, run.args.world_size
    steps = Schedule.of(options, len(data.train), processes).total
    if not (options.do_train and options.is_new_run and (options.fills_budget or steps >= _FEWEST_STEPS_TO_TIME)):
        return None

    def batch_of(size: int) -> Batch:
        """Return examples of every length, each standing for an equal share of the training set."""
        by_length = sorted(data.train, key=lambda each: len(each["input_ids"]))
        chosen = [by_length[(2 * i + 1) * len(by_length) // (2 * size)] for i in range(size)]
        return padded_inputs(data.tokenizer, [chunk for each in chosen for chunk, _ in chunks_of(each)])

    speed = measure_throughput(model, batch_of, options, run.args)
    speed = speed._replace(seconds_per_eval_example=speed.seconds_per_eval_example * processes)  # each scores all
    one_evaluation = len(data.validation) * speed.seconds_per_eval_example
    per_epoch = len(data.train) / options.global_batch_size(processes)
    count = evaluations_in(options, steps * speed.seconds_per_step, per_epoch, speed.seconds_per_step, 0.0)
    after = one_evaluation + len(data.test) * speed.seconds_per_eval_example
    if options.fills_budget:
        chooses_interval = options.load_best_model_at_end and not options.is_chosen("eval_steps", "save_steps")
        if chooses_interval:
            count = max(1, min(_EVALUATIONS, int(_EVALUATION_SHARE * run.budget_seconds / one_evaluation)))
        else:
            count = min(
                count, evaluations_in(options, run.seconds_left(), per_epoch, speed.seconds_per_step, one_evaluation)
            )
        sample = data.validation[:: 1 + len(data.validation) // TIMED_EVAL_EXAMPLES]
        fitting = fill_budget(run, speed, Evaluation(0.0, count * one_evaluation, after, sample), steps)
        if fitting < steps:
            run.notes.append(f"the budget allows about {fitting:,} of the {steps:,} steps that this model would get")
        steps = min(steps, fitting)
        if chooses_interval:
            run.choose(eval_steps=math.ceil(steps / count), save_steps=math.ceil(steps / count))
    return steps * speed.seconds_per_step + count * one_evaluation + after


def check_smoothing(options: FinetuneOptions, task: Task) -> None:
    if (
        options.was_given("label_smoothing_factor")
        and options.other_arguments["label_smoothing_factor"]
        and isinstance(task, Regression)
    ):
        raise UsageError("label_smoothing_factor needs labels to smooth, and this model learns numbers; drop it")


def check_options(options: FinetuneOptions, data: LabelledData, has_own_metrics: bool) -> None:
    """Refuse the options that do not suit the task, before anything is trained."""
    task, known = data.task, ("loss", *data.task.metric_names)
    check_smoothing(options, task)
    metric = options.metric_for_best_model or "loss"
    if metric.removeprefix("eval_") not in known and not has_own_metrics:
        raise UsageError(f"metric_for_best_model is {metric!r}, but this task measures only {', '.join(known)}")
    if options.class_balance and not task.name.endswith("label_classification"):
        raise UsageError("class_balance needs labels for whole texts")
    if options.linear_probe and not task.name.endswith("label_classification"):
        raise UsageError("linear_probe needs labels for whole texts")
    if options.standardize_labels and task.name != "regression":
        raise UsageError("standardize_labels needs a regression")
    if options.token_dropout and data.tokenizer.mask_token_id is None:
        raise UsageError("token_dropout needs a tokenizer with a mask token")
    if options.was_given("early_stopping_patience") and not options.load_best_model_at_end:
        raise UsageError("early_stopping_patience needs load_best_model_at_end")
