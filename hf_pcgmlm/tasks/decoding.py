"""The likeliest sequence of tags that a tag scheme allows, by the Viterbi algorithm."""

from collections.abc import Sequence

import numpy as np

from ..data.labelled.tags import can_follow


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
        if self.allowed is None or self.allowed[np.append(-1, path), np.append(path, -1)].all():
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
