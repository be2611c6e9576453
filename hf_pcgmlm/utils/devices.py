"""What an accelerator computes natively. Torch also runs bfloat16 where it can only emulate it, and slowly."""

import torch

from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16

FAILS_UNDER_AUTOCAST = ("deberta",)  # model types. transformers fills 16-bit scores with the lowest 32-bit number


def has_native_bfloat16(device: torch.device) -> bool:
    """Is this a GPU with bfloat16 matrix units? Those of NVIDIA have them from Ampere on."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def has_fast_float16(device: torch.device) -> bool:
    """Is this a GPU with float16 matrix units? Those of NVIDIA have them from Volta on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0)


def cpu_has_bfloat16() -> bool:
    return HAS_BFLOAT16 or any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
