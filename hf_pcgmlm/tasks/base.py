"""What a task settles. The values here suit a text with one label; another task replaces those that differ."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import AutoModelForSequenceClassification, DataCollatorWithPadding

from ..data.labelled import Example, label_names
from ..data.reading.documents import ReadCounts
from ..errors import UsageError
from ..masking.recipe import IGNORE

Table = dict[str, dict[str, float]]  # for each label: its precision, recall, F1 and support
Run = Callable[[Sequence[dict[str, Any]]], Iterator[Any]]  # rows to their logits


def stored_labels(config: Any) -> list[str]:
    return [config.id2label[i] for i in range(config.num_labels)]


def figures(right: float, found: float, true: float) -> dict[str, float]:
    shares = {
        "precision": right / max(found, 1),
        "recall": right / max(true, 1),
        "f1": 2 * right / max(found + true, 1),
    }
    return {**{name: float(share) for name, share in shares.items()}, "support": int(true)}


@dataclass(frozen=True)
class ExampleEncoder:
    """What turning examples into rows takes."""

    ids: dict[str, int]  # of the labels, by name
    tokenizer: Any
    length: int
    truncate: bool
    tally: ReadCounts

    def label_ids(self, example: Example) -> list[int]:
        labels = [example.label] if isinstance(example.label, str) else example.label
        if unknown := [name for name in labels if name not in self.ids]:
            raise UsageError(f"{example.where}: the label {unknown[0]!r} never occurs in the training data")
        return [self.ids[name] for name in labels]

    def encode(self, example: Example) -> dict[str, Any]:
        texts = example.text, example.pair
        row = self.tokenizer(*texts, split_special_tokens=True, verbose=False)
        if (size := len(row["input_ids"])) <= self.length:
            return row
        if not self.truncate:
            raise UsageError(
                f"{example.where}: {size} tokens, where a row holds {self.length}; pass --truncate to cut it"
            )
        self.tally.skipped["ends of long texts"] += 1
        return self.tokenizer(*texts, split_special_tokens=True, truncation=True, max_length=self.length)


class Task:
    name = "single_label_classification"
    pipeline = "text-classification"  # the Hub's tag for what comes out
    model_class: Any = AutoModelForSequenceClassification
    collator_class: Any = DataCollatorWithPadding
    fewest_labels = 2
    splits_long_texts = False
    learning_rate_factor = 1.0  # on the default learning rate

    @property
    def problem_type(self) -> str | None:
        """For the model's config."""
        return self.name

    def claims(self, examples: Sequence[Example]) -> bool:
        return True

    def wrote(self, config: Any) -> bool:
        """Is this the config of a model that was trained for this task?"""
        default = "regression" if config.num_labels == 1 else Task.name
        classifies = (config.architectures or [""])[0].endswith("ForSequenceClassification")
        return classifies and (config.problem_type or default) == self.name

    def _suits(self, label: str | list[str]) -> bool:
        return isinstance(label, str)

    def settle(self, examples: Sequence[Example]) -> None:
        """Refuse an example that does not suit the task, and bring the labels to the form that it reads."""
        for example in examples:
            if isinstance(example.text, list):
                raise UsageError(f"{example.where}: {self.name} needs a text")
            if not self._suits(example.label):
                raise UsageError(f"{example.where}: {example.label!r} is no label for {self.name}; see --problem_type")

    def label_names(self, examples: Sequence[Example]) -> list[str]:
        return label_names(examples)

    def keeps_head(self, names: list[str], stored: list[str]) -> bool:
        """Is a trained head of the right shape, with the labels `stored`, of use for these?"""
        return names == stored

    def _target(self, example: Example, maker: ExampleEncoder) -> Any:
        return maker.label_ids(example)[0]

    def rows(self, examples: Sequence[Example], maker: ExampleEncoder) -> list[dict[str, Any]]:
        return [{**maker.encode(example), "labels": self._target(example, maker)} for example in examples]

    def decide(self, logits: Any) -> Any:
        """Logits to predictions, batch by batch, so that evaluation does not keep the logits."""
        return logits.argmax(-1)

    def measure(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        predictions, labels = predictions[labels != IGNORE], labels[labels != IGNORE]
        f1s = [
            2 * ((predictions == c) & (labels == c)).sum() / ((predictions == c).sum() + (labels == c).sum())
            for c in np.union1d(predictions, labels)
        ]
        return {"accuracy": float((predictions == labels).mean()), "macro_f1": float(np.mean(f1s))}

    def _flags(self, values: np.ndarray, count: int) -> np.ndarray:
        """(examples, labels), from predictions or labels."""
        return values[:, None] == np.arange(count)

    def report(
        self, predictions: np.ndarray, labels: np.ndarray, rows: Any, names: list[str]
    ) -> tuple[dict[str, float], Table]:
        """The metrics, and those of each label."""
        found, true = (self._flags(values, len(names)) for values in (predictions, labels))
        counts = zip(names, (found & true).sum(0), found.sum(0), true.sum(0), strict=True)
        return self.measure(predictions, labels), {name: figures(*three) for name, *three in counts if any(three)}

    def _answer(self, logits: Any, names: list[str]) -> dict[str, Any]:
        """`logits` is None for a blank record."""
        if logits is None:
            return {"label": None, "score": None}
        return {"label": names[int(logits.argmax())], "score": float(logits.softmax(-1).max())}

    def answers(
        self, examples: Sequence[Example], maker: ExampleEncoder, run: Run, names: list[str]
    ) -> list[dict[str, Any]]:
        filled = [bool(f"{example.text}{example.pair or ''}".strip()) for example in examples]
        logits = iter(list(run([maker.encode(e) for e, has_text in zip(examples, filled, strict=True) if has_text])))
        return [self._answer(next(logits) if has_text else None, names) for has_text in filled]
