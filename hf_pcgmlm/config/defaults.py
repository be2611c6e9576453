"""The defaults of `train` and `finetune` that differ from those of `TrainingArguments`, or depend on other options."""

from collections.abc import Mapping
from typing import Protocol

from .options import ModelOptions, Values
from .presets import REPLACED_VOCAB_SIZE, SEQUENCE_LENGTH
from .trainer_options import DEFAULT_OPTIMIZER

# Those that equal Trainer's own are spelt out too, so that a run's record holds them whatever Trainer's become.
COMMON = {
    "report_to": "none",
    "save_total_limit": 2,
    "seed": 42,
    "optim": DEFAULT_OPTIMIZER,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.01,
    "max_grad_norm": 1.0,
    "logging_nan_inf_filter": False,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
}
PRETRAINING = {"warmup_steps": 0.1, "logging_steps": 0.025, "packing": "stream"}
FROM_SCRATCH = {
    "adam_beta2": 0.98,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 32,
    "decay_share": 0.3,
}
FINETUNING = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "warmup_steps": 0.06,
    "logging_steps": 0.05,
}
LOWER_IS_BETTER = ("loss", "perplexity", "mse")  # the endings of metrics' names
_EVAL_INTERVAL = 0.125  # as a share of the run


class ObjectiveDefaults(Protocol):
    """What the defaults take from a pretraining objective."""

    @property
    def learning_rate_factor(self) -> float: ...

    @property
    def sequence_lengths(self) -> Mapping[str, int]: ...

    def takes(self, option: str) -> bool: ...


def evaluation_defaults(chosen: Values, during_training: bool) -> Values:
    """When to evaluate. To keep the best model, a run must save whenever it evaluates."""
    metric = chosen.get("metric_for_best_model")
    defaults: Values = {"greater_is_better": "neg" in metric or not metric.endswith(LOWER_IS_BETTER)} if metric else {}
    if chosen.get("load_best_model_at_end"):
        saving = chosen.get("save_strategy")
        strategy = chosen.get("eval_strategy", saving if saving in ("steps", "epoch") else "steps")
        steps = chosen.get("eval_steps", chosen.get("save_steps", _EVAL_INTERVAL))
        return {
            **defaults,
            "eval_strategy": strategy,
            "save_strategy": strategy,
            "eval_steps": steps,
            "save_steps": steps,
        }
    if during_training and chosen.get("do_eval", True) and "eval_strategy" not in chosen:
        return {**defaults, "eval_strategy": "steps", "eval_steps": _EVAL_INTERVAL}
    return defaults


def _demo_defaults(chosen: Values, model: ModelOptions, objective: ObjectiveDefaults) -> Values:
    """The run on the built-in corpus is tuned to learn from context in about two minutes on two cores."""
    defaults: dict[str, float] = {"per_device_train_batch_size": 8}
    if objective.takes("mlm_probability"):
        defaults["mlm_probability"] = 0.3
    if not model.tokenizer_name:
        defaults["vocab_size"] = 1500
    if "num_train_epochs" not in chosen:
        defaults["max_steps"] = 2000
    return defaults


def pretraining_defaults(
    chosen: Values,
    model: ModelOptions,
    objective: ObjectiveDefaults,
    max_positions: int | None,
    on_builtin_corpus: bool,
) -> Values:
    """For a new model, `model` already has its `model_type` and its `init`, which depend on the model's code."""
    length = min(SEQUENCE_LENGTH, max_positions or SEQUENCE_LENGTH)
    defaults = {**COMMON, **evaluation_defaults(chosen, during_training=True), **PRETRAINING}
    defaults |= {"objective": model.objective, "dtype": model.dtype, "max_seq_length": length}
    new_tokenizer = {"do_lower_case": model.lower_case, "strip_accents": False, "word_rule": "letters"}
    if model.model_name_or_path:
        return {**defaults, **new_tokenizer, "vocab_size": REPLACED_VOCAB_SIZE} if model.tokenizer_type else defaults

    learning_rate = 1e-4
    if not model.config_name:
        size = model.size or "tiny"
        length = objective.sequence_lengths.get(size, length)
        defaults |= {"size": size, "model_type": model.model_type, "max_seq_length": length}
        learning_rate = model.preset.learning_rate(str(model.model_type), str(model.init))
    defaults |= {**FROM_SCRATCH, "init": model.init, "learning_rate": learning_rate * objective.learning_rate_factor}
    if not model.tokenizer_name:
        defaults |= {"tokenizer_type": model.tokenizer_kind, "vocab_size": model.preset.vocab_size, **new_tokenizer}
    return {**defaults, **_demo_defaults(chosen, model, objective)} if on_builtin_corpus else defaults
