"""Agreement among ranks on the host, which makes no device wait, and outlasts a long preparation."""

import time
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

_PATIENCE = timedelta(days=7)  # a rank that dies closes its sockets, which ends the wait at once
_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def cpu_group() -> Any:
    """None for a lone process. All ranks must make their first call together."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return None
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return _groups[dist.group.WORLD]


def broadcast(value: Any) -> Any:
    """The first rank's value, on every rank."""
    box = [value]
    if group := cpu_group():
        dist.broadcast_object_list(box, 0, group, torch.device("cpu"))
    return box[0]


def max_over_ranks(value: int) -> int:
    """Of all ranks' values."""
    if not (group := cpu_group()):
        return value
    found = torch.tensor([int(value)], device="cpu")
    dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return found.tolist()[0]


def destroy_process_group() -> None:
    """Before the process exits."""
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo's threads need the GIL to free their last tensors, and abort if Python is exiting
