"""The order in which a tagger labels raw text. Most sentences hold no entity, or only those that it has met."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from unicodedata import category

import numpy as np
from scipy.sparse import csr_array

from ...data.labelled.examples import Example
from .labels import TeacherLabels

_TEXT_COST = 10  # in words, beside its own
_UNCHOSEN_SHARE = 0.2  # of each round: the next texts as they come, so that the student also meets ordinary ones
_ROUNDS_TO_DOUBLE = 32  # the rounds grow, since each scores the whole pool


def new_rare_tags_first(pool: Sequence[Example], labels: TeacherLabels, chunk: int) -> Iterator[Example]:
    """Yield each text once, in rounds of whole chunks. The labels so far choose each round, so no seed changes it.

    A word is worth its chance of a tag other than the commonest, divided by the number of times that it was labelled.
    For a new word, that chance is the one of its shape: whether it begins and ends with a capital, a digit, and so on.
    """
    teacher, numbers = labels.teacher, defaultdict[str, int](count().__next__)
    rows = [np.array([numbers[word] for word in teacher.as_input(each).text], np.int32) for each in pool]
    lengths = np.array(list(map(len, rows)))
    bags = csr_array((np.ones(lengths.sum(), bool), np.concatenate(rows), np.cumsum([0, *lengths])))
    bags.sum_duplicates()
    shapes = np.unique([category(word[0]) + category(word[-1]) for word in numbers], return_inverse=True)[1]
    tags, left = np.zeros((len(numbers), len(teacher.names)), np.float32), np.arange(len(pool))
    while len(left):
        size, seen = chunk * (1 + (len(pool) - len(left)) // (_ROUNDS_TO_DOUBLE * chunk)), tags.sum(1)
        rare = seen - tags[:, tags.sum(0).argmax()]
        chances = np.bincount(shapes, rare / seen.clip(1)) / np.bincount(shapes, seen > 0).clip(1)
        worth = (bags @ ((rare + chances[shapes]) / (seen + 1) ** 2) / (lengths + _TEXT_COST))[left]
        worth[: int(_UNCHOSEN_SHARE * size)] = np.inf
        best = np.argsort(-worth, kind="stable")[:size]
        chosen, left = left[best], np.delete(left, best)
        yield from (texts := [teacher.as_input(pool[i]) for i in chosen])
        for i, outputs in zip(chosen, labels(texts), strict=True):
            np.add.at(tags, (rows[i], teacher.logits(outputs).argmax(-1).numpy()), 1)
