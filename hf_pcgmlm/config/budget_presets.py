"""The rule behind `--budget`: which model and settings suit how many tokens. docs/budget.md says what was measured."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class BudgetPreset:
    from_tokens: float  # it beats the rung below once it has the time, and the text, to read this many
    size: str
    num_layers: int
    vocab_size: int
    rows: int  # in a step, over all processes
    learning_rate: float


LADDER = (
    BudgetPreset(0, "tiny", 2, 4000, 16, 6e-3),
    BudgetPreset(4e6, "tiny", 4, 8000, 32, 6e-3),
    BudgetPreset(30e6, "mini", 4, 8000, 64, 3e-3),
    BudgetPreset(150e6, "mini", 8, 16000, 128, 2e-3),
    BudgetPreset(600e6, "small", 8, 16000, 256, 1.5e-3),
    BudgetPreset(3e9, "base", 16, 32000, 1024, 1e-3),
)
RECIPE: dict[str, Any] = {
    "model_type": "modernbert",
    "optim": "muon",
    "mlm_probability": 0.3,
    "warmup_steps": 0.03,
    "decay_share": 0.6,
    "weight_decay": 0.1,
}
ROW_TOKENS = 128
PLAIN_EPOCHS = 8  # beyond these a text is learnt by heart, unless there is dropout
MOST_EPOCHS, MOST_EPOCHS_FROM_WEIGHTS = 40, 10
DROPOUT = 0.1
CHARACTERS_A_TOKEN, CHARACTERS_AN_ENTRY = 4, 200  # a vocabulary's entry needs that much text to be learnt


def adaptation(width: int, tokens: float) -> tuple[int, float]:
    """The rows in a step and the learning rate, for a model that starts from given weights."""
    rows = next((rows for rows in (256, 128, 64, 32, 16) if tokens >= 1000 * rows * ROW_TOKENS), 8)
    return rows, float(f"{0.04 / width:.1g}")
