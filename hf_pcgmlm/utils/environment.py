"""Environment variables that native libraries read once, when they are loaded or first used."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# oneDNN, which runs GELU on any x86 processor, keeps code for each shape in two caches of 1,024 entries, so memory
# would grow over batches of varying length. 256 entries suffice for full-length batches in bfloat16.
ONEDNN_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "64"}
# OpenMP's threads spin 300,000 times before they sleep. Beside a busy process, they would keep each other waiting.
BRIEF_SPINNING = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "1000"}


@contextmanager
def environment_defaults(values: Mapping[str, str]) -> Iterator[None]:
    """Within the block, set those of these variables that the user has not set."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
