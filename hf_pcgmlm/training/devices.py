"""The devices and processes of a run: what they compute natively, and collectives on the CPU.

Those collectives wait for no device, and outlast a long data preparation.
"""

import time
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments

from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16

from ..utils.process import replaced

FAILS_UNDER_AUTOCAST = ("deberta",)  # model types. transformers fills 16-bit scores with the lowest 32-bit number


def has_native_bfloat16(device: torch.device) -> bool:
    """Is this a GPU with bfloat16 matrix units? Those of NVIDIA have them from Ampere on."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_fast_float16(device: torch.device) -> bool:
    """Is this a GPU with float16 matrix units? Those of NVIDIA have them from Volta on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def cpu_has_bfloat16() -> bool:
    return HAS_BFLOAT16 or any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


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


def without_autocast(trainer: Trainer) -> PreTrainedModel:
    """Give the trainer's model back the `forward` that it had before mixed precision wrapped it, and return the model.

    accelerate's `keep_fp32_wrapper=False` would also strip transformers' own decorators, which handle `return_dict`.
    """
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if original := vars(model).pop("_original_forward", None):
        del model.forward
        if model.forward != original:
            model.forward = original
    return model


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


def cpu_can_mix_precision(args: TrainingArguments, model_type: str | None) -> bool:
    """Return whether the run is on a CPU that has bfloat16, and neither the model nor `fp16` rules that out."""
    return args.device.type == "cpu" and cpu_has_bfloat16() and model_type not in FAILS_UNDER_AUTOCAST and not args.fp16


def prefers_bfloat16(args: TrainingArguments, config: PreTrainedConfig) -> bool:
    """Return whether bfloat16 makes this model faster on this CPU. A narrow model gains nothing."""
    return config.hidden_size >= 128 and cpu_can_mix_precision(args, config.model_type)
