"""PCG-XSH-RR 64/32 (O'Neill, 2014), and the hash that gives each sequence a generator of its own.

Compiled code holds a generator as a uint64 array `[state, inc]`.
"""

import math
import operator
from typing import Protocol

import numpy as np
from numba.extending import overload

from .errors import UsageError
from .utils.jit import LEAF, compiled, compiled_leaf, leaf

U64 = np.uint64
GOLDEN = 0x9E3779B97F4A7C15
DEFAULT_SEQ = 54
SUBSTREAMS = {"init": 1, "dropout": 2, "shuffle": 3, "sample": 4}


class RandomSource(Protocol):
    """All that masking asks of a source of randomness."""

    def uniform(self) -> float: ...

    def below(self, n: int) -> int: ...


@compiled_leaf
def _step(words: np.ndarray) -> int:
    old = words[0]
    words[0] = old * U64(6364136223846793005) + words[1]
    bits = (((old >> U64(18)) ^ old) >> U64(27)) & U64(0xFFFFFFFF)
    return int(np.int64(((bits | (bits << U64(32))) >> (old >> U64(59))) & U64(0xFFFFFFFF)))  # rotates right


@compiled
def reseed(words: np.ndarray, seed: np.uint64, seq: np.uint64) -> None:
    words[0] = 0
    words[1] = (seq << U64(1)) | U64(1)
    _step(words)
    words[0] += seed
    _step(words)


@compiled_leaf
def _uniform(words: np.ndarray) -> float:
    high = _step(words) >> 5
    low = _step(words) >> 6
    return ((high << 26) + low) / 9007199254740992.0


@compiled_leaf
def _below(words: np.ndarray, n: int) -> int:
    while True:
        r = _step(words)
        if r >= n or r >= (4294967296 - n) % n:  # the threshold is under n, so it rarely needs computing
            return int(np.int64(np.uint32(r) % np.uint32(n))) if r >= n else r


@compiled_leaf
def _chance(words: np.ndarray, p: float) -> bool:
    """The first of a uniform's two steps nearly always settles it; the second's output is then not worked out."""
    high, bound = _step(words) >> 5, p * 134217728.0
    if high != int(bound):
        _step(words)
        return high < int(bound)
    return (high << 26) + (_step(words) >> 6) < bound * 67108864.0


def chance(rng: RandomSource, p: float) -> bool:
    """The same as `uniform(rng) < p`, and faster in compiled code."""
    return rng.uniform() < p


def uniform(rng: RandomSource) -> float:
    """Draw from a `RandomSource` in Python, or from a state array in compiled code."""
    return rng.uniform()


def below(rng: RandomSource, n: int) -> int:
    """Draw from a `RandomSource` in Python, or from a state array in compiled code."""
    return rng.below(int(n))


overload(uniform, strict=False, jit_options=LEAF)(lambda rng: lambda rng: _uniform(rng))
overload(chance, strict=False, jit_options=LEAF)(lambda rng, p: lambda rng, p: _chance(rng, p))
overload(below, strict=False, jit_options=LEAF)(lambda rng, n: lambda rng, n: _below(rng, n))


@compiled
def _mix64(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U64(27))) * U64(0x94D049BB133111EB)
    return z ^ (z >> U64(31))


@leaf
def _absorb(h: np.uint64, x: int) -> np.uint64:
    return _mix64((h ^ U64(x)) + U64(GOLDEN))


@compiled
def row_keys(start: np.uint64, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Absorb each sequence's ids, without padding, into `start`. (B, T) -> (B,) uint64."""
    keys = np.full(len(ids), start, np.uint64)
    for t in range(ids.shape[1]):  # rows innermost: their chains of multiplications overlap
        for row in range(len(ids)):
            if real[row, t]:
                keys[row] = _absorb(keys[row], ids[row, t])
    return keys


@compiled
def absorb_each(keys: np.ndarray, values: np.ndarray, present: np.ndarray) -> None:
    """Absorb one more value into each key where it is present, in place."""
    for row in range(len(keys)):
        if present[row]:
            keys[row] = _absorb(keys[row], values[row])


@compiled
def _fill_normal(words: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, len(out), 2):
        radius = math.sqrt(-2.0 * math.log(1.0 - _uniform(words)))
        angle = 2.0 * math.pi * _uniform(words)
        out[i] = radius * math.cos(angle)
        out[i + 1] = radius * math.sin(angle)


@compiled
def _shuffle(words: np.ndarray, items: np.ndarray) -> None:
    for i in range(len(items) - 1, 0, -1):
        j = _below(words, i + 1)
        items[i], items[j] = items[j], items[i]


def to_word(value: int) -> np.uint64:
    """An integer modulo 2^64."""
    return U64(operator.index(value) % 2**64)


def mix64(z: int) -> int:
    return int(_mix64(to_word(z)))


def hash_ints(*values: int) -> int:
    """Absorb the values in order, starting from 0."""
    h = 0
    for value in values:
        h = mix64((h ^ int(to_word(value))) + GOLDEN)
    return h


class PCG32:
    """A random generator whose output is the same in every language. docs/masking.md defines each call.

    Args:
        seed: any integer, taken modulo 2^64.
        seq: selects one of 2^63 independent streams.

    Examples:
        >>> hex(PCG32(42).next_u32())
        '0xa15c02b7'
    """

    def __init__(self, seed: int, seq: int = DEFAULT_SEQ) -> None:
        self.seed = int(to_word(seed))
        self._words = np.zeros(2, np.uint64)
        self._spare_normal: float | None = None
        reseed(self._words, U64(self.seed), to_word(seq))

    @property
    def state(self) -> int:
        return int(self._words[0])

    @property
    def inc(self) -> int:
        return int(self._words[1])

    def __copy__(self) -> "PCG32":
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _words=self._words.copy())
        return clone

    def next_u32(self) -> int:
        """An integer in [0, 2^32), from one step."""
        return _step(self._words)

    def uniform(self) -> float:
        """A float in [0, 1) with 53 random bits, from two steps."""
        return _uniform(self._words)

    def below(self, n: int) -> int:
        """An integer in [0, n), without modulo bias."""
        if not 1 <= operator.index(n) <= 2**32:
            raise UsageError(f"below(n) needs 1 <= n <= 2**32, got {n}")
        return _below(self._words, int(n))

    def normal(self) -> float:
        """A standard normal by Box-Muller: the cosine of a pair first, its sine on the next call."""
        return float(normals(self, 1)[0])

    def substream(self, name: str) -> "PCG32":
        """An independent generator that depends on this one's seed alone, not on what it has drawn."""
        if name not in SUBSTREAMS:
            raise UsageError(f"unknown substream {name!r}; choose from {', '.join(SUBSTREAMS)}")
        k = SUBSTREAMS[name]
        return PCG32(mix64(self.seed + k * GOLDEN), seq=k)


def state_words(rng: PCG32) -> np.ndarray:
    """The live state, for compiled code to advance."""
    return rng._words


def normals(rng: PCG32, count: int) -> np.ndarray:
    """What `count` calls of `rng.normal()` give."""
    out = np.empty(count + 1)
    ready = 0
    if rng._spare_normal is not None:
        out[0], ready = rng._spare_normal, 1
    end = count + (count - ready) % 2
    _fill_normal(rng._words, out[ready:end])
    rng._spare_normal = float(out[count]) if end > count else None
    return out[:count]


def permutation(count: int, seed: int, *salt: int) -> np.ndarray:
    """A Fisher-Yates order of range(count), one for each seed and salt (an epoch, say)."""
    order = np.arange(count)
    _shuffle(state_words(PCG32(hash_ints(seed, *salt)).substream("shuffle")), order)
    return order
