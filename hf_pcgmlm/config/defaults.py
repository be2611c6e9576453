"""The defaults of `train` and `finetune` that differ from those of `TrainingArguments`, or depend on other options."""

from .options import DistillOptions, Values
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
PRETRAINING = {"warmup_steps": 0.03, "decay_share": 0.6, "logging_steps": 0.025, "packing": "stream"}
FROM_SCRATCH = {
    "adam_beta2": 0.98,
    "weight_decay": 0.1,
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 32,
}
FINETUNING = {
    "per_device_train_batch_size": 32,
    "per_device_eval_batch_size": 64,
    "warmup_steps": 0.06,
    "logging_steps": 0.05,
}
DISTILLING = {**FINETUNING, "budget": DistillOptions.budget, "warmup_steps": 0.03, "decay_share": 0.8, "dropout": 0.0}
FEW_EXAMPLES = 50  # a score on fewer is rough
LOWER_IS_BETTER = ("loss", "perplexity", "mse")  # the endings of metrics' names
_EVAL_INTERVAL = 0.125  # as a share of the run


def evaluation_defaults(chosen: Values, during_training: bool) -> Values:
    """Return when to evaluate. To keep the best model, a run must save whenever it evaluates."""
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
