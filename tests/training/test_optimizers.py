import copy

import pytest
import torch
from helpers import assert_close, small_model
from safetensors.torch import load_file
from transformers import TrainingArguments

from hf_pcgmlm.training.optimizers import muon_for


@pytest.mark.parametrize("bf16", [False, True])
def test_the_layers_matrices_follow_torchs_muon_and_the_rest_torchs_adamw(tmp_path, bf16):
    ours = small_model()
    theirs, before = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    named = dict(theirs.named_parameters())
    inner = [name for name, p in named.items() if ".layer." in name and p.ndim == 2]
    rest = [{"params": [p], "weight_decay": 0.5 * (p.ndim > 1)} for name, p in named.items() if name not in inner]
    optimizers = [
        muon_for(ours, TrainingArguments(tmp_path, learning_rate=0.01, weight_decay=0.5, bf16=bf16, use_cpu=True)),
        torch.optim.Muon([named[name] for name in inner], 0.01, 0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(4):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            a.grad = torch.randn(a.shape, generator=generator)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, found in ours.named_parameters():
        gap = (found - named[name]).norm() / (named[name] - before[name]).norm()
        assert gap < (0.04 if name in inner else 1e-5), name  # torch's is in bfloat16


@pytest.mark.parametrize("model", ["--model_type modernbert --size mini", "--objective electra"])
@pytest.mark.slow
def test_a_run_with_muon_resumes_to_the_same_bits(cli, quick, model):
    cli.text(*quick, *model.split(), "--optim", "muon", "--max_steps", 6, "--save_steps", 3)
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-3", "--output_dir", "again")
    assert_close(load_file("again/model.safetensors"), load_file("ckpt/model.safetensors"), 0)
    state = torch.load("again/checkpoint-6/optimizer.pt")["state"].values()
    assert {"momentum", "exp_avg"} <= {name for each in state for name in each}


def test_muon_is_refused_under_sharding(cli, quick, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "FSDP" in cli.error(*quick, "--optim", "muon")
