"""Muon (Jordan et al., 2024) for the layers' matrices and AdamW for the rest, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

from ..options.training import MUON
from .devices import has_native_bfloat16

_MOMENTUM, _STEPS, _QUINTIC = 0.95, 5, (3.4445, -4.775, 2.0315)
_ADAMW_RMS = 0.2  # the RMS of AdamW's update. Muon's is scaled to it, so that one learning rate serves both


def _orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of (n, rows, columns) matrices near 1 by Newton-Schulz steps."""
    wide = matrices.shape[1] < matrices.shape[2]
    x = (matrices.mT if wide else matrices).to(dtype)
    x = x.contiguous() / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(_STEPS):
        gram = x.mT @ x
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)  # cheaper than adding a * x to the product
        x = x @ polynomial
    return x.mT if wide else x


class Muon(torch.optim.AdamW):
    """Groups marked `muon` get the update of `torch.optim.Muon` with `match_rms_adamw`.

    That class takes one matrix at a time, in bfloat16, which most CPUs only emulate; and Trainer takes one optimizer.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **settings: Any) -> None:
        super().__init__(groups, fused=True, **settings)
        self.dtype = dtype  # of the Newton-Schulz steps
        self._step_supports_amp_scaling = False  # so a gradient scaler unscales first, and skips a step itself

    def _orthogonal_step(self, group: dict[str, Any]) -> None:
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            if matrix.grad is not None:
                by_shape[matrix.shape].append(matrix)
        for shape, matrices in by_shape.items():
            updates = []
            for matrix in matrices:
                if not (state := self.state[matrix]):
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(matrix))  # AdamW's loader needs a step
                updates.append(matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM))
            step_size = group["lr"] * _ADAMW_RMS * max(shape) ** 0.5
            for matrix, update in zip(matrices, _orthogonalize(torch.stack(updates), self.dtype), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=step_size)
                matrix.grad = None  # so that AdamW skips it

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                if group.get(MUON):
                    self._orthogonal_step(group)
        super().step()
        return loss


def muon_for(model: nn.Module, args: TrainingArguments) -> Muon:
    """Use Muon for the linear layers inside a `ModuleList`. Biases and norms get no weight decay."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    inner = {id(part.weight) for stack in stacks for part in stack.modules() if isinstance(part, nn.Linear)}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1 and id(p) not in inner]},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
        {"params": [p for p in parameters if id(p) in inner], MUON: True},
    ]
    dtype = torch.bfloat16 if args.bf16 or has_native_bfloat16(args.device) else torch.float32
    adamw = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon, "weight_decay": args.weight_decay}
    return Muon(groups, dtype, lr=args.learning_rate, **adamw)
