"""Word boundaries between tokens, from the UTF-8 bytes that the tokens spell."""

from functools import cache

import numpy as np
import regex
from numpy import ndarray

from pcgmlm_runtime.words import UNSPACED

from ..utils.jit import compiled_leaf, leaf

OTHER, LETTER, MARK, SPACE = range(4)  # classes of character
SPLIT, EDGE, INSIDE, BARE_SPACE = range(4, 8)  # what else a token may start or end with; see `Spelling`
_PLANES_WITH_LETTERS = 0x20000  # beyond them lie ideographs and private use


@cache
def _character_classes() -> ndarray:
    everything = np.arange(_PLANES_WITH_LETTERS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    classes = np.full(_PLANES_WITH_LETTERS, OTHER, np.uint8)
    for pattern, kind in ((r"\p{L}\p{N}", LETTER), (UNSPACED, OTHER), (r"\p{M}\u200c\u200d", MARK), (r"\s", SPACE)):
        for match in regex.finditer(f"[{pattern}]+", everything):
            classes[match.start() : match.end()] = kind
    return classes


@leaf
def _class_at(row: ndarray, t: int, at: int, spelling: ndarray, offsets: ndarray, classes: ndarray) -> int:
    """The class of the character with a byte at `spelling[at]`, in token `t`. It may reach into other tokens."""
    while spelling[at] & 0xC0 == 0x80:
        at -= 1
        if at < offsets[row[t]]:
            t -= 1
            if t < 0 or offsets[row[t]] == offsets[row[t] + 1]:
                return SPLIT
            at = offsets[row[t] + 1] - 1
    code = np.int64(spelling[at])
    if code >= 0x80:
        more = 1 if code < 0xE0 else 2 if code < 0xF0 else 3
        code &= 0x3F >> more
        for _ in range(more):
            at += 1
            if at == offsets[row[t] + 1]:
                t += 1
                if t == len(row) or offsets[row[t]] == offsets[row[t] + 1]:
                    return SPLIT
                at = offsets[row[t]]
            code = (code << 6) | (spelling[at] & 0x3F)
    return classes[code] if code < len(classes) else OTHER


def _continues(before: int, after: int) -> bool:
    if EDGE in (before, after):
        return False
    if after == INSIDE:
        return True
    if before in (SPACE, BARE_SPACE):
        return before == BARE_SPACE and after != SPACE
    return after == MARK or (after == LETTER and before in (LETTER, MARK))


_RULE = np.array([[_continues(before, after) for after in range(8)] for before in range(8)])


@compiled_leaf
def _find_ends(rows: ndarray, spelling: ndarray, offsets: ndarray, classes: ndarray, ends: ndarray) -> None:
    for i in range(len(rows)):
        start, end = offsets[i], offsets[i + 1]
        if start < end:
            first = spelling[start]
            head = _class_at(rows[i], 0, start, spelling, offsets, classes)
            tail = _class_at(rows[i], 0, end - 1, spelling, offsets, classes)
            ends[i, 0] = EDGE if first == 0x20 else INSIDE if first & 0xC0 == 0x80 else head
            ends[i, 1] = BARE_SPACE if first == 0x20 and end - start == 1 else tail


@compiled_leaf
def _find_continuing(
    ids: ndarray, ends: ndarray, spelling: ndarray, offsets: ndarray, classes: ndarray, out: ndarray
) -> None:
    for number in range(len(ids)):
        row = ids[number]
        for t in range(1, len(row)):
            before, after = np.int64(ends[row[t - 1], 1]), np.int64(ends[row[t], 0])
            if before == SPLIT:
                before = _class_at(row, t - 1, offsets[row[t - 1] + 1] - 1, spelling, offsets, classes)
            if after == SPLIT:
                after = _class_at(row, t, offsets[row[t]], spelling, offsets, classes)
            out[number, t] = _RULE[before, after]


class Spelling:
    """The bytes of every token, for tokenizers that keep spaces in their tokens.

    `ends` holds the class of each token's first and last character, or: `SPLIT` where that character needs a
    neighbour's bytes, `EDGE` for a leading space or an empty token, `INSIDE` for a start in mid-character.
    """

    def __init__(self, tokens: list[bytes]) -> None:
        spelling, offsets = np.frombuffer(b"".join(tokens), np.uint8).copy(), np.cumsum([0, *map(len, tokens)])
        self.tables = spelling, offsets, _character_classes()
        self.ends = np.full((len(tokens), 2), EDGE, np.uint8)
        _find_ends(np.arange(len(tokens))[:, None], *self.tables, self.ends)

    def continues(self, ids: ndarray) -> ndarray:
        """Where a token belongs to the word before it. The (B, T) ids must lie within the vocabulary."""
        flags = np.zeros(ids.shape, bool)
        _find_continuing(ids, self.ends, *self.tables, flags)
        return flags
