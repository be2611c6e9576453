"""Any number of labels for each text."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.labelled.examples import Example
from ..data.labelled.labels import has_several_labels, split_labels
from ..data.reading.annotated import FASTTEXT_PREFIX
from .base import Sequences, SequenceTask
from .results import NO_LABEL, f1_scores, label_counts, macro_f1, matched


class MultiLabelClassification(SequenceTask):
    name = "multi_label_classification"
    headline_metric = "macro_f1"
    metric_names = ("exact_match", "accuracy", "micro_f1", "macro_f1")
    min_labels = 1

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return has_several_labels(examples)

    def prepare_examples(self, examples: Sequence[Example], remedy: str = "") -> None:
        super().prepare_examples(examples, remedy)
        for example in examples:
            if isinstance(example.label, str):
                example.label = [name.removeprefix(FASTTEXT_PREFIX) for name in split_labels(example.label)]
        if all(set(e.label) <= {"0", "1"} and len(e.label) == len(examples[0].label) > 1 for e in examples):
            for example in examples:  # the labels are multi-hot vectors
                example.label = [str(place) for place, flag in enumerate(example.label) if flag == "1"]

    def target(self, example: Example, ids: Mapping[str, int]) -> list[int]:
        return sorted({ids[name] for name in example.labels})

    def targets(self, labels: Sequence[int], num_labels: int) -> Tensor:
        """Examples hold the ids of their labels, and only a batch has a place for every label."""
        return torch.zeros(num_labels).index_fill(0, torch.tensor([i for i in labels if i < num_labels]).long(), 1)

    def soft_targets(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def label_of(self, logits: Tensor, names: list[str]) -> list[str]:
        return list(compress(names, logits > 0))

    def summed_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / 2, reduction="sum")

    def log_priors(self, sequences: Sequences, num_labels: int) -> Tensor:
        counts = torch.tensor([i for each in sequences for i in each["labels"]]).long().bincount(minlength=num_labels)
        return ((counts + 1) / (len(sequences) + 2)).logit()

    def outcomes(self, logits: Iterable[Tensor], sequences: Sequences, names: list[str]) -> np.ndarray:
        rows = []
        for number, (each, gold) in enumerate(zip(logits, sequences, strict=True)):
            sides = ({i: i for i in ids} for ids in ((each > 0).nonzero()[:, 0].tolist(), gold["labels"]))
            rows.append(np.array([(number, *pair) for pair in matched(*sides) or [(NO_LABEL, NO_LABEL)]], np.int32))
        return np.concatenate(rows)

    def metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        numbers, pairs = outcomes[:, 0], outcomes[:, 1:]
        exact = 1 - len(np.unique(numbers[pairs[:, 0] != pairs[:, 1]])) / len(np.unique(numbers))
        micro_f1 = f1_scores(*label_counts(pairs).sum(1))["f1"]
        return {"exact_match": exact, "accuracy": exact, "micro_f1": micro_f1, "macro_f1": macro_f1(pairs)}

    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        (correct, predicted, gold), examples = label_counts(outcomes[:, 1:]), len(np.unique(outcomes[:, 0]))
        if (outcomes[:, 1] == outcomes[:, 2]).all():
            return None
        if np.isin(predicted, (0, examples)).all():
            return f"predicts {[names[i] for i in np.flatnonzero(predicted)] or 'no label'} for everything"
        chance = predicted @ gold / examples
        return (
            None
            if correct.sum() > chance
            else f"finds {correct.sum():,} true labels, and guessing would find {chance:,.0f}"
        )
