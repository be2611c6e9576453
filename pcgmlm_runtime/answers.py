"""From logits to the answers that a user gets."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from .arrays import offsets_of, ranges
from .decoding import TagDecoder
from .settings import MULTI_LABEL, REGRESSION


class ScoredLabel(TypedDict):
    label: str
    score: float


class Entity(ScoredLabel):
    text: str
    start: int
    end: int


class Answer(TypedDict, total=False):
    """The answer for one text. Which of these keys it has depends on the task."""

    label: str | None
    score: float | None
    labels: list[ScoredLabel]
    entities: list[Entity]
    vector: list[float]
    scores: dict[str, float]  # of every label, with `all_scores`


def _softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def empty_answer(task: str, all_scores: bool) -> Answer:
    """Return a classifier's answer for a text that is empty."""
    if task == REGRESSION:
        return {"score": None}
    answer = Answer(labels=[]) if task == MULTI_LABEL else Answer(label=None, score=None)
    return {**answer, "scores": {}} if all_scores else answer


def text_answers(logits: np.ndarray, task: str, names: Sequence[str], all_scores: bool) -> list[Answer]:
    """Return a classifier's answers, from logits of shape (texts, labels)."""
    if task == REGRESSION:
        return [{"score": value} for value in logits[:, 0].tolist()]
    answers: list[Answer]
    if task == MULTI_LABEL:
        scores, answers = np.exp(-np.logaddexp(0, -logits)), [{"labels": []} for _ in range(len(logits))]
        for text, label in np.argwhere(logits > 0).tolist():
            answers[text]["labels"].append({"label": names[label], "score": float(scores[text, label])})
    else:
        scores = _softmax(logits)
        best = zip(logits.argmax(-1).tolist(), scores.max(-1).tolist(), strict=True)
        answers = [{"label": names[label], "score": score} for label, score in best]
    if all_scores:
        for answer, row in zip(answers, scores.tolist(), strict=True):
            answer["scores"] = dict(zip(names, row, strict=True))
    return answers


def entity_answers(
    logits: np.ndarray, spans: np.ndarray, offsets: np.ndarray, texts: Sequence[str], decoder: TagDecoder
) -> list[Answer]:
    """Return a tagger's answers. An entity's score is the mean probability of its words' tags.

    Args:
        logits: (words, tags), for the words of all texts.
        spans: (words, 2), each word's start and end in its own text.
        offsets: where each text's words start.
        texts: the texts.
        decoder: of the tagger's tags.
    """
    found: list[list[Entity]] = [[] for _ in texts]
    if len(logits):
        path = decoder(logits, offsets)
        firsts, ends = decoder.items(path, offsets)
        words = ranges(firsts, ends - firsts)
        chances = _softmax(logits[words])[np.arange(len(words)), path[words]].astype(np.float64)
        scores = np.add.reduceat(chances, offsets_of(ends - firsts)[:-1]) / (ends - firsts)
        owners = np.searchsorted(offsets, firsts, "right") - 1
        columns = owners, path[firsts], spans[firsts, 0], spans[ends - 1, 1], scores
        for owner, tag, start, end, score in zip(*(column.tolist() for column in columns), strict=True):
            label, text = decoder.item_labels[tag], texts[owner][start:end]
            found[owner].append({"label": label, "text": text, "start": start, "end": end, "score": score})
    return [{"entities": entities} for entities in found]
