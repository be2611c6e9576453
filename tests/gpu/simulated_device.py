"""A simulated accelerator on a CPU build of torch. It checks devices, types and host reads, and never speed.

    python tests/gpu/simulated_device.py t4 pcgmlm train --budget 2m --dry_run
    python tests/gpu/simulated_device.py a100 pytest tests/gpu/on_device.py -k kernel

`torch.cuda`, `torch.mps` and `torch.accelerator` are patched, so that Trainer, accelerate and GradScaler take their
branches for the device. The arithmetic is the CPU's. There is no memory limit, stream, NCCL or `torch.compile`.
"""

import importlib
import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import simulated_flash
import torch
from simulated_tensors import DeviceMode, device_of, note_host_read
from torch.utils import checkpoint

# The device type, the compute capability and the number of cards.
DEVICES = {
    "a100": ("cuda", (8, 0), 1),
    "t4": ("cuda", (7, 5), 1),
    "two": ("cuda", (8, 0), 2),
    "mps": ("mps", (0, 0), 1),
}


def _returning(value):
    return lambda *_, **__: value


def _patch(module, values):
    for name, value in values.items():
        setattr(module, name, value)


def _device_generator():
    """The device has a generator of its own, from which its dropout draws."""
    generator, dropout = torch.Generator(), torch.nn.functional.dropout

    def device_dropout(x, p=0.5, training=True, inplace=False):
        if device_of(x) is None or not training or not p:
            return dropout(x, p, training, inplace)
        kept = torch.rand(x.shape, generator=generator) >= p
        return x * kept.to(x.device, non_blocking=True) / (1 - p)

    torch.nn.functional.dropout = device_dropout
    return {
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
    }


def _patch_cuda(mode, name, capability):
    properties = SimpleNamespace(major=capability[0], minor=capability[1], name=name, total_memory=2**35)
    torch.version.cuda = "13.0"
    values = {
        "current_device": lambda: mode.index,
        "set_device": lambda device: setattr(mode, "index", mode.resolve(device).index),
        "get_device_capability": _returning(capability),
        "get_device_name": _returning(name),
        "get_device_properties": _returning(properties),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
        "is_current_stream_capturing": _returning(False),
        "_lazy_init": _returning(None),
        "_exchange_device": _returning(0),
        "_maybe_exchange_device": _returning(0),
    }
    _patch(torch.cuda, values)


def _pin_memory(tensor, *_):
    """As aten's, it keeps the strides, so an expanded tensor cannot be pinned."""
    if device_of(tensor):
        raise RuntimeError("cannot pin a tensor that is not on the CPU")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)


def _patch_what_bypasses_the_mode(mode):
    torch.Tensor.pin_memory = _pin_memory
    # Checkpointing would compare the devices that it sees with the mode on and off.
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {"shape": x.shape, "dtype": x.dtype}
    group = torch._C._group_tensors_by_device_and_dtype
    torch._C._group_tensors_by_device_and_dtype = lambda *args: {
        (device_of(found[0][0][0]) or device, dtype): found for (device, dtype), found in group(*args).items()
    }

    def location(storage):
        return str(storage.simulated) if getattr(storage, "simulated", None) else None

    def restore(storage, location):
        if not location.startswith(mode.type):
            return None
        storage.simulated = mode.resolve(location)
        return storage

    torch.serialization.register_package(1, location, restore)


def install(name):
    """Call this before transformers is imported. It cannot be undone."""
    device_type, capability, count = DEVICES[name]
    os.environ["SIMULATED_DEVICE"], mode = name, DeviceMode(device_type)
    for module in ("_dynamo", "nn.attention.varlen", "distributed.tensor"):  # they probe the device on import
        importlib.import_module(f"torch.{module}")
    shared = {
        "is_available": _returning(True),
        "device_count": _returning(count),
        "synchronize": lambda *_: note_host_read("synchronize"),
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats"), _returning(None)),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), _returning(0)),
    }
    generic = {
        "current_accelerator": _returning(torch.device(device_type)),
        "current_device_index": lambda: mode.index,
        "current_stream": _returning(SimpleNamespace(is_capturing=_returning(False))),
        "device_index": _returning(nullcontext()),
        **dict.fromkeys(("set_device_index", "set_device_idx"), _returning(None)),
    }
    generator = _device_generator()
    _patch(torch.accelerator, shared | generic)
    _patch(getattr(torch, device_type), shared | generator)
    if device_type == "cuda":
        _patch(torch.cuda.random, generator)
        _patch_cuda(mode, name, capability)
    else:
        _patch(torch.backends.mps, dict.fromkeys(("is_available", "is_built", "is_macos_or_newer"), _returning(True)))
    simulated_flash.install(capability)
    _patch_what_bypasses_the_mode(mode)
    mode.__enter__()


if __name__ == "__main__":
    name, program, *arguments = sys.argv[1:]
    install(name)
    sys.exit(importlib.import_module({"pcgmlm": "hf_pcgmlm.cli.main", "pytest": "pytest"}[program]).main(arguments))
