"""From each word's logits to its tag and to the entities, for many texts at once."""

from collections.abc import Sequence

import numpy as np

from .arrays import offsets_of, ranges
from .tags import can_follow, continues, marks_entities, parse_tag, scheme_of, tag_of_part

_IMPOSSIBLE = 20.0  # nats below the least likely tag
_MOST_CANDIDATES = 1 << 18  # the (text, previous tag, tag) scores in one step of the Viterbi algorithm


class TagDecoder:
    """Finds the likeliest sequence of tags that a scheme allows. Without a scheme, each word gets its likeliest tag.

    The words of all texts stand in one array, and `offsets` says where each text's start.
    """

    def __init__(self, names: Sequence[str], scheme: str | None) -> None:
        self.finds_entities = marks_entities(names)
        tags = [*map(parse_tag, names), parse_tag("O")]  # the last one stands for the start and the end of a text
        self._allowed = np.array([[can_follow(a, b, scheme) for b in tags] for a in tags]) if scheme else None
        if self.finds_entities:
            self._continues = np.array([[continues(a, b) for b in tags[:-1]] for a in tags[:-1]])
            self._is_entity = np.array([kind is not None for _, kind in tags[:-1]])
        self.item_labels = [str(kind) for _, kind in tags[:-1]] if self.finds_entities else list(names)

    def __call__(self, logits: np.ndarray, offsets: np.ndarray | None = None) -> np.ndarray:
        """Return a tag id for each word, from logits of shape (words, tags). By default they are of one text."""
        path = logits.argmax(-1)
        if self._allowed is None or not len(path):
            return path
        offsets = np.array([0, len(path)]) if offsets is None else np.unique(offsets)  # which drops empty texts
        starts, lengths = offsets[:-1], offsets[1:] - offsets[:-1]
        previous = np.empty_like(path)
        previous[1:], previous[starts] = path[:-1], -1
        is_legal = np.logical_and.reduceat(self._allowed[previous, path], starts)
        illegal = np.flatnonzero(~(is_legal & self._allowed[path[offsets[1:] - 1], -1]))
        illegal, count = illegal[np.argsort(-lengths[illegal])], max(1, _MOST_CANDIDATES // self._allowed.size)
        for first in range(0, len(illegal), count):
            texts = illegal[first : first + count]
            _viterbi(logits, starts[texts], lengths[texts], np.where(self._allowed, 0.0, -np.inf), path)
        return path

    def items(self, path: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each entity's first word, and the word after its last. Where the tags mark none, each word is one."""
        if not (self.finds_entities and len(path)):
            return np.arange(len(path)), np.arange(len(path)) + 1
        is_boundary = np.ones(len(path) + 1, bool)
        is_boundary[1:-1] = ~self._continues[path[:-1], path[1:]]
        is_boundary[offsets] = True
        boundaries = np.flatnonzero(is_boundary)
        is_entity = self._is_entity[path[boundaries[:-1]]]
        return boundaries[:-1][is_entity], boundaries[1:][is_entity]


def _viterbi(
    logits: np.ndarray, starts: np.ndarray, lengths: np.ndarray, penalty: np.ndarray, path: np.ndarray
) -> None:
    """Write the best legal tags of these texts into `path`. They come longest first, and all advance word by word."""
    active = np.searchsorted(-lengths, -np.arange(lengths[0]))  # how many of the texts have a word at each position
    rows = offsets_of(active)
    words = starts[ranges(np.zeros_like(active), active)] + np.arange(lengths[0]).repeat(active)  # position by position
    sources = np.zeros((len(words), logits.shape[1]), np.min_scalar_type(logits.shape[1]))
    best, transitions = penalty[-1, :-1] + logits[starts], np.ascontiguousarray(penalty[:-1, :-1].T)
    for position in range(1, lengths[0]):
        step, count = slice(rows[position], rows[position + 1]), active[position]
        candidates = best[:count, None, :] + transitions  # (text, tag, previous tag)
        sources[step] = candidates.argmax(2)
        best[:count] = candidates.max(2) + logits[words[step]]
    tags, texts = (best + penalty[:-1, -1]).argmax(1), np.arange(len(starts))
    for position in reversed(range(lengths[0])):
        step, count = slice(rows[position], rows[position + 1]), active[position]
        path[words[step]] = tags[:count]
        tags[:count] = sources[step][texts[:count], tags[:count]]


def spread_over_parts(outputs: np.ndarray, sizes: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Turn each word's logits into those of its `sizes` parts, so that the parts make up the same entities.

    Any columns after the logits are repeated as they are.
    """
    spread, scheme = np.repeat(outputs, sizes, axis=0), scheme_of(names)
    if scheme is None:
        return spread
    places = ranges(np.zeros_like(sizes), sizes)
    is_first, is_last = places == 0, places == np.repeat(sizes, sizes) - 1
    ids = {name: i for i, name in enumerate(names)}
    for first, last in ((True, False), (False, False), (False, True)):
        rows = (is_first == first) & (is_last == last)
        logits = spread[rows, : len(names)]
        moved = np.broadcast_to(logits.min(-1, keepdims=True) - _IMPOSSIBLE, logits.shape).copy()
        for old, name in enumerate(names):
            new = ids.get(tag_of_part(name, first, last, scheme), old)
            moved[:, new] = np.maximum(moved[:, new], logits[:, old])
        spread[rows, : len(names)] = moved
    return spread
