"""The models on the CPU kernels, beside transformers and beside themselves on torch's operations."""

import multiprocessing
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers
from families import save_family
from helpers import assert_close, assert_same_gradients, make_batch, modern_twins, small_model, twins
from runs import DROPOUT

from hf_pcgmlm import speed_up
from hf_pcgmlm.model.ops import choice, functions, loss
from hf_pcgmlm.model.ops.choice import TORCH

LENGTHS = (64, 5, 40, 64, 1, 33)


@pytest.fixture
def ran(monkeypatch):
    """The names of the kernels' operations that have run."""
    assert choice.kernels_work()
    names, call = set(), functions.Operation.__call__
    monkeypatch.setattr(functions.Operation, "__call__", lambda op, *x: names.add(type(op).__name__) or call(op, *x))
    monkeypatch.setattr(loss, "_CACHED_LOGITS", 1)
    monkeypatch.setattr(loss, "_FEWEST_TOKENS", 17)
    return names


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


def pair(family, head="MaskedLM"):
    if family == "bert":
        return twins(f"BertFor{head}", torch.float32, hidden_size=36, intermediate_size=50)
    return [model.float() for model in modern_twins(f"ModernBertFor{head}", hidden_size=36, norm_bias=True)]


def batch_for(family, padding="right"):
    batch = make_batch(LENGTHS, padding)
    return {name: values for name, values in batch.items() if family == "bert" or name != "token_type_ids"}


@pytest.mark.parametrize("padding", ["none", "right", "left", "holes"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_loss_and_the_gradients_are_those_of_transformers(ran, family, padding):
    models, batch = pair(family), batch_for(family, padding)
    found, expected = (model.train()(**batch).loss for model in models)
    (found + expected).backward()
    assert_close(found, expected, 1e-5)
    assert_same_gradients(*models, 1e-5)
    assert ran == {"Linear", "Norm", "Gelu"} | (set() if padding == "holes" else {"Attention"})


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
def test_transformers_own_classes_get_them_too(ran, tmp_path, family):
    fast, plain = (transformers.AutoModelForMaskedLM.from_pretrained(save_family(family, tmp_path)) for _ in range(2))
    batch = batch_for("modernbert")
    batch["input_ids"] = (batch["input_ids"].clamp(min=5)).where(
        batch["attention_mask"] != 0, plain.config.pad_token_id
    )
    (speed_up(fast).train()(**batch).loss + plain.train()(**batch).loss).backward()
    assert_same_gradients(fast, plain, 1e-5)
    assert ran == {"Linear", "Norm", "Gelu", "Attention"}


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_under_autocast_a_wide_model_takes_them_for_uneven_lengths_and_is_as_exact_as_transformers(
    ran, monkeypatch, family, padding
):
    def gradient(model, is_mixed):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            value = model(**batch_for(family, padding)).loss
        value.backward()
        return torch.cat([parameter.grad.flatten() for _, parameter in sorted(model.named_parameters())])

    monkeypatch.setattr(choice, "HAS_BFLOAT16", True)
    monkeypatch.setattr(choice, "is_narrow", lambda _: False)
    ours, upstream = pair(family)
    exact, peer = gradient(upstream, False), gradient(upstream, True)
    assert (gradient(ours, True) - exact).norm() < 2 * (peer - exact).norm() < 0.2 * exact.norm()
    assert ran == (set() if padding == "none" else {"Norm", "Gelu", "Attention"})


def test_hooks_adapters_and_float64_keep_torchs_operations():
    hooked, adapted = small_model(), peft.get_peft_model(small_model(), peft.LoraConfig(target_modules=["query"]))
    assert choice.ops_for(hooked.bert) is not TORCH
    hooked.bert.encoder.layer[1].output.LayerNorm.register_forward_hook(lambda *_: None)
    assert all(choice.ops_for(model.bert) is TORCH for model in (hooked, adapted, small_model().double()))


def test_kernels_that_give_a_wrong_result_are_not_used(monkeypatch):
    monkeypatch.setattr(functions.activations, "gelu_backward", lambda _, d_x, *__: d_x.fill(0))
    monkeypatch.setattr(choice, "kernels_work", choice.kernels_work.__wrapped__)
    with pytest.warns(UserWarning, match="Gelu differs"):
        assert choice.ops_for(small_model()) is TORCH


def gradients(model, create_graph=False):
    torch.manual_seed(0)
    value = model(**batch_for("bert"), skip_logits=False).loss
    return torch.autograd.grad(value, list(model.parameters()), create_graph=create_graph)


def test_a_gradient_that_can_be_differentiated_has_the_same_dropout(ran):
    model = small_model(**DROPOUT)
    differentiable = gradients(model, create_graph=True)
    assert_close(differentiable, gradients(model), 1e-5)
    assert "Drop" in ran and differentiable[0].requires_grad


def test_the_gradients_are_the_same_on_any_threads_and_after_a_fork():
    (x, weight), attention = (
        torch.randn(2, 96, 96).requires_grad_(),
        functions.Attention(torch.tensor([0, 9, 96]).numpy(), torch.arange(96).numpy(), None, (2, 20, 0.1, 1)),
    )

    def step():
        out = attention(functions.Norm(1e-5)(functions.Linear()(x, weight, None), weight[0], None))
        return [each.tolist() for each in torch.autograd.grad(out.sum(), [x, weight])]

    expected, (receiver, sender) = step(), multiprocessing.Pipe()
    with torch_threads(3):
        assert step() == expected
        child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(step() == expected))
        child.start()
    try:
        assert receiver.poll(60) and receiver.recv()
    finally:
        child.kill()
        child.join()


def test_a_parameters_storage_can_still_be_freed_as_fsdp_does():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((5, 8), (3, 8), (3,)))
    functions.Linear()(x, weight, bias).sum().backward()
    for each in weight, bias:
        each.untyped_storage().resize_(0)
    assert weight.untyped_storage().size() == bias.untyped_storage().size() == 0
