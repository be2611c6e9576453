"""A tag for each word."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import (
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from pcgmlm_runtime.decoding import TagDecoder
from pcgmlm_runtime.settings import TAG_SCHEME, stored_labels
from pcgmlm_runtime.tags import entities, entity_type, marks_entities, scheme_of

from ..data.chunks import in_chunks
from ..data.tokenizing.encoder import TextEncoder
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..readers.labelled.examples import Example
from ..readers.labelled.tags import describe_scheme, tags_of
from .base import ExampleEncoder, Task, Tokenized
from .scores import (
    LabelSummary,
    ScoresByLabel,
    f1_scores,
    label_counts,
    macro_f1,
    matched,
    scores_by_label,
    why_no_better_than_chance,
)

_ENTITY_METRICS = ("entity_precision", "entity_recall", "entity_f1")
_LEAST_F1 = 0.1  # of a tagger that has learnt something


def _encode_words(examples: Sequence[Example], encoder: TextEncoder) -> dict[str, list[int]]:
    """Return the tokens of each distinct word."""
    distinct = list(dict.fromkeys(word for example in examples for word in example.text))
    return dict(zip(distinct, encoder.encode_words(distinct), strict=True))


def _sequence(ids: list[int], labels: list[int], encoder: ExampleEncoder) -> dict[str, Any]:
    prefix, suffix = encoder.text_encoder.prefix, encoder.text_encoder.suffix
    sequence = {"input_ids": prefix + ids + suffix, "labels": [IGNORE] * len(prefix) + labels + [IGNORE] * len(suffix)}
    return in_chunks(sequence, len(prefix), len(prefix) + len(ids), encoder.max_length)


def _first_tokens(words: Iterable[list[int]], tags: Iterable[int]) -> tuple[list[int], list[int]]:
    """Join the words' token ids, and put each word's tag on its first token."""
    ids, labels = list[int](), list[int]()
    for word, tag in zip(words, tags, strict=True):
        ids += word
        labels += ([tag] if word else []) + [IGNORE] * (len(word) - 1)
    return ids, labels


def word_pieces(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the ids of WordPiece's tokens that continue a word."""
    return {i for token, i in tokenizer.get_vocab().items() if re.match(r"##\w", token)}


def tag_inner_words(sequences: Tokenized, pieces: set[int], names: list[str]) -> None:
    """Also tag, in place, the tokens that transformers' pipeline takes for words: `-` and `Luc` in `Jean-Luc`."""
    inner = [names.index(x if (x := re.sub("^B-", "I-", name)) in names else name) for name in names]
    for sequence in sequences if pieces else ():
        labels, tag = sequence["labels"], IGNORE
        for at, i in enumerate(sequence["input_ids"][:-1]):
            tag = tag if labels[at] == IGNORE else inner[labels[at]]
            labels[at] = tag if labels[at] == IGNORE and i not in pieces else labels[at]


def _entity_types(names: list[str]) -> list[str]:
    return sorted(set(filter(None, map(entity_type, names))))


class TokenClassification(Task):
    name = "token_classification"
    pipeline = "token-classification"
    model_class = AutoModelForTokenClassification
    is_tagger = True

    def __init__(self, names: Sequence[str] = ("B", "O"), scheme: str | None = None) -> None:
        """`names` are a model's tags, and `scheme` the one that its training data followed, where that is known."""
        self.finds_entities, self.decode = marks_entities(names), TagDecoder(names, scheme)
        self.headline_metric = "entity_f1" if self.finds_entities else "accuracy"
        self.metric_names = (*(_ENTITY_METRICS if self.finds_entities else ()), "accuracy", "macro_f1")

    def for_model(self, config: PreTrainedConfig) -> Task:
        return TokenClassification(stored_labels(config), getattr(config, TAG_SCHEME, None))

    def label_of(self, logits: Tensor, names: list[str]) -> list[str]:
        return [names[i] for i in self.decode(logits.numpy())]

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return isinstance(examples[0].text, list)

    def prepare_examples(self, examples: Sequence[Example], remedy: str = "") -> None:
        for e in examples:
            if not isinstance(e.text, list):
                raise UsageError(f"{e.where}: {self.name} needs a list of words, or entities as character spans")
            if isinstance(e.label, str) or len(e.label) != len(e.text):
                raise UsageError(f"{e.where}: {len(e.text)} words need as many labels, got {e.label!r:.200}")

    def align(self, examples: Sequence[Example], names: list[str]) -> list[str]:
        """Tags of another scheme are converted. A tag that the model lacks is added, if it has the entity's type."""
        scheme, given = scheme_of(names), scheme_of({tag for example in examples for tag in example.labels})
        if scheme is None or given is None:
            return names
        for example in examples if given != scheme else ():
            example.label = tags_of(entities(example.labels), len(example.labels), scheme)
        types = set(map(entity_type, names))
        missing = {tag for example in examples for tag in example.labels}.difference(names)
        return names + sorted(tag for tag in missing if entity_type(tag) in types)

    def describe_labels(self, examples: Sequence[Example]) -> LabelSummary:
        if not (scheme := describe_scheme([example.labels for example in examples])):
            return super().describe_labels(examples)
        counts = Counter(kind for example in examples for kind, _, _ in entities(example.labels))
        return {"label_counts": dict(counts.most_common()), "tag_scheme": scheme}

    def describe_example(self, examples: Sequence[Example]) -> dict[str, object]:
        """The first sentence with more than one kind of tag."""
        return super().describe_example([next((e for e in examples if len(set(e.labels)) > 1), examples[0])])

    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder, to_train: bool = False) -> list[dict]:
        """A word's first token carries its label. In training, a long sentence continues in another sequence."""
        room = encoder.max_length - len(encoder.text_encoder.prefix + encoder.text_encoder.suffix)
        tokens = _encode_words(examples, encoder.text_encoder)
        sequences = []
        for example in examples:
            encoder.skipped["words without any token"] += sum(not tokens[word] for word in example.text)
            ids, labels = _first_tokens(map(tokens.__getitem__, example.text), self.target(example, encoder.label_ids))
            size = room if to_train else max(1, len(ids))
            sequences += [_sequence(ids[i : i + size], labels[i : i + size], encoder) for i in range(0, len(ids), size)]
        return sequences

    def outcomes(self, logits: Iterable[Tensor], sequences: Tokenized, names: list[str]) -> np.ndarray:
        """Return a row for each word and for each entity. The second column is 1 for an entity."""
        types, rows = {kind: i for i, kind in enumerate(_entity_types(names))}, list[tuple[Any, ...]]()
        for number, (scores, sequence) in enumerate(zip(logits, sequences, strict=True)):
            labels = np.array(sequence["labels"])
            sides = self.decode(scores.numpy()[labels != IGNORE]).tolist(), labels[labels != IGNORE].tolist()
            rows += [(number, 0, *pair) for pair in zip(*sides, strict=True)]
            if self.finds_entities:
                chunks = ({chunk: types[chunk[0]] for chunk in entities([names[i] for i in ids])} for ids in sides)
                rows += [(number, 1, *pair) for pair in matched(*chunks)]
        return np.array(rows, np.int32)

    def metrics(self, outcomes: np.ndarray) -> dict[str, float]:
        """Accuracy and macro F1 are over words. Where the tags mark entities, the metrics of those come first."""
        words, chunks = (outcomes[outcomes[:, 1] == level, 2:] for level in (0, 1))
        values = [*f1_scores(*label_counts(chunks).sum(1)).values()][:3] if self.finds_entities else []
        return dict(
            zip(self.metric_names, [*values, float((words[:, 0] == words[:, 1]).mean()), macro_f1(words)], strict=True)
        )

    def by_label(self, outcomes: np.ndarray, names: list[str]) -> ScoresByLabel:
        pairs = outcomes[outcomes[:, 1] == self.finds_entities, 2:]
        return scores_by_label(pairs, _entity_types(names) if self.finds_entities else names)

    def why_not_learnt(self, outcomes: np.ndarray, names: list[str]) -> str | None:
        words, chunks = (outcomes[outcomes[:, 1] == level, 2:] for level in (0, 1))
        if not self.finds_entities or (words[:, 0] == words[0, 0]).all():
            return why_no_better_than_chance(words, names)
        found = f1_scores(*label_counts(chunks).sum(1))
        is_poor = found["support"] and found["f1"] < _LEAST_F1
        return f"finds hardly any entity: its entity F1 is {100 * found['f1']:.1f} out of 100" if is_poor else None

    def encode_unlabelled(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict]:
        tokens = _encode_words(examples, encoder.text_encoder)
        return [
            _sequence(*_first_tokens(map(tokens.__getitem__, e.text), range(len(e.text))), encoder) for e in examples
        ]
