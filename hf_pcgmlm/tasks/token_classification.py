"""A tag for each word."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification

from ..data.corpus.packing import TextEncoder
from ..data.labelled import Example
from ..errors import UsageError
from ..masking.recipe import IGNORE
from .base import ExampleEncoder, Run, Table, Task, figures
from .entities import entities, marks_entities

_WINDOW = 126  # tokens: taggers learn from sentences, and miss entities far into a row of 512
GOES_ON = "goes_on"  # marks a row that holds more of the sentence of the row before


def _rows(example: Example, encoder: TextEncoder, maker: ExampleEncoder) -> Iterator[dict[str, Any]]:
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
            **({GOES_ON: True} if at else {}),
        }


def _chances(ids: list[int], encoder: TextEncoder, length: int, run: Run) -> torch.Tensor:
    """(tokens, labels). A long text is read in rows that overlap by half; a token takes the one it is deepest in."""
    room = length - len(encoder.prefix) - len(encoder.suffix)
    room = room if len(ids) <= room else min(room, _WINDOW)
    starts = [*range(0, len(ids) - room, max(1, room // 2)), max(0, len(ids) - room)]
    rows = [{"input_ids": encoder.prefix + ids[start : start + room] + encoder.suffix} for start in starts]
    turns = [0, *((left + room + right) // 2 for left, right in pairwise(starts)), len(ids)]
    shifts = (len(encoder.prefix) - start for start in starts)
    parts = zip(list(run(rows)), shifts, pairwise(turns), strict=True)
    return torch.cat([logits[first + shift : last + shift] for logits, shift, (first, last) in parts]).softmax(-1)


def _found_in(text: str, encoder: TextEncoder, length: int, run: Run, names: list[str]) -> list[dict[str, Any]]:
    """A word's tag is that of its first piece."""
    assert encoder.backend is not None
    encoding = encoder.backend.encode(text, add_special_tokens=False)
    if not text.strip() or not (ids := encoding.ids):
        return []
    words, offsets = encoding.word_ids, encoding.offsets
    firsts = [at for at in range(len(ids)) if not at or words[at] != words[at - 1]]
    scores, best = _chances(ids, encoder, length, run)[firsts].max(-1)
    tags, bounds, found = [names[i] for i in best.tolist()], [*firsts, len(ids)], []
    for label, first, last in entities(tags) if marks_entities(names) else ((t, i, i + 1) for i, t in enumerate(tags)):
        start, end = offsets[bounds[first]][0], offsets[bounds[last] - 1][1]
        if shown := text[start:end].lstrip():  # a byte-level token starts with its blank
            place = {"start": end - len(shown), "end": end}
            found.append({"label": label, "text": shown, **place, "score": float(scores[first:last].mean())})
    return found


class Tagging(Task):
    name = "token_classification"
    pipeline = "token-classification"
    model_class = AutoModelForTokenClassification
    collator_class = DataCollatorForTokenClassification
    problem_type = None
    splits_long_texts = True
    learning_rate_factor = 2.0

    def wrote(self, config: Any) -> bool:
        return (config.architectures or [""])[0].endswith("ForTokenClassification")

    def claims(self, examples: Sequence[Example]) -> bool:
        return isinstance(examples[0].text, list)

    def settle(self, examples: Sequence[Example]) -> None:
        for e in examples:
            if not isinstance(e.text, list):
                raise UsageError(f"{e.where}: {self.name} needs a list of words")
            if isinstance(e.label, str) or len(e.label) != len(e.text):
                raise UsageError(f"{e.where}: {len(e.text)} words need as many labels, got {e.label!r}")

    def rows(self, examples: Sequence[Example], maker: ExampleEncoder) -> list[dict[str, Any]]:
        encoder = TextEncoder(maker.tokenizer)
        return [row for example in examples for row in _rows(example, encoder, maker)]

    def report(
        self, predictions: np.ndarray, labels: np.ndarray, rows: Any, names: list[str]
    ) -> tuple[dict[str, float], Table]:
        """Where the tags mark entities, those are scored first, and the table is by their type."""
        by_word = super().report(predictions[labels != IGNORE], labels[labels != IGNORE], rows, names)
        if not marks_entities(names):
            return by_word
        sides: list[set[Any]] = []
        for side in (predictions, labels):
            tags = []  # of all sentences, with an O between them
            for row, values, told in zip(rows, side, labels, strict=True):
                tags += ["O"] * (GOES_ON not in row) + [names[i] for i in values[told != IGNORE]]
            sides.append(set(entities(tags)))
        counts = [Counter(kind for kind, _, _ in some) for some in (sides[0] & sides[1], *sides)]
        overall = figures(*(count.total() for count in counts))
        table = {kind: figures(*(count[kind] for count in counts)) for kind in sorted(counts[1] | counts[2])}
        return {f"entity_{name}": overall[name] for name in ("precision", "recall", "f1")} | by_word[0], table

    def answers(
        self, examples: Sequence[Example], maker: ExampleEncoder, run: Run, names: list[str]
    ) -> list[dict[str, Any]]:
        if (encoder := TextEncoder(maker.tokenizer)).backend is None:
            raise UsageError(
                "offsets need a tokenizer of the tokenizers library, and this model's is written in Python"
            )
        return [{"entities": _found_in(str(example.text), encoder, maker.length, run, names)} for example in examples]


TASK = Tagging()
