"""A classifier's training step without padding, against transformers' own on the padded batch."""

import pytest
import torch
import transformers
from families import SENTENCES, save_family
from helpers import assert_close

from hf_pcgmlm.model.speed_up import fast_path


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("family", ["roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_loss_and_gradients_are_transformers_own_and_no_layer_sees_padding(tmp_path, family, task):
    model_class = getattr(transformers, f"AutoModelFor{task}")
    folder = save_family(family, tmp_path, model_class)
    model = model_class.from_pretrained(folder).double().train()
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    batch = transformers.AutoTokenizer.from_pretrained(folder)(["we", SENTENCES[-1]], padding=True, return_tensors="pt")
    is_real = batch["attention_mask"].bool()
    labels = torch.tensor([0, 1]) if "Sequence" in task else (batch["input_ids"] % 2).masked_fill(~is_real, -100)

    def step():
        output = model(**batch, labels=labels)
        return output.loss, torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)

    expected = step()
    with fast_path(model):
        assert_close(step(), expected)
        assert model.base_model(**batch)[0][~is_real].any() == (family == "mpnet")
    assert model.base_model(**batch)[0][~is_real].any() and "forward" not in vars(model.base_model)
