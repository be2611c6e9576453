"""The state of this process and its workers: environment variables, memory, temporary attributes, and signals."""

import ctypes
import multiprocessing
import os
import platform
import signal
import threading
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


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # see mallopt(3)
_KEEPING = {_M_TRIM_THRESHOLD: -1, _M_MMAP_MAX: 0}
# glibc stops raising its thresholds once one has been set, so these are the values that it would have raised them to.
_RETURNING = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 65536}


@contextmanager
def reusing_memory(is_wanted: bool) -> Iterator[None]:
    """Within the block, have glibc keep freed memory for reuse, unless the user has tuned its allocator.

    It would give each step's gradients back to the system, and the next step would wait for a fault on every page.
    """
    is_tuned = any(name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_wanted or is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    for setting in _KEEPING.items():
        libc.mallopt(*setting)
    try:
        yield
    finally:
        for setting in _RETURNING.items():
            libc.mallopt(*setting)
        libc.malloc_trim(0)


@contextmanager
def replaced(instance: object, **attributes: object) -> Iterator[None]:
    """Set attributes on one instance, where they also hide its class's methods, and restore it afterwards."""
    own = vars(instance)
    previous = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(previous)


def cores_per_process() -> int:
    """This process's share of the machine's cores, where a launcher has started several."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def leave_signals_to_the_parent(worker_id: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach workers too. Workers must survive them, so that the run can save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        parent = (multiprocessing.parent_process() or multiprocessing.current_process()).pid  # not the fork server
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

        def wait() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=wait, daemon=True).start()
