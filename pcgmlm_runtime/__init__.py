"""Runs a trained classifier or tagger without torch or transformers.

A text becomes tokens (`tokenizer`, `encoding`, `words`), tokens become logits (`chunks`, `backends`), and logits become
an answer (`answers`, `decoding`). `Predictor` joins the three.

A model's wheel holds a copy of this package under another name, so all imports within it are relative.
"""

from typing import TYPE_CHECKING

from .errors import UsageError

if TYPE_CHECKING:
    from .predictor import Predictor

__all__ = ["Predictor", "UsageError"]


def __getattr__(name: str) -> object:
    """Import `Predictor` when it is first used, so that `pcgmlm --help` does not wait for NumPy."""
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .predictor import Predictor

    return Predictor
