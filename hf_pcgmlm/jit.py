"""Compilation with Numba, cached on disk wherever the install allows it."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

# A helper is plain Python when Python calls it, and compiled into any compiled caller.
helper = register_jitable(forceinline=True, error_model="numpy")


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call. Numba notices changes to the function's own file only, not to its helpers' files."""
    try:
        return numba.njit(cache=True, nogil=True, error_model="numpy", forceinline=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return numba.njit(nogil=True, error_model="numpy", forceinline=True)(function)
