"""The backend that runs a checkpoint on the CPU kernels, beside transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from helpers import SMALL, VOCAB, approximately, make_rows, make_tokenizer, modern_config, scramble
from safetensors.torch import load_file, save_file

from pcgmlm_runtime import Predictor, UsageError, loading
from pcgmlm_runtime.arrays import Packed, flattened, lengths_of, offsets_of
from pcgmlm_runtime.backends.kernels import KernelBackend
from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16

BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)
CONFIGS = {
    "bert": transformers.BertConfig(**{**SMALL, "hidden_size": 36, "intermediate_size": 50}),
    "modernbert": modern_config(hidden_size=36),
    "modernbert with biases": modern_config(classifier_pooling="mean", **BIASES),
}


def saved(folder, name="bert", head="Sequence"):
    model = scramble(getattr(transformers, f"AutoModelFor{head}Classification").from_config(CONFIGS[name])).eval()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return model


def packed(rows):
    return Packed(flattened(rows), offsets_of(lengths_of(rows)))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("head", ["Sequence", "Token"])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_are_those_of_transformers_and_the_same_in_any_batch_on_any_threads(tmp_path, name, head):
    model, rows = saved(tmp_path, name, head), make_rows(40, shortest=0, longest=62)
    one, three = (Predictor(tmp_path, threads=count).model.backend for count in (1, 3))
    assert isinstance(one, KernelBackend)
    alone = np.concatenate([one(packed([row])) for row in rows])
    with torch.no_grad():
        expected = torch.cat([model(torch.tensor([row])).logits.view(-1, 2) for row in rows])
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    assert np.array_equal(one(packed(rows)), alone) and np.array_equal(three(packed(rows)), alone)


@pytest.mark.parametrize("bad", [-1, VOCAB])
def test_an_id_outside_the_vocabulary_is_an_error(tmp_path, bad):
    saved(tmp_path)
    with pytest.raises(UsageError, match=f"holds {bad}, but .* has the ids 0 to {VOCAB - 1}"):
        Predictor(tmp_path).model.backend(packed([[2, bad, 3]]))


CHANGES = {
    "another activation": lambda folder: edit(folder / "config.json", hidden_act="relu"),
    "a setting that overrides tokenizer.json": lambda folder: edit(
        folder / "tokenizer_config.json", do_lower_case=False
    ),
    "bfloat16": lambda folder: save_file(
        {name: x.bfloat16() for name, x in load_file(folder / "model.safetensors").items()},
        folder / "model.safetensors",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_they_cannot_run_goes_to_torch(tmp_path, change):
    saved(tmp_path)
    CHANGES[change](tmp_path)
    expected = transformers.pipeline("text-classification", str(tmp_path), dtype="float32")("W5 w6")[0]
    assert Predictor(tmp_path).predict("W5 w6") == approximately({"text": "W5 w6", **expected})
    with pytest.raises(UsageError, match="the kernels cannot run"):
        Predictor(tmp_path, backend="kernels")


@pytest.mark.parametrize("setting", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"intermediate_size": 8}])
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, setting):
    saved(tmp_path)
    edit(tmp_path / "config.json", **setting)
    with pytest.raises(UsageError, match="model.safetensors"):
        Predictor(tmp_path)


def test_a_pair_gets_no_token_types_where_the_tokenizer_gives_none(tmp_path):
    model, pair = saved(tmp_path), {"text": "w5 w6", "text_pair": "w7"}
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path)(**pair, return_tensors="pt")
    expected = model(**batch).logits.softmax(-1).max().item()
    assert "token_type_ids" not in batch
    assert Predictor(tmp_path, backend="kernels").predict(pair)["score"] == pytest.approx(expected)


def test_a_machine_with_a_gpu_uses_torch(tmp_path, monkeypatch):
    saved(tmp_path)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    assert loading.open_light(tmp_path, None, None) is None and loading.open_light(tmp_path, "kernels", None)


@pytest.mark.parametrize("name", CONFIGS)
def test_bfloat16_is_close_to_float32_and_the_same_in_any_batch(tmp_path, name):
    saved(tmp_path, name)
    rows = make_rows(20, shortest=1, longest=62)
    exact, rounded = (Predictor(tmp_path, precision=each).model.backend for each in (None, "bfloat16"))
    error = np.abs(rounded(packed(rows)) - exact(packed(rows))).max()
    assert error < 0.02 and (error > 0) == HAS_BFLOAT16
    assert np.array_equal(rounded(packed(rows)), np.concatenate([rounded(packed([row])) for row in rows]))
    with pytest.raises(UsageError, match="precision must be one of float32, bfloat16"):
        Predictor(tmp_path, precision="int4")
