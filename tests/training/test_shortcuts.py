import json
import os
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close, make_tokenizer, run_python
from safetensors.torch import load_file

from hf_pcgmlm.model import heads
from hf_pcgmlm.model.ops.loss import Candidates, sampled_loss
from hf_pcgmlm.training.shortcuts import Shortcuts


def test_with_every_token_as_a_candidate_the_sampled_loss_is_the_cross_entropy():
    torch.manual_seed(0)
    decoder, hidden = torch.nn.Linear(8, 30).double(), torch.randn(6, 8).double().requires_grad_()
    labels, inputs = torch.tensor([0, 29, -100, 7, 7, 3]), [hidden, *decoder.parameters()]
    found = sampled_loss(hidden, decoder, labels, None, Candidates(torch.arange(30), torch.zeros(30)))
    expected = F.cross_entropy(decoder(hidden), labels)
    assert_close([found, *torch.autograd.grad(found, inputs)], [expected, *torch.autograd.grad(expected, inputs)])


def test_the_sampled_sum_of_the_softmax_is_unbiased():
    torch.manual_seed(0)
    shortcuts, decoder = Shortcuts(1e6 / np.arange(1, 5001) ** 1.5, False), torch.nn.Linear(4, 5000)
    hidden, labels, sums = torch.randn(1, 4), torch.tensor([4000]), []
    args, optimizer = SimpleNamespace(seed=0, learning_rate=1.0), SimpleNamespace(param_groups=[{"lr": 1.0}])
    for step in range(200):
        shortcuts.on_step_begin(args, SimpleNamespace(global_step=step), optimizer=optimizer)
        assert (sample := shortcuts.candidates("cpu")).ids.diff().min() > 0
        sums.append(sampled_loss(hidden, decoder, labels, None, sample).exp().item())
    assert np.mean(sums) == pytest.approx(F.cross_entropy(decoder(hidden), labels).exp().item(), rel=0.01)


@pytest.fixture
def train(cli, monkeypatch):
    """Runs 20 steps. Returns the weights, and the length of each step and whether it was sampled."""
    rng, seen, encode = random.Random(0), [], heads.MaskedLM._predict
    Path("a.txt").write_text("\n".join(" ".join(f"w{rng.randrange(5, 90)}" for _ in range(200)) for _ in range(40)))
    make_tokenizer(4200).save_pretrained("tok")

    def recording(model, inputs, *rest):
        seen.append((inputs.shape[1], rest[-1].get("softmax_candidates") is not None) if model.training else None)
        return encode(model, inputs, *rest)

    def run(folder, *flags):
        seen.clear()
        common = ["--train_file", "a.txt", "--tokenizer_name", "tok", "--max_steps", 20, "--init", "neighbours"]
        common += ["--config_overrides", "hidden_size=16,num_attention_heads=2", "--per_device_train_batch_size", 4]
        cli.text("train", *common, "--eval_strategy", "no", "--output_dir", folder, *flags)
        return list(filter(None, seen)), load_file(f"{folder}/model.safetensors")

    monkeypatch.setattr(heads.MaskedLM, "_predict", recording)
    return run


def test_a_run_takes_shortcuts_until_its_last_steps_and_resumes_to_the_same_bits(train):
    steps, weights = train("whole", "--save_steps", 5, "--save_total_limit", 9)
    assert steps[1:12] == [(64, True)] * 11 and steps[13:] == [(128, True)] * 4 + [(128, False)] * 3
    assert json.loads(Path("whole/config.json").read_text())["pcgmlm_row_length"] == 128
    assert_close(train("resumed", "--resume_from_checkpoint", "whole/checkpoint-5")[1], weights, 0)


def test_the_shortcuts_do_not_depend_on_how_a_batch_is_split(train):
    sgd = "--optim", "sgd", "--learning_rate", 0.1
    split = train("split", *sgd, "--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2)
    assert (64, True) in split[0]
    assert_close(split[1], train("whole", *sgd)[1], 1e-5)


@pytest.mark.parametrize("flags", ["--shortcuts false", "--lr_scheduler_type constant", "--label_smoothing_factor 0.1"])
def test_a_run_that_could_not_end_exactly_takes_none(train, flags):
    assert set(train("ckpt", *flags.split())[0]) == {(128, False)}


@pytest.mark.parametrize(("given", "count"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_threads_spin_briefly_unless_the_user_says_otherwise(given, count, tmp_path):
    if "GOMP_SPINCOUNT" in os.environ or not list(Path(torch.__file__).parent.glob("lib/libgomp*")):
        pytest.skip("this torch does not use GNU OpenMP, or its spin count is set")
    with (tmp_path / "err").open("w") as err:
        script = "import os, hf_pcgmlm; print(os.environ.get('GOMP_SPINCOUNT'))"
        out = run_python("-c", script, env={"OMP_DISPLAY_ENV": "verbose", **given}, stderr=err)
    assert f"GOMP_SPINCOUNT = '{count}'" in (tmp_path / "err").read_text() and out == f"{given.get('GOMP_SPINCOUNT')}\n"
