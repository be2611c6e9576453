"""The private APIs that have no public equivalent. tests/model/test_internals.py fails when one of them moves."""

import ctypes
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import GradientCheckpointingLayer

_OUTPUT_CAPTURING = "transformers.utils.output_capturing"
HAS_ONEDNN_LINEAR = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # other strides fall to a very slow reference kernel
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_capturing() -> bool:
    """Is torch recording a graph, or transforming a function? Then only ordinary operators may run."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()


def is_intercepted() -> bool:
    """Does a dispatch mode, such as a counter of operations, want to see each of torch's calls?"""
    return torch._C._len_torch_dispatch_stack() > 0


def openmp_address(name: str) -> int | None:
    """Return the address of a function of the OpenMP library that torch runs on, if that has one of this name."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), name, 0), ctypes.c_void_p).value


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    """`module.parameters(recurse=False)`, many times as fast."""
    return module._parameters.values()


def tensor_version(x: Tensor) -> int:
    """A number that every in-place change of the tensor raises."""
    return x._version


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Does calling this module run anything besides the `forward` of its class?"""
    # transformers leaves hooks behind that do nothing unless a call asks for hidden states or attention weights.
    acts = any(getattr(hook, "__module__", None) != _OUTPUT_CAPTURING for hook in module._forward_hooks.values())
    own = acts or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    shared = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    shared = shared or torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks
    forward = vars(module).get("forward")  # transformers 5.1 patches it for a call, and assigns the original back
    is_replaced = forward is not None and getattr(forward, "__func__", None) is not type(module).forward
    return bool(own or shared or is_replaced)


def checkpoint_function(layer: GradientCheckpointingLayer) -> Callable | None:
    """The function that `gradient_checkpointing_enable` gave a transformers layer, with the user's options in it."""
    enabled = layer.gradient_checkpointing and layer.training
    return layer._gradient_checkpointing_func if enabled else None


def is_loaded(parameter: Tensor) -> bool:
    """Has `from_pretrained` filled this parameter from a checkpoint?"""
    return getattr(parameter, "_is_hf_initialized", False)


def uses_flash_attention(model: nn.Module) -> bool:
    return "flash" in str(getattr(model.config, "_attn_implementation", ""))
