"""The ways to run a model. Each is a callable from `Packed` token ids to an array, as `chunks.Backend` says."""

import os


def default_threads() -> int:
    """Return `OMP_NUM_THREADS` if that is set, as torch reads it too, and else the cores that this process may use."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(wanted):
        return int(wanted)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
