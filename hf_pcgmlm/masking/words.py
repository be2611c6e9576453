"""Word boundaries between tokens, from the UTF-8 bytes that the tokens spell."""

from functools import cache

import numpy as np
import regex

from ..jit import compiled_leaf, leaf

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


@leaf
def _class_at(row: np.ndarray, t: int, at: int, spelling: np.ndarray, offsets: np.ndarray, classes: np.ndarray) -> int:
    """Of the character that has a byte at `spelling[at]`, in token `t`. Its other bytes may be in other tokens."""
    while spelling[at] & 0xC0 == 0x80:
        at -= 1
        if at < offsets[row[t]]:
            t -= 1
            if t < 0 or offsets[row[t]] == offsets[row[t] + 1]:
                return OTHER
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
                    return OTHER
                at = offsets[row[t]]
            code = (code << 6) | (spelling[at] & 0x3F)
    return classes[code] if code < len(classes) else OTHER


@compiled_leaf
def _find_continuing(
    ids: np.ndarray, spaced: np.ndarray, spelling: np.ndarray, offsets: np.ndarray, classes: np.ndarray, out: np.ndarray
) -> None:
    for number in range(len(ids)):
        row = ids[number]
        for t in range(1, len(row)):
            if spaced[row[t]]:
                continue
            at, start, end = offsets[row[t]], offsets[row[t - 1]], offsets[row[t - 1] + 1]
            if start == end:
                continue
            if spelling[at] & 0xC0 == 0x80:  # inside a character
                out[number, t] = True
                continue
            before = _class_at(row, t - 1, end - 1, spelling, offsets, classes)
            after = _class_at(row, t, at, spelling, offsets, classes)
            if before == SPACE:  # a token that is one bare space opens the next word
                out[number, t] = after != SPACE and end - start == 1 and spelling[start] == 0x20
            else:
                out[number, t] = after == MARK or (after == LETTER and before != OTHER)


class Spelling:
    """The bytes of every token, for tokenizers that keep spaces in their tokens."""

    def __init__(self, tokens: list[bytes]) -> None:
        self.bytes = np.frombuffer(b"".join(tokens), np.uint8).copy()
        self.offsets = np.cumsum([0, *map(len, tokens)], dtype=np.int32)
        self.spaced = np.array([token[:1] in (b" ", b"") for token in tokens])  # these always start a word

    def continues(self, ids: np.ndarray) -> np.ndarray:
        """Where a token belongs to the word before it. The (B, T) ids must lie within the vocabulary."""
        flags = np.zeros(ids.shape, bool)
        _find_continuing(ids, self.spaced, self.bytes, self.offsets, _character_classes(), flags)
        return flags
