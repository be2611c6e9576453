"""The settings of a masking recipe."""

from dataclasses import dataclass
from numbers import Integral, Real

from ..errors import UsageError

IGNORE = -100  # the label of a position that is not predicted


def check_share(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} must be a number between 0 and 1, got {value!r}")


@dataclass(frozen=True)
class Recipe:
    """Which units are selected for masking, and how they are corrupted. docs/masking.md defines each recipe."""

    mlm_probability: float = 0.15
    mask_replace_prob: float = 0.8
    random_replace_prob: float = 0.1
    whole_word_mask: bool = False
    span_mask: bool = False
    exact_count: bool = False
    max_predictions: int | None = None

    def __post_init__(self) -> None:
        for name in ("mlm_probability", "mask_replace_prob", "random_replace_prob"):
            check_share(name, getattr(self, name))
        if self.mask_replace_prob + self.random_replace_prob > 1:
            raise UsageError(
                f"mask_replace_prob ({self.mask_replace_prob}) and random_replace_prob "
                f"({self.random_replace_prob}) add up to more than 1; lower one of them"
            )
        cap = self.max_predictions
        if cap is not None and (not isinstance(cap, Integral) or cap < 1):
            raise UsageError(f"max_predictions must be a whole number of at least 1, got {cap!r}")
        if self.span_mask and (self.exact_count or cap is not None):
            raise UsageError("span_mask has a budget of its own; use it without exact_count and max_predictions")

    @property
    def needs_words(self) -> bool:
        return self.whole_word_mask or self.span_mask
