"""The presets of `--size`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocab_size: int
    dropout: float
    learning_rates: dict[str, float]  # by `--init`

    @property
    def deviation(self) -> float:
        """Of fresh weights: BERT's 0.02 suits its width of 768, and stalls a narrow model."""
        return round(0.02 * max(1.0, 768 / self.width) ** 0.6, 3)


SIZES = {
    "tiny": Size(2, 128, 4000, 0.0, {"neighbours": 3e-3, "normal": 2e-3}),
    "mini": Size(4, 256, 8000, 0.1, {"neighbours": 1e-3, "normal": 1e-3}),
    "small": Size(4, 512, 16000, 0.1, {"neighbours": 5e-4, "normal": 5e-4}),
    "base": Size(12, 768, 30522, 0.1, {"neighbours": 1e-4, "normal": 1e-4}),
    "large": Size(24, 1024, 30522, 0.1, {"neighbours": 1e-4, "normal": 1e-4}),
}
