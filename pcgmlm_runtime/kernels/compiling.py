"""How the kernels are compiled: for which processor, with which argument types, and into which cache."""

import hashlib
import inspect
import os
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
# The floats in a vector. LLVM splits one that is wider than the processor's, so tests can set any width anywhere.
LANES = int(os.environ.get("PCGMLM_LANES") or (16 if "+avx512f" in _FEATURES else 8))
# Whether the processor multiplies bfloat16. Tests can have that instruction emulated on any other.
NATIVE_BFLOAT16 = "+avx512bf16" in _FEATURES and LANES == 16
HAS_BFLOAT16 = NATIVE_BFLOAT16 or bool(os.environ.get("PCGMLM_EMULATE_BFLOAT16"))

# A kernel's annotations are its Numba signature.
Rows = Annotated[np.ndarray, types.float32[:, ::1]]  # a contiguous matrix
Matrix = Annotated[np.ndarray, types.float32[:, :]]  # a view with any strides
Indices = Annotated[np.ndarray, types.int64[::1]]
_SCALARS = {int: types.int64, float: types.float32, bool: types.boolean}

# Only a kernel allocates. What it calls does without reference counts, which threads would contend for.
_INNER = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
task: Callable[[Function], Function] = numba.njit(**_INNER)  # a part of a kernel's work, for `in_parallel`
helper: Callable[[Function], Function] = register_jitable(**_INNER)
inlined: Callable[[Function], Function] = register_jitable(**_INNER, forceinline=True)


def cached(decorator: Callable[..., Any], function: Callable[..., Any], *signature: object, **options: object) -> Any:
    """Apply a decorator of Numba's, with its cache on disk wherever the install allows that."""
    try:
        return decorator(*signature, cache=True, **options)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache is writable
        return decorator(*signature, **options)(function)


@cache
def _source_hash() -> str:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return hashlib.sha256(b"".join(sources) + bytes([LANES, HAS_BFLOAT16])).hexdigest()[:12]


def named_for_cache(function: Function) -> Function:
    """Numba names its cache after a function, and would not notice a change to a helper in another file."""
    function.__qualname__ = f"{function.__name__}_{_source_hash()}"
    return function


def kernel(function: Function) -> Function:
    """Compile a function when it is first called. It then runs without the GIL."""

    @cache
    def compiled() -> Any:
        kinds = [each.annotation for each in inspect.signature(function).parameters.values()]
        signature = tuple(_SCALARS.get(kind) or kind.__metadata__[0] for kind in kinds)
        options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        return cached(numba.njit, named_for_cache(function), [signature], **options)

    call: Any = wraps(function)(lambda *arguments: compiled()(*arguments))
    call.compiled = compiled  # gives Numba's dispatcher, to inspect the code
    return cast(Function, call)
