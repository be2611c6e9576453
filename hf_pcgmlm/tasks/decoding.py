"""The likeliest sequence of tags that a tag scheme allows, by the Viterbi algorithm."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..data.labelled.tags import SCHEMES, describe_scheme, entities, parse_tag


def can_follow(previous: str, tag: str, scheme: str) -> bool:
    """Return whether a scheme allows these two tags in a row. `O` stands for the start and the end of a sentence."""
    (last_mark, last_kind), (mark, kind) = parse_tag(previous), parse_tag(tag)
    if scheme == "IOB1":
        return mark != "B" or kind == last_kind
    first, inner, last, _ = tuple(SCHEMES[scheme])
    if scheme == "BIO":
        return mark != inner or kind == last_kind
    return mark in (inner, last) and kind == last_kind if last_mark in (first, inner) else mark not in (inner, last)


def followed_scheme(sentences: Sequence[Sequence[str]]) -> str | None:
    """Return the scheme whose rules these sentences keep, apart from slips in at most 1% of their entities."""
    if (scheme := describe_scheme(sentences)) is None:
        return None
    pairs = Counter(pair for tags in sentences for pair in pairwise(["O", *tags, "O"]))
    slips = sum(count for pair, count in pairs.items() if not can_follow(*pair, scheme))
    return scheme if 100 * slips <= sum(1 for tags in sentences for _ in entities(tags)) else None


class TagDecoder:
    def __init__(self, names: Sequence[str], scheme: str | None) -> None:
        """Without a scheme, each word gets its own likeliest tag."""
        tags = [*names, "O"]  # the last one stands for the start and the end of a sentence
        self.allowed = (
            np.array([[can_follow(one, other, scheme) for other in tags] for one in tags]) if scheme else None
        )

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        """Return a tag id for each word, from logits of shape (words, tags)."""
        path = logits.argmax(-1)
        if self.allowed is None or not len(path) or self.allowed[np.append(-1, path), np.append(path, -1)].all():
            return path
        penalty = np.where(self.allowed, 0.0, -np.inf)
        best, sources = penalty[-1, :-1] + logits[0], []
        for scores in logits[1:]:
            candidates = best[:, None] + penalty[:-1, :-1]  # (previous tag, tag)
            sources.append(candidates.argmax(0))
            best = candidates.max(0) + scores
        path[-1] = (best + penalty[:-1, -1]).argmax()
        for at in reversed(range(len(sources))):
            path[at] = sources[at][path[at + 1]]
        return path
