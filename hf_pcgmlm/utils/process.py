"""The state of this process and its workers: environment variables, temporary attributes, and signals."""

import multiprocessing
import os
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
