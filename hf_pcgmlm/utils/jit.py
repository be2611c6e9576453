"""Compilation with Numba, cached on disk wherever the install allows it."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from pcgmlm_runtime.kernels.compiling import cached

_OPTIONS: dict[str, object] = {"forceinline": True, "error_model": "numpy"}
# A leaf makes no array, so it can do without Numba's reference counting, which costs more than a draw.
LEAF = {**_OPTIONS, "_nrt": False}

# These two are plain Python when Python calls them, and compiled into any compiled caller.
helper = register_jitable(**_OPTIONS)
leaf = register_jitable(**LEAF)


def compiled(function: Callable[..., object], options: dict[str, object] = _OPTIONS) -> Any:
    """Compile on first call. Numba notices changes to the function's own file only, not to its helpers' files."""
    return cached(numba.njit, function, nogil=True, **options)


def compiled_leaf(function: Callable[..., object]) -> Any:
    return compiled(function, LEAF)
