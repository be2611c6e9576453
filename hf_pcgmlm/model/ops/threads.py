"""The threads that the kernels get in training: as many as torch uses, and from its own pool."""

import os

import torch

from pcgmlm_runtime.kernels.threads import Threads, own_threads

from .internals import openmp_address

_LEAST_WORK = 1_000_000
_OPENMP, _PROCESS = openmp_address("GOMP_parallel"), os.getpid()


def torch_threads() -> Threads:
    count = torch.get_num_threads()
    if _OPENMP and os.getpid() == _PROCESS:  # GNU OpenMP would hang in a forked child
        return count, _OPENMP, _LEAST_WORK
    return own_threads(count)
