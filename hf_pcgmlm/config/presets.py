"""The presets of `--size`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocab_size: int
    dropout: float
    learning_rates: dict[str, float]  # from normal weights, and from neighbours by model type where that takes more

    def learning_rate(self, model_type: str, init: str) -> float:
        return self.learning_rates.get(init if init == "normal" else model_type, self.learning_rates["normal"])

    @property
    def deviation(self) -> float:
        """Of fresh weights: BERT's 0.02 suits its width of 768, and stalls a narrow model."""
        return round(0.02 * max(1.0, 768 / self.width) ** 0.6, 3)


SIZES = {
    "tiny": Size(2, 128, 4000, 0.0, {"normal": 2e-3, "bert": 3e-3, "modernbert": 6e-3}),
    "mini": Size(4, 256, 8000, 0.1, {"normal": 1e-3, "modernbert": 3e-3}),
    "small": Size(4, 512, 16000, 0.1, {"normal": 5e-4, "modernbert": 1.5e-3}),
    "base": Size(12, 768, 30522, 0.1, {"normal": 1e-4}),
    "large": Size(24, 1024, 30522, 0.1, {"normal": 1e-4}),
}


def fine_tuning_rate(width: int, task_factor: float) -> float:
    """A narrow model wants a far higher one. From a width of 768 on, it is Trainer's for every task."""
    return 5e-5 if width >= 768 else task_factor * float(f"{5e-5 * (768 / max(width, 64)) ** 1.67:.1e}")
