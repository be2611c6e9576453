"""The worker processes of a data loader."""

import multiprocessing
import os
import signal
import threading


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
