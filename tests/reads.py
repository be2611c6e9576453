"""Counting, on a CPU, the reads that would make a host wait for an accelerator."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Operators whose result, or its shape, depends on the values.
WAITING = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "unique",
    "equal",
    "is_nonzero",
    "repeat_interleave.Tensor",
)


class _Operators(TorchDispatchMode):
    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = str(function).removeprefix("aten.").lstrip("_")
        by_flags = name.startswith("index.") and any(getattr(i, "dtype", None) == torch.bool for i in args[1])
        if by_flags or name.startswith(tuple(word.lstrip("_") for word in WAITING)):
            self.reads.append(name)
        return function(*args, **kwargs or {})


@contextmanager
def device_reads():
    """Every tensor denies being on a CPU, so the code takes an accelerator's routes. Yields the list of reads."""
    reads, fetched = [], []

    def counted(name):
        method = getattr(torch.Tensor, name)

        def read(tensor, *args, **kwargs):
            if not any(tensor is other for other in fetched):
                reads.append(name)
            fetched.append(result := method(tensor, *args, **kwargs))
            return result

        return mock.patch.object(torch.Tensor, name, read)

    with ExitStack() as stack:
        for patch in (*map(counted, ("cpu", "numpy", "tolist")), mock.patch.object(torch.Tensor, "is_cpu", False)):
            stack.enter_context(patch)
        stack.enter_context(_Operators(reads))
        yield reads
