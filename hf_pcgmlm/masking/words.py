"""Word boundaries between tokens, from the UTF-8 bytes that the tokens spell."""

from functools import cache

import numpy as np
import regex

from ..jit import compiled, helper

OTHER, LETTER, MARK, SPACE = range(4)
# Scripts written without spaces: a run of their letters is a clause, so each token is a unit by itself.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_PLANES_WITH_LETTERS = 0x20000  # beyond them lie ideographs and private use


@cache
def _character_classes() -> np.ndarray:
    everything = np.arange(_PLANES_WITH_LETTERS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    classes = np.full(_PLANES_WITH_LETTERS, OTHER, np.uint8)
    for pattern, kind in ((r"\p{L}\p{N}", LETTER), (UNSPACED, OTHER), (r"\p{M}\u200c\u200d", MARK), (r"\s", SPACE)):
        for match in regex.finditer(f"[{pattern}]+", everything):
            classes[match.start() : match.end()] = kind
    return classes


@helper
def _class_at(text: np.ndarray, at: int, end: int, classes: np.ndarray) -> int:
    code = np.int64(text[at])
    if code >= 0x80:
        more = 1 if code < 0xE0 else 2 if code < 0xF0 else 3
        if code < 0xC0 or at + more >= end:
            return OTHER
        code &= 0x3F >> more
        for k in range(1, more + 1):
            code = (code << 6) | (text[at + k] & 0x3F)
    return classes[code] if code < len(classes) else OTHER


@compiled
def _continues(ids: np.ndarray, spelling: np.ndarray, offsets: np.ndarray, classes: np.ndarray) -> np.ndarray:
    rows, width = ids.shape
    continues = np.zeros((rows, width), np.bool_)
    bounds = np.zeros(width + 1, np.int64)
    for row in range(rows):
        for t in range(width):
            bounds[t + 1] = bounds[t] + offsets[ids[row, t] + 1] - offsets[ids[row, t]]
        end = bounds[width]
        text = np.empty(end, np.uint8)
        for t in range(width):
            shift = offsets[ids[row, t]] - bounds[t]
            for i in range(bounds[t], bounds[t + 1]):
                text[i] = spelling[i + shift]
        for t in range(1, width):
            at = bounds[t]
            if at == bounds[t - 1] or at == bounds[t + 1] or text[at] == 0x20:
                continue
            if text[at] & 0xC0 == 0x80:  # inside a character
                continues[row, t] = True
                continue
            back = at - 1
            while back > 0 and text[back] & 0xC0 == 0x80:
                back -= 1
            before, after = _class_at(text, back, end, classes), _class_at(text, at, end, classes)
            if before == SPACE:  # a token that is one bare space opens the next word
                continues[row, t] = after != SPACE and at - bounds[t - 1] == 1 and text[back] == 0x20
            else:
                continues[row, t] = after == MARK or (after == LETTER and before != OTHER)
    return continues


class Spelling:
    """The bytes of every token, for tokenizers that keep spaces in their tokens."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.bytes = np.frombuffer(b"".join(tokens), np.uint8).copy()
        self.offsets = np.cumsum([0, *map(len, tokens)])

    def continues(self, ids: np.ndarray) -> np.ndarray:
        """Where a token belongs to the word before it. The (B, T) ids must lie within the vocabulary."""
        return _continues(ids, self.bytes, self.offsets, _character_classes())
