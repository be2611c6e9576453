"""Each private API of torch and transformers that we use still exists and means what we take it to mean."""

import pytest
import torch
import transformers
from helpers import SMALL, assert_close
from torch.nn.modules import module as torch_module

from hf_pcgmlm.model.ops import internals

OWN_HOOKS = ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]


@pytest.mark.parametrize("kind", OWN_HOOKS)
@pytest.mark.parametrize("for_all_modules", [False, True])
def test_every_kind_of_hook_is_seen(monkeypatch, kind, for_all_modules):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)
    module = torch.nn.Linear(1, 1)
    owner, name = (torch_module, f"register_module_{kind}") if for_all_modules else (module, f"register_{kind}")
    with getattr(owner, name)(print):
        assert internals.has_hooks(module)
        assert internals.has_forward_hooks(module) == (kind == "forward_hook" and not for_all_modules)
    assert not internals.has_hooks(module)


def test_a_function_transform_counts_as_capturing():
    assert torch.func.vmap(lambda x: x + internals.is_capturing())(torch.zeros(1)) == 1
    assert not internals.is_capturing()


def test_the_version_of_a_tensor_changes_with_its_values():
    x = torch.zeros(2)
    before = internals.tensor_version(x)
    x[0] = 1
    assert internals.tensor_version(x) != before


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_onednns_linear_layer_equals_torchs():
    x, weight, bias = torch.rand(5, 4), torch.rand(3, 8)[:, ::2], torch.rand(3)
    assert internals.HAS_ONEDNN_LINEAR
    assert_close(internals.onednn_linear(x, weight, bias), x @ weight.T + bias, 1e-5)


def test_transformers_marks_loaded_parameters_and_keeps_each_layers_checkpoint_function(tmp_path):
    transformers.BertModel(transformers.BertConfig(**SMALL)).save_pretrained(tmp_path)
    model = transformers.BertModel.from_pretrained(tmp_path).train()
    assert all(map(internals.is_loaded, model.parameters())) and not internals.is_loaded(torch.zeros(1))
    assert internals.checkpoint_function(model.encoder.layer[0]) is None
    model.gradient_checkpointing_enable()
    assert internals.checkpoint_function(model.encoder.layer[0])(torch.neg, torch.ones(1, requires_grad=True)) == -1
