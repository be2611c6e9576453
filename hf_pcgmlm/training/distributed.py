"""Collectives on the CPU, which wait for no device and outlast a long data preparation, and a fix for FSDP."""

import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator

from ..utils.attributes import replaced

_TIMEOUT = timedelta(days=7)  # a rank that dies closes its sockets, which ends the wait at once
_groups: WeakKeyDictionary[object, dist.ProcessGroup] = WeakKeyDictionary()
_EMBEDDING_GETTERS = ("get_input_embeddings", "get_output_embeddings")
T = TypeVar("T")


def cpu_group() -> dist.ProcessGroup | None:
    """Return a gloo group, or None for a single process. All ranks must make their first call together."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return _groups[dist.group.WORLD]


def broadcast(value: T) -> T:
    """Return the first rank's value on every rank."""
    box = [value]
    if group := cpu_group():
        dist.broadcast_object_list(box, 0, group, torch.device("cpu"))
    return box[0]


def max_over_ranks(value: int) -> int:
    if not (group := cpu_group()):
        return value
    found = torch.tensor([int(value)], device="cpu")
    dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return found.tolist()[0]


def destroy_process_group() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo's threads need the GIL to free their last tensors, and abort if Python is exiting


def keep_tied_tensors_together(accelerator: Accelerator) -> None:
    """Hide the embeddings from accelerate, which would give them an FSDP unit that shares the root's decoder bias."""
    prepare = accelerator.prepare

    def prepare_with_embeddings_hidden(*args: Any, **kwargs: Any) -> object:
        with ExitStack() as stack:
            for model in (each for each in args if isinstance(each, torch.nn.Module)):
                stack.enter_context(replaced(model, **dict.fromkeys(_EMBEDDING_GETTERS, lambda: None)))
            return prepare(*args, **kwargs)

    accelerator.prepare = prepare_with_embeddings_hidden
