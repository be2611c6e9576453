"""A tag for each word."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForTokenClassification, DataCollatorForTokenClassification, PreTrainedConfig

from ..data.labelled import Example
from ..data.labelled.tags import Chunk, describe_scheme, entities, entity_type, marks_entities, scheme_of, tags_of
from ..data.labelled.words import Span, WordSplitter
from ..data.tokenizing.encoder import TextEncoder
from ..errors import UsageError
from ..masking.recipe import IGNORE
from .base import ExampleEncoder, Forward, Sequences, Task
from .results import Entity, LabelSummary, Prediction, Scores, class_scores, f1_scores, why_no_better_than_majority

_WINDOW = 126  # tokens: taggers learn from sentences, and miss entities far into a sequence of 512
SENTENCE = "sentence"  # in a sequence, the number of its example: a long sentence takes several sequences


def default_splitter(encoder: TextEncoder) -> WordSplitter:
    """A tokenizer that gives each letter a token of its own and ignores spaces, as ESM's does, has no words."""
    joined, spaced = encoder.encode(["MKV", "M K V"])
    return WordSplitter(characters=joined == spaced and len(set(joined)) == 3)


def _encode_words(words: Iterable[str], encoder: TextEncoder) -> dict[str, list[int]]:
    """The tokens of each distinct word. In training and in prediction alike, a word is encoded alone, after a space."""
    distinct = list(dict.fromkeys(words))
    return dict(zip(distinct, encoder.encode([word and f" {word}" for word in distinct]), strict=True))


def _windows(size: int, room: int) -> Iterator[tuple[int, int, Span]]:
    """The start and end of windows that overlap by half, and the tokens that lie deeper in each than in any other."""
    room = room if size <= room else min(room, _WINDOW)
    starts = [*range(0, size - room, max(1, room // 2)), max(0, size - room)] if size else []
    turns = [0, *((left + room + right) // 2 for left, right in pairwise(starts)), size]
    return ((start, start + room, deepest) for start, deepest in zip(starts, pairwise(turns), strict=False))


def _found_entities(text: str, words: list[Span], probabilities: torch.Tensor, names: list[str]) -> Iterator[Entity]:
    """`probabilities` is (words, labels). Where the tags mark no entities, each word is one item."""
    scores, best = probabilities.max(-1)
    tags = [names[i] for i in best.tolist()]
    chunks = entities(tags) if marks_entities(names) else ((tag, i, i + 1) for i, tag in enumerate(tags))
    for label, first, last in chunks:
        start, end, score = words[first][0], words[last - 1][1], float(scores[first:last].mean())
        yield {"label": label, "text": text[start:end], "start": start, "end": end, "score": score}


def _sentence_tags(ids: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> dict[Any, list[str]]:
    """The tags of each sentence's words, by the sentence's number."""
    tags: dict[Any, list[str]] = defaultdict(list)
    for at, (sequence, found, gold) in enumerate(zip(dataset, ids, labels, strict=False)):
        tags[sequence.get(SENTENCE, at)] += [names[i] for i in found[gold != IGNORE]]
    return tags


def _sentence_entities(
    predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]
) -> Iterator[tuple[int, tuple[set[Chunk], ...]]]:
    """Each sentence's number, with its correct, predicted and gold entities."""
    predicted_tags = _sentence_tags(predictions, labels, dataset, names)
    for number, tags in _sentence_tags(labels, labels, dataset, names).items():
        predicted, gold = set(entities(predicted_tags[number])), set(entities(tags))
        yield number, (predicted & gold, predicted, gold)


class TokenClassification(Task):
    name = "token_classification"
    pipeline = "token-classification"
    model_class = AutoModelForTokenClassification
    collator_class = DataCollatorForTokenClassification
    splits_long_texts = True
    learning_rate_factor = 2.0

    def __init__(self, headline_metric: str = "entity_f1") -> None:
        self.headline_metric = headline_metric

    def with_labels(self, names: list[str]) -> Task:
        return self if marks_entities(names) else TokenClassification("accuracy")

    def matches_config(self, config: PreTrainedConfig) -> bool:
        return (config.architectures or [""])[0].endswith("ForTokenClassification")

    def matches_examples(self, examples: Sequence[Example]) -> bool:
        return isinstance(examples[0].text, list)

    def prepare_examples(self, examples: Sequence[Example]) -> None:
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

    def encode(self, examples: Sequence[Example], encoder: ExampleEncoder) -> list[dict[str, Any]]:
        """A word's first token carries its label. A long sentence continues in another sequence."""
        prefix, suffix = encoder.text_encoder.prefix, encoder.text_encoder.suffix
        room = encoder.max_length - len(prefix) - len(suffix)
        tokens = _encode_words((word for example in examples for word in example.text), encoder.text_encoder)
        sequences = []
        for number, example in enumerate(examples):
            ids: list[int] = []
            labels: list[int] = []
            for word, tag in zip(example.text, encoder.label_ids(example), strict=True):
                encoder.skipped["words without any token"] += not tokens[word]
                ids += tokens[word]
                labels += [tag, *[IGNORE] * (len(tokens[word]) - 1)] if tokens[word] else []
            for at in range(0, len(ids), room):
                input_ids = prefix + ids[at : at + room] + suffix
                label_ids = [IGNORE] * len(prefix) + labels[at : at + room] + [IGNORE] * len(suffix)
                sequences.append({"input_ids": input_ids, "labels": label_ids, SENTENCE: number})
        return sequences

    def score(self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]) -> Scores:
        """Where the tags mark entities, their metrics come first, and the table is by entity type."""
        by_word = class_scores(predictions[labels != IGNORE], labels[labels != IGNORE], names)
        if not marks_entities(names):
            return by_word
        sentences = [sides for _, sides in _sentence_entities(predictions, labels, dataset, names)]
        counts = [Counter(kind for sides in sentences for kind, _, _ in sides[side]) for side in range(3)]
        overall = f1_scores(*(count.total() for count in counts))
        table = {kind: f1_scores(*(count[kind] for count in counts)) for kind in sorted(counts[1] | counts[2])}
        return {f"entity_{name}": overall[name] for name in ("precision", "recall", "f1")} | by_word[0], table

    def statistics(
        self, predictions: np.ndarray, labels: np.ndarray, dataset: Sequences, names: list[str]
    ) -> np.ndarray:
        numbers = np.array([sequence[SENTENCE] for sequence in dataset])
        if marks_entities(names):
            rows = np.zeros((numbers[-1] + 1, 3))
            for number, sides in _sentence_entities(predictions, labels, dataset, names):
                rows[number] = list(map(len, sides))
            return rows
        is_word = labels != IGNORE
        counts = ((predictions == labels) & is_word).sum(1), is_word.sum(1)
        return np.column_stack([np.bincount(numbers, count) for count in counts])

    def why_no_better_than_constant(self, predictions: np.ndarray, labels: np.ndarray, names: list[str]) -> str | None:
        """Most words are outside any entity, so a useful tagger of entities may have a lower accuracy than `O` has."""
        predictions, labels = predictions[labels != IGNORE], labels[labels != IGNORE]
        if not marks_entities(names):
            return why_no_better_than_majority(predictions, labels, names)
        is_inside = np.array([entity_type(name) is not None for name in names])
        if len(np.unique(predictions)) == 1 and (predictions != labels).any():
            return f"predicts {names[predictions[0]]!r} for everything"
        is_found = (predictions == labels)[is_inside[labels]]
        return "tags no word of any entity correctly" if len(is_found) and not is_found.any() else None

    def predict(self, examples: Sequence[Example], encoder: ExampleEncoder, forward: Forward) -> list[Prediction]:
        """Words are split and encoded as in training. A word has the tag of its first token."""
        prefix, suffix = encoder.text_encoder.prefix, encoder.text_encoder.suffix
        room = encoder.max_length - len(prefix) - len(suffix)
        texts = [str(example.text) for example in examples]
        spans = [e.word_spans or encoder.splitter.split(text) for e, text in zip(examples, texts, strict=True)]
        words = [[text[start:end] for start, end in each] for text, each in zip(texts, spans, strict=True)]
        tokens = _encode_words((word for each in words for word in each), encoder.text_encoder)
        ids = [[i for word in each for i in tokens[word]] for each in words]
        windows = [list(_windows(len(each), room)) for each in ids]
        sequences = [
            {"input_ids": prefix + each[start:end] + suffix}
            for each, places in zip(ids, windows, strict=True)
            for start, end, _ in places
        ]
        logits = iter(list(forward(sequences)))
        predictions: list[Prediction] = []
        for text, places, its_spans, its_words in zip(texts, windows, spans, words, strict=True):
            parts = [
                window[len(prefix) + first - start : len(prefix) + last - start]
                for (start, _, (first, last)), window in zip(places, islice(logits, len(places)), strict=True)
            ]
            if not parts:
                predictions.append({"entities": []})
                continue
            kept = [span for span, word in zip(its_spans, its_words, strict=True) if tokens[word]]
            firsts = list(accumulate((len(tokens[word]) for word in its_words if tokens[word]), initial=0))[:-1]
            probabilities = torch.cat(parts)[firsts].softmax(-1)
            predictions.append({"entities": list(_found_entities(text, kept, probabilities, encoder.names))})
        return predictions
