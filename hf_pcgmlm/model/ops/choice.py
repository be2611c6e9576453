"""Whether a forward pass runs on the CPU kernels or on torch's operations."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from pcgmlm_runtime.kernels.checks import passes
from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16

from .functions import Attention, Drop, Gelu, Linear, Norm, Operation
from .internals import has_hooks, is_capturing, is_intercepted, own_parameters
from .kernel_ops import KernelOps
from .torch_ops import TORCH, TorchOps

_KNOWN_MODULES = ("torch.nn.modules.", "transformers.", "hf_pcgmlm.")
_WIDEST_IN_BFLOAT16 = 256  # in a wider model the products take most of the time, and oneDNN's are the fastest


def _compare_with_torch() -> None:
    """Run each operation forward and backward, on sizes that fill no vector or tile exactly."""
    x, y, z = (
        (torch.arange(3 * 43 * 38, dtype=torch.float32, device="cpu") ** 2).sin().bfloat16().float().view(3, 43, 38)
    )
    cases: list[tuple[Operation, list[Tensor]]] = [
        (Linear(), [x, y[:38], z[0]]),
        (Linear(bfloat16=True), [x, y[:38], z[0]]),
        (Norm(1e-5), [x, y[0], z[0]]),
        (Gelu(True), [torch.hstack([x, y])]),
        (Drop(0.3, 1), [x]),
        (Attention(np.array([0, 3, 43]), (y[:, :19], z[:, :19]), (1, 9, 0.3, 1)), [x, y, z]),
    ]
    for operation, tensors in cases:
        inputs = [each.clone().requires_grad_() for each in tensors]
        found, expected = (run(*inputs) for run in (operation, operation.reference))
        results = [[out, *torch.autograd.grad(out, inputs, z)] for out in (found, expected)]
        if not all(torch.allclose(one, other, 1e-4, 1e-4) for one, other in zip(*results, strict=True)):
            raise ArithmeticError(f"{type(operation).__name__} differs from torch's")


@cache
def kernels_work() -> bool:
    """Check the kernels, once in each process. The first time on a machine, that compiles them."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)  # hides this from a checkpoint
    with torch.inference_mode(False), torch.enable_grad(), hooks, torch.autocast("cpu", enabled=False):
        return passes(_compare_with_torch)


def _is_plain(x: Tensor | None) -> bool:
    return x is None or (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32)


def _is_changed(module: nn.Module) -> bool:
    return has_hooks(module) or not type(module).__module__.startswith(_KNOWN_MODULES)


def _suits_autocast(model: nn.Module) -> bool:
    widths = (min(each.weight.shape) for each in model.modules() if type(each) is nn.Linear)
    is_narrow = max(widths, default=0) <= _WIDEST_IN_BFLOAT16
    return HAS_BFLOAT16 and is_narrow and torch.get_autocast_dtype("cpu") == torch.bfloat16


def ops_for(model: nn.Module, x: Tensor | None = None) -> TorchOps:
    """Return the operations for one forward pass of this model or part of a model, whose input is `x` if not ids.

    Hooks, adapters, other dtypes and devices, and whatever records or intercepts torch's calls need torch's.
    """
    if is_capturing() or is_intercepted() or not _is_plain(x):
        return TORCH
    for module in model.modules():
        if not all(map(_is_plain, own_parameters(module))) or (module is not model and _is_changed(module)):
            return TORCH
    autocasts = torch.is_autocast_enabled("cpu")
    return KernelOps(autocasts) if (not autocasts or _suits_autocast(model)) and kernels_work() else TORCH
