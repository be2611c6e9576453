"""The defaults of the training commands that depend on neither model nor data, and the presets of sizes and budgets.

docs/budget.md says which presets were measured.
"""

from dataclasses import dataclass

from .base import Values
from .training import DEFAULT_OPTIMIZER, LOWER_IS_BETTER, TrainingOptions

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
PRETRAINING = {"warmup_steps": 0.03, "logging_steps": 0.025, "packing": "stream"}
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
DISTILLING = {**FINETUNING, "budget": "30m", "warmup_steps": 0.03, "dropout": 0.0}
SMALLEST_VOCABULARY = 16
FEW_EXAMPLES = 50  # a score on fewer is rough
_EVAL_INTERVAL = 0.125  # as a share of the run


def decay_default(options: TrainingOptions, share: float) -> Values:
    """Return our own schedule's share of decay, or none where the user has named a scheduler."""
    return {"decay_share": None if options.has_own_scheduler else share}


def evaluation_defaults(options: TrainingOptions, during_training: bool = False) -> Values:
    """Return when to evaluate. To keep the best model, a run must save whenever it evaluates."""
    defaults: dict[str, object] = {}
    if metric := options.metric_for_best_model:
        defaults["greater_is_better"] = "neg" in metric or not metric.endswith(LOWER_IS_BETTER)
    if options.load_best_model_at_end:
        saving = options.save_strategy
        strategy = options.eval_strategy or (saving if saving in ("steps", "epoch") else "steps")
        steps = options.eval_steps or options.save_steps or _EVAL_INTERVAL
        defaults |= {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": steps, "save_steps": steps}
    elif during_training and options.do_eval and options.eval_strategy is None:
        defaults |= {"eval_strategy": "steps", "eval_steps": _EVAL_INTERVAL}
    return defaults


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocab_size: int
    learning_rates: dict[str, float]  # for `--init normal`, and by model type where another init allows a higher one

    def learning_rate(self, model_type: str, init: str) -> float:
        return self.learning_rates.get(init if init == "normal" else model_type, self.learning_rates["normal"])

    @property
    def initializer_range(self) -> float:
        """The deviation of new weights. BERT's 0.02 suits its width of 768, and stalls a narrower model."""
        return round(0.02 * max(1.0, 768 / self.width) ** 0.6, 3)


SIZES = {
    "tiny": Size(2, 128, 4000, {"normal": 2e-3, "bert": 3e-3, "modernbert": 6e-3}),
    "mini": Size(4, 256, 8000, {"normal": 1e-3, "modernbert": 3e-3}),
    "small": Size(4, 512, 16000, {"normal": 5e-4, "modernbert": 1.5e-3}),
    "base": Size(12, 768, 30522, {"normal": 1e-4}),
    "large": Size(24, 1024, 30522, {"normal": 1e-4}),
}


@dataclass(frozen=True)
class BudgetPreset:
    min_tokens: float  # it beats the preset before it when there is time and text to train on this many
    size: str
    num_layers: int
    vocab_size: int
    batch_size: int  # sequences of SEQUENCE_LENGTH tokens in one step, over all processes
    learning_rate: float

    @property
    def parameters(self) -> float:
        width = SIZES[self.size].width
        return width * (self.vocab_size + 8.5 * width * self.num_layers + width)


BUDGET_PRESETS = (
    BudgetPreset(0, "tiny", 2, 4000, 16, 6e-3),
    BudgetPreset(4e6, "tiny", 4, 8000, 32, 6e-3),
    BudgetPreset(20e6, "mini", 4, 8000, 64, 3e-3),
    BudgetPreset(150e6, "mini", 8, 16000, 128, 2e-3),
    BudgetPreset(600e6, "small", 8, 16000, 256, 1.5e-3),
    BudgetPreset(3e9, "base", 16, 32000, 1024, 1e-3),
)
SEQUENCE_LENGTH = 128
REPLACED_VOCAB_SIZE = 8000  # of a tokenizer that replaces a pretrained model's own
FROZEN_SHARE, MOST_FROZEN_STEPS = 0.03, 100  # the first steps, in which a new head catches up with a frozen encoder
MAX_EPOCHS, MAX_ADAPTATION_EPOCHS = 40, 10
MAX_EPOCHS_WITHOUT_DROPOUT, SMALL_CORPUS_DROPOUT = 8, 0.1  # with more epochs and no dropout, a model memorizes


def adaptation_learning_rate(width: int, is_rebuilt: bool) -> float:
    """Return a pretrained model's learning rate. One with other layers or tokens has more to learn and less to lose."""
    return float(f"{(0.2 if is_rebuilt else 0.06) / width:.1g}")
