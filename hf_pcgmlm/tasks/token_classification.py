"""A tag for each word."""

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification

from ..data.labelled import Example
from ..data.packing import TextEncoder
from ..masking.recipe import IGNORE
from .base import RowMaker, Task


def _rows(example: Example, encoder: TextEncoder, maker: RowMaker) -> Iterator[dict[str, Any]]:
    """A word's first piece carries its label. A long sentence goes on in another row."""
    room = maker.length - len(encoder.prefix) - len(encoder.suffix)
    ids: list[int] = []
    labels: list[int] = []
    for pieces, tag in zip(
        encoder.encode([word and f" {word}" for word in example.text]), maker.label_ids(example), strict=True
    ):
        maker.tally.skipped["words without any token"] += not pieces
        ids += pieces
        labels += [tag, *[IGNORE] * (len(pieces) - 1)] if pieces else []
    for at in range(0, len(ids), room):
        yield {
            "input_ids": encoder.prefix + ids[at : at + room] + encoder.suffix,
            "labels": [IGNORE] * len(encoder.prefix) + labels[at : at + room] + [IGNORE] * len(encoder.suffix),
        }


class Tagging(Task):
    name = "token_classification"
    pipeline = "token-classification"
    model_class = AutoModelForTokenClassification
    collator_class = DataCollatorForTokenClassification
    problem_type = None

    def claims(self, examples: Sequence[Example]) -> bool:
        return isinstance(examples[0].text, list)

    def settle(self, examples: Sequence[Example]) -> None:
        for e in examples:
            if not isinstance(e.text, list):
                raise ValueError(f"{e.where}: {self.name} needs a list of words")
            if isinstance(e.label, str) or len(e.label) != len(e.text):
                raise ValueError(f"{e.where}: {len(e.text)} words need as many labels, got {e.label!r}")

    def rows(self, examples: Sequence[Example], maker: RowMaker) -> list[dict[str, Any]]:
        encoder = TextEncoder(maker.tokenizer)
        return [row for example in examples for row in _rows(example, encoder, maker)]


TASK = Tagging()
