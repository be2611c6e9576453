"""The threads that the kernels get in training: those of torch's own pool."""

import os

import torch

from pcgmlm_runtime.kernels.threads import ONE_THREAD, Threads

from .internals import openmp_address

_OPENMP, _PROCESS = openmp_address("GOMP_parallel"), os.getpid()


def can_share_threads() -> bool:
    return bool(_OPENMP) or torch.get_num_threads() == 1


def torch_threads() -> Threads:
    """A forked child gets one thread, because the pool that it inherits would hang."""
    return (torch.get_num_threads(), _OPENMP, 0) if _OPENMP and os.getpid() == _PROCESS else ONE_THREAD
