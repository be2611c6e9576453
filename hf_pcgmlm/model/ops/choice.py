"""Whether a forward pass runs on the CPU kernels or on torch's operations."""

import time
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pcgmlm_runtime.kernels.checks import passes
from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16
from pcgmlm_runtime.kernels.loss import cross_entropy
from pcgmlm_runtime.kernels.threads import ONE_THREAD

from .functions import Attention, Drop, Gelu, Linear, Norm, Operation
from .internals import has_hooks, is_capturing, is_intercepted, own_parameters
from .kernel_ops import KernelOps, is_narrow
from .threads import can_share_threads
from .torch_ops import TORCH, TorchOps

_KNOWN_MODULES = ("torch.nn.modules.", "transformers.", "hf_pcgmlm.")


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
        (Attention(np.array([0, 3, 43]), np.arange(1, 43), (y[:, :19], z[:, :19]), (1, 9, 0.3, 1)), [x, y, z]),
    ]
    logits, labels = x.clone(), torch.arange(43, device="cpu") % 38
    cross_entropy(ONE_THREAD, (losses := torch.empty_like(x[:, :1])).numpy(), logits.numpy(), labels.numpy(), 1.0)
    if not (torch.allclose(losses.mean(), F.cross_entropy(x, labels)) and logits.sum(1).abs().max() < 1e-4):
        raise ArithmeticError("the loss differs from torch's")
    for operation, tensors in cases:
        inputs = [each.clone().requires_grad_() for each in tensors]
        found, expected = (run(*inputs) for run in (operation, operation.reference))
        results = [[out, *torch.autograd.grad(out, inputs, z[: len(out)])] for out in (found, expected)]
        if not all(torch.allclose(one, other, 1e-4, 1e-4) for one, other in zip(*results, strict=True)):
            raise ArithmeticError(f"{type(operation).__name__} differs from torch's")


@cache
def kernels_work() -> bool:
    """Check the kernels, once in each process. The first time on a machine, that compiles them."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)  # hides this from a checkpoint
    with torch.inference_mode(False), torch.enable_grad(), hooks, torch.autocast("cpu", enabled=False):
        return passes(_compare_with_torch)


def seconds_to_prepare(device: torch.device) -> float:
    """Have the kernels ready for a run on this device, and return the time that it took, which no budget should pay."""
    start = time.monotonic()
    if device.type == "cpu":
        kernels_work()
    return time.monotonic() - start


def _is_plain(x: Tensor | None) -> bool:
    return x is None or (type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32)


def _is_changed(module: nn.Module) -> bool:
    is_hooked = has_hooks(module) and type(module) is not nn.Embedding  # which is called either way
    return is_hooked or not type(module).__module__.startswith(_KNOWN_MODULES)


def _suits_autocast(model: nn.Module) -> bool:
    """A wide model leaves its products to torch, and would pay for a cast of each one's result to float32."""
    linears = (each for each in model.modules() if type(each) is nn.Linear)
    return HAS_BFLOAT16 and all(map(is_narrow, linears)) and torch.get_autocast_dtype("cpu") == torch.bfloat16


def ops_for(model: nn.Module, x: Tensor | None = None) -> TorchOps:
    """Return the operations for one forward pass of this model or part of a model, whose input is `x` if not ids.

    Hooks, adapters, other dtypes and devices, and whatever records or intercepts torch's calls need torch's.
    """
    if is_capturing() or is_intercepted() or not (_is_plain(x) and can_share_threads()):
        return TORCH
    for module in model.modules():
        if not all(map(_is_plain, own_parameters(module))) or (module is not model and _is_changed(module)):
            return TORCH
    autocasts = torch.is_autocast_enabled("cpu")
    return KernelOps(autocasts) if (not autocasts or _suits_autocast(model)) and kernels_work() else TORCH
