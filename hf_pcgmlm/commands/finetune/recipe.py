"""The defaults of `finetune` that follow the model and the data. docs/downstream.md lists them."""

import math

from transformers import PreTrainedConfig, TrainingArguments

from ...config.defaults import evaluation_defaults
from ...config.options import Values
from ...config.resolve import FinetuneConfig, RunConfig
from ...errors import UsageError
from ...tasks.base import Task
from ...tasks.regression import Regression
from ...utils.devices import FAILS_UNDER_AUTOCAST, cpu_has_bfloat16
from ..common.arguments import Schedule
from ..common.pretrained import dropout_values
from .data import LabelledData

MIN_EXAMPLES_TO_CHOOSE = 100  # with fewer, the best score is mostly luck, and the last step is the better model
_EVALUATIONS, _PATIENCE = 10, 4
_MAX_EPOCHS, _MIN_EXAMPLES_TO_MASK = 50, 1000
_SENTENCE_TOKENS, _STEP_TOKENS = 128, 8192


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


def default_batch_size(mean_length: float) -> int:
    return max(1, min(32, round(_STEP_TOKENS / mean_length)))


def prefers_bfloat16(args: TrainingArguments, model: PreTrainedConfig) -> bool:
    """Return whether this is a CPU that has it. A narrow model is no faster in it."""
    gains = model.hidden_size >= 128 and model.model_type not in FAILS_UNDER_AUTOCAST
    return args.device.type == "cpu" and cpu_has_bfloat16() and gains and not args.fp16


def _model_selection(config: FinetuneConfig, data: LabelledData, steps: int) -> Values:
    """Return the options that keep the step with the best metric, unless the user's own options rule that out."""
    chosen, metric = config.sources.chosen, data.task.headline_metric
    is_possible = (
        config.trainer.do_train
        and config.trainer.do_eval
        and "no" not in (chosen.get("eval_strategy"), chosen.get("save_strategy"))
    )
    keeps_best = chosen.get(
        "load_best_model_at_end", is_possible and data.summary["validation_examples"] >= MIN_EXAMPLES_TO_CHOOSE
    )
    selection = {"load_best_model_at_end": keeps_best, "metric_for_best_model": metric} if keeps_best else {}
    interval = {} if "save_steps" in chosen or not keeps_best else {"eval_steps": math.ceil(steps / _EVALUATIONS)}
    return {**selection, **evaluation_defaults({**selection, **interval, **chosen}, during_training=False)}


def with_recipe(
    config: FinetuneConfig, args: TrainingArguments, model: PreTrainedConfig, data: LabelledData
) -> FinetuneConfig:
    """Add the defaults that follow the model and the data. A resumed run keeps those that it began with."""
    if config.sources.recorded or config.sources.from_format_1:
        return config
    examples = len(data.train) * max(1, data.mean_length / _SENTENCE_TOKENS)  # a long text counts as several
    defaults: dict[str, object] = {"learning_rate": default_learning_rate(model)}
    defaults["per_device_train_batch_size"] = default_batch_size(data.mean_length)
    if config.trainer.max_steps < 0:
        defaults["num_train_epochs"] = default_epochs(model, examples)
    if (own := dropout_values(model)) and not any(own.values()):
        defaults["dropout"] = 0.1
    if data.task.is_tagger:
        can_mask = examples >= _MIN_EXAMPLES_TO_MASK and data.tokenizer.mask_token_id is not None
        defaults["token_dropout"] = 0.15 * can_mask
    else:
        defaults |= {"standardize_labels": True} if data.task.name == "regression" else {"class_balance": 0.5}
    defaults |= {"bf16": True} if prefers_bfloat16(args, model) else {}
    config = config.with_defaults(**defaults)
    selection = dict(_model_selection(config, data, Schedule(config, args.world_size, len(data.train)).steps))
    if selection.get("load_best_model_at_end"):
        selection["early_stopping_patience"] = _PATIENCE
    return config.with_defaults(**selection)


def check_smoothing(config: RunConfig, task: Task) -> None:
    if config.sources.user.get("label_smoothing_factor") and isinstance(task, Regression):
        raise UsageError("label_smoothing_factor needs labels to smooth, and this model learns numbers; drop it")


def check_options(config: FinetuneConfig, data: LabelledData, has_own_metrics: bool) -> None:
    """Refuse the options that do not suit the task, before anything is trained."""
    task, options, known = data.task, config.task, ("loss", *data.task.metric_names)
    check_smoothing(config, task)
    metric = config.values.get("metric_for_best_model", "loss")
    if metric.removeprefix("eval_") not in known and not has_own_metrics:
        raise UsageError(f"metric_for_best_model is {metric!r}, but this task measures only {', '.join(known)}")
    needs = {
        "class_balance needs labels for whole texts": options.class_balance
        and not task.name.endswith("label_classification"),
        "standardize_labels needs a regression": options.standardize_labels and task.name != "regression",
        "token_dropout needs a tokenizer with a mask token": options.token_dropout
        and data.tokenizer.mask_token_id is None,
        "early_stopping_patience needs load_best_model_at_end": (
            "early_stopping_patience" in config.sources.user and not config.values.get("load_best_model_at_end")
        ),
    }
    if unmet := [need for need, is_unmet in needs.items() if is_unmet]:
        raise UsageError(unmet[0])
