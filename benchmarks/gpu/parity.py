"""On the device, losses, gradients and trained weights must equal those of transformers in float32."""

import copy
from pathlib import Path

import torch
import transformers
from torch import nn

import hf_pcgmlm as pcg
from hf_pcgmlm.model.ops import attention as varlen
from hf_pcgmlm.training.arguments import OneGpuArguments
from hf_pcgmlm.training.devices import has_native_bfloat16

from .models import SMALL, batches, build, half_type, sequences, tokenizer


def _within(gaps: dict[str, tuple[float, float]]) -> str:
    report = ", ".join(f"{name} {gap:.0e}" for name, (gap, _) in gaps.items())
    assert all(gap <= limit for gap, limit in gaps.values()), report
    return f"off by: {report}"


def _relative_gap(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    ours, theirs = (torch.cat([x.detach().flatten() for x in each]) for each in (found, expected))
    return float((ours - theirs).norm() / theirs.norm())


def _gradients(model: nn.Module) -> list[torch.Tensor]:
    return [parameter.grad for _, parameter in sorted(model.named_parameters())]


def losses_and_gradients(device: torch.device, folder: Path) -> str:
    gaps, examples = {}, [sequences(8, 200, varying=True)]
    for family in ("BERT", "ModernBERT"):
        baseline, ours = build(family, False, **SMALL), build(family, True, **SMALL)
        baseline.load_state_dict(ours.state_dict())
        models = {family: ours.to(device), f"speed_up({family})": pcg.speed_up(copy.deepcopy(baseline)).to(device)}
        expected = baseline.to(device)(**batches(baseline, device, examples)[0]).loss
        expected.backward()
        for name, model in models.items():
            for dtype, limit in ((torch.float32, 1e-4), (half_type(device), 3e-2)):
                model.zero_grad()
                with torch.autocast(device.type, half_type(device), enabled=dtype != torch.float32):
                    loss = model(**batches(model, device, examples)[0]).loss
                (loss * 1024).backward()  # small gradients would underflow in float16
                gap = _relative_gap([x / 1024 for x in _gradients(model)], _gradients(baseline))
                gaps[f"{name} {str(dtype).removeprefix('torch.')}"] = max(gap, _relative_gap([loss], [expected])), limit
    return _within(gaps)


def attention_kernel(device: torch.device, folder: Path) -> str:
    if not has_native_bfloat16(device):
        return "this device has none, and uses SDPA"
    gaps = {}
    for dtype in (torch.bfloat16, torch.float16):
        found = [
            varlen.kernel_gap(device, dtype, size, window, length)
            for size in (32, 64)
            for window in (None, 64)
            for length in (128, 512, 2048)
        ]
        gaps[str(dtype).removeprefix("torch.")] = max(found), varlen.MAX_GAP
    return _within(gaps)


def trainer_steps(device: torch.device, folder: Path) -> str:
    """Three steps of SGD on one batch with fixed masks, beside `Trainer` on transformers' own forward pass."""
    batch, gaps = pcg.PCGMLMCollator(tokenizer(), seed=0)(sequences(8, 100, varying=True)), {}
    dataset = [{name: values[at] for name, values in batch.items()} for at in range(8)]
    options = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.1, "use_cpu": device.type == "cpu"}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    for family in ("BERT", "ModernBERT"):
        changes = []
        for trainer_class in (pcg.PCGMLMTrainer, transformers.Trainer):
            model = build(family, False, **SMALL).to(device)
            before = [parameter.detach().clone() for parameter in model.parameters()]
            arguments = OneGpuArguments(str(folder), **options)
            trainer_class(model, arguments, transformers.default_data_collator, dataset).train()
            changes.append([after - start for after, start in zip(model.parameters(), before, strict=True)])
        gaps[family] = _relative_gap(*changes), 1e-3
    return _within(gaps)


CHECKS = (losses_and_gradients, attention_kernel, trainer_steps)
