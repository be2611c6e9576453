"""A check of the compiled forward kernels against NumPy, before a model is run on them."""

import math
import warnings
from collections.abc import Callable
from functools import cache

import numpy as np

from . import ABSENT
from .activations import gelu
from .attention import attention
from .norms import norm
from .products import PACKED, pack, product
from .threads import ONE_THREAD

_TOKENS, _SIZE, _WINDOW = 43, 38, 9  # which fill no vector or tile exactly


def passes(check: Callable[[], None]) -> bool:
    """Run a check of some kernels, which compiles them if the cache lacks them, and warn if it fails."""
    try:
        check()
    except Exception as error:  # wrong results, or any failure of the compiler on this processor
        warnings.warn(f"The CPU kernels are not used, so the model runs slower: {error}", stacklevel=2)
        return False
    return True


def _expect(expected: np.ndarray, kernel: Callable[..., None], *arguments: object) -> None:
    kernel(ONE_THREAD, out := np.zeros(expected.shape, np.float32), *arguments)
    if not np.abs(out - expected).max() < 1e-4:
        raise ArithmeticError(f"{kernel.__name__} is off by {np.abs(out - expected).max():.2g}")


def _check_forward() -> None:
    x, y, z = np.sin(np.arange(3 * _TOKENS * _SIZE) ** 2).astype(np.float32).reshape(3, _TOKENS, _SIZE)
    _expect(x @ y[:_SIZE].T + z[0], product, x, pack(y[:_SIZE].T), PACKED, z[:1], False)
    _expect((x - x.mean(1)[:, None]) / x.std(1)[:, None] * y[0] + z[0], norm, x, y[:1], z[:1], 0.0)
    _expect(x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2 * y, gelu, np.hstack([x, y]))
    places = np.arange(_TOKENS)
    odds = np.exp(x @ y.T / _SIZE**0.5) * (np.abs(places[:, None] - places) <= _WINDOW)
    arguments = (x, y, z), np.array([0, _TOKENS]), places, ABSENT, ABSENT, (1, _WINDOW, 0.0, 0)
    _expect(odds / odds.sum(1)[:, None] @ z, attention, *arguments)


@cache
def forward_kernels_work() -> bool:
    return passes(_check_forward)
