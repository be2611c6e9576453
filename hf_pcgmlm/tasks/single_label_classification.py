"""One label for each text."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.labelled.examples import Example
from .base import Sequences, SequenceTask
from .results import macro_f1, why_no_better_than_chance


class SingleLabelClassification(SequenceTask):
    name = "single_label_classification"
    headline_metric = "macro_f1"
    metric_names = ("accuracy", "macro_f1")

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return True

    def _accepts(self, label: str | list[str]) -> bool:
        return isinstance(label, str)

    def target(self, example: Example, ids: Mapping[str, int]) -> int:
        return ids[example.labels[0]]

    def log_priors(self, sequences: Sequences, num_labels: int) -> Tensor:
        counts = (
            torch.tensor([sequence["labels"] for sequence in sequences]).bincount(minlength=num_labels).clamp(min=1)
        )
        return (counts / counts.max()).log()

    def outcomes(self, logits: Iterable[Tensor], sequences: Sequences, names: list[str]) -> np.ndarray:
        pairs = zip(logits, sequences, strict=True)
        return np.array([(number, int(each.argmax()), gold["labels"]) for number, (each, gold) in enumerate(pairs)])

    def metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        return {"accuracy": float((outcomes[:, 1] == outcomes[:, 2]).mean()), "macro_f1": macro_f1(outcomes[:, 1:])}

    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        return why_no_better_than_chance(outcomes[:, 1:], names)
