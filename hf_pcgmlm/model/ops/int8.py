"""Linear layers in 8 bits, for inference on a CPU."""

import warnings

import torch
from torch import Tensor, nn


class Int8Linear(nn.Module):
    """Scales each token by itself, and moves the first batch's outlier channels into the weights (SmoothQuant)."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.packed = linear.weight.detach(), None
        self.bias = self.weight.new_zeros(len(self.weight)) if linear.bias is None else linear.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            ranges = x.flatten(0, -2).abs().amax(0).clamp(min=0.1)
            self.smoothing = (self.weight.abs().amax(0).clamp(min=1e-5) / ranges).sqrt()
            weight = self.weight / self.smoothing
            steps = weight.abs().amax(1).clamp(min=1e-9) / 127
            with warnings.catch_warnings(action="ignore"):  # torch has deprecated this, and has no other for AVX2
                quantized = torch.quantize_per_channel(weight, steps, torch.zeros(len(steps)).long(), 0, torch.qint8)
            self.packed = torch.ops.quantized.linear_prepack(quantized, None)
        x = x * self.smoothing
        scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-9)
        y = torch.ops.quantized.linear_dynamic(x.div_(scale), self.packed, True)
        return torch.addcmul(self.bias, y, scale, out=y)


def quantize(model: nn.Module) -> None:
    """Replace the linear layers inside a model's stack of layers. The embeddings and the head stay as they are."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    for owner in [inner for stack in stacks for inner in stack.modules()]:
        for name, child in owner.named_children():
            if type(child) is nn.Linear:
                setattr(owner, name, Int8Linear(child))
