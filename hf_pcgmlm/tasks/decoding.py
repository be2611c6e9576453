"""The likeliest sequence of tags that a tag scheme allows, by the Viterbi algorithm."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..data.labelled.tags import SCHEMES, describe_scheme, entities, parse_tag, scheme_of

_IMPOSSIBLE = 20.0  # nats below the least likely tag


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


def _tag_of_part(tag: str, is_first: bool, is_last: bool, scheme: str) -> str:
    """Return the tag of one part of a word that has this tag: `I-PER` for the second part of a `B-PER`."""
    (mark, kind), (first, inner, last, only) = parse_tag(tag), tuple(SCHEMES[scheme])
    if kind is None:
        return tag
    begins, ends = is_first and mark in (first, only), is_last and mark in (last, only)
    return ((inner, last), (first, only))[begins][ends] + tag[1:]


def spread_over_parts(outputs: np.ndarray, sizes: Sequence[int], names: Sequence[str]) -> np.ndarray:
    """Turn each word's logits into those of its `sizes` parts, so that the parts make up the same entities.

    Any columns after the logits are repeated as they are.
    """
    spread, scheme = np.repeat(outputs, sizes, axis=0), scheme_of(names)
    if scheme is None:
        return spread
    places = np.arange(len(spread)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    is_first, is_last = places == 0, places == np.repeat(sizes, sizes) - 1
    ids = {name: i for i, name in enumerate(names)}
    for first, last in ((True, False), (False, False), (False, True)):
        rows = (is_first == first) & (is_last == last)
        logits = spread[rows, : len(names)]
        moved = np.broadcast_to(logits.min(-1, keepdims=True) - _IMPOSSIBLE, logits.shape).copy()
        for old, name in enumerate(names):
            new = ids.get(_tag_of_part(name, first, last, scheme), old)
            moved[:, new] = np.logaddexp(moved[:, new], logits[:, old])
        spread[rows, : len(names)] = moved
    return spread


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
