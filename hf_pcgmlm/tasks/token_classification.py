"""A tag for each word."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification, PreTrainedConfig

from ..data.corpus.packing import TextEncoder
from ..data.labelled import Example
from ..errors import UsageError
from ..masking.recipe import IGNORE
from .base import ExampleEncoder, Forward, Sequences, Task
from .entities import entities, marks_entities
from .results import Entity, Prediction, Scores, class_scores, f1_scores

_WINDOW = 126  # tokens: taggers learn from sentences, and miss entities far into a sequence of 512
CONTINUED = "continued"  # marks a sequence that holds more of the previous sequence's sentence


def _sequences(example: Example, words: TextEncoder, encoder: ExampleEncoder) -> Iterator[dict[str, Any]]:
    """A word's first token carries its label. A long sentence continues in another sequence."""
    room = encoder.max_length - len(words.prefix) - len(words.suffix)
    ids: list[int] = []
    labels: list[int] = []
    encoded = words.encode([word and f" {word}" for word in example.text])
    for tokens, tag in zip(encoded, encoder.label_ids(example), strict=True):
        encoder.skipped["words without any token"] += not tokens
        ids += tokens
        labels += [tag, *[IGNORE] * (len(tokens) - 1)] if tokens else []
    for at in range(0, len(ids), room):
        yield {
            "input_ids": words.prefix + ids[at : at + room] + words.suffix,
            "labels": [IGNORE] * len(words.prefix) + labels[at : at + room] + [IGNORE] * len(words.suffix),
            **({CONTINUED: True} if at else {}),
        }


def _probabilities(ids: list[int], words: TextEncoder, max_length: int, forward: Forward) -> torch.Tensor:
    """(tokens, labels). A long text is read in windows that overlap by half; a token takes the one it is deepest in."""
    room = max_length - len(words.prefix) - len(words.suffix)
    room = room if len(ids) <= room else min(room, _WINDOW)
    starts = [*range(0, len(ids) - room, max(1, room // 2)), max(0, len(ids) - room)]
    windows = [{"input_ids": words.prefix + ids[start : start + room] + words.suffix} for start in starts]
    turns = [0, *((left + room + right) // 2 for left, right in pairwise(starts)), len(ids)]
    shifts = (len(words.prefix) - start for start in starts)
    parts = zip(list(forward(windows)), shifts, pairwise(turns), strict=True)
    return torch.cat([logits[first + shift : last + shift] for logits, shift, (first, last) in parts]).softmax(-1)


def _find_entities(text: str, words: TextEncoder, encoder: ExampleEncoder, forward: Forward) -> Iterator[Entity]:
    """A word's tag is that of its first token."""
    if words.backend is None:
        raise UsageError("offsets need a tokenizer of the tokenizers library, and this model's is written in Python")
    encoding = words.backend.encode(text, add_special_tokens=False)
    if not text.strip() or not (ids := encoding.ids):
        return
    word_ids, offsets = encoding.word_ids, encoding.offsets
    firsts = [at for at in range(len(ids)) if not at or word_ids[at] != word_ids[at - 1]]
    scores, best = _probabilities(ids, words, encoder.max_length, forward)[firsts].max(-1)
    tags, bounds = [encoder.names[i] for i in best.tolist()], [*firsts, len(ids)]
    spans = entities(tags) if marks_entities(encoder.names) else ((tag, i, i + 1) for i, tag in enumerate(tags))
    for label, first, last in spans:
        start, end = offsets[bounds[first]][0], offsets[bounds[last] - 1][1]
        if shown := text[start:end].lstrip():  # a byte-level token starts with its space
            score = float(scores[first:last].mean())
            yield {"label": label, "text": shown, "start": end - len(shown), "end": end, "score": score}


class TokenClassification(Task):
    name = "token_classification"
    pipeline = "token-classification"
    model_class = AutoModelForTokenClassification
    collator_class = DataCollatorForTokenClassification
    splits_long_texts = True
    learning_rate_factor = 2.0

    def matches_config(self, config: PreTrainedConfig) -> bool:
        return (config.architectures or [""])[0].endswith("ForTokenClassification")

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return isinstance(examples[0].text, list)

    def prepare_examples(self, examples: Sequence[Example]) -> None:
        for e in examples:
            if not isinstance(e.text, list):
                raise UsageError(f"{e.where}: {self.name} needs a list of words")
            if isinstance(e.label, str) or len(e.label) != len(e.text):
                raise UsageError(f"{e.where}: {len(e.text)} words need as many labels, got {e.label!r}")

    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict[str, Any]]:
        words = TextEncoder(encoder.tokenizer)
        return [sequence for example in examples for sequence in _sequences(example, words, encoder)]

    def score(self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> Scores:
        """Where the tags mark entities, their metrics come first, and the table is by entity type."""
        by_word = class_scores(predictions[labels != IGNORE], labels[labels != IGNORE], names)
        if not marks_entities(names):
            return by_word
        sides = []
        for side in (predictions, labels):
            tags = []  # of all sentences, with an O between them
            for sequence, ids, gold in zip(dataset, side, labels, strict=True):
                tags += ["O"] * (CONTINUED not in sequence) + [names[i] for i in ids[gold != IGNORE]]
            sides.append(set(entities(tags)))
        counts = [Counter(kind for kind, _, _ in some) for some in (sides[0] & sides[1], *sides)]
        overall = f1_scores(*(count.total() for count in counts))
        table = {kind: f1_scores(*(count[kind] for count in counts)) for kind in sorted(counts[1] | counts[2])}
        return {f"entity_{name}": overall[name] for name in ("precision", "recall", "f1")} | by_word[0], table

    def predict(self, examples: Sequence[Example], encoder: ExampleEncoder, forward: Forward) -> list[Prediction]:
        words = TextEncoder(encoder.tokenizer)
        return [{"entities": list(_find_entities(str(e.text), words, encoder, forward))} for e in examples]
