"""Our model beside transformers', and beside the formula."""

import copy
import pickle

import numpy as np
import oracle
import pytest
import torch
import transformers
from helpers import SMALL, VOCAB, assert_close, assert_same_gradients, make_batch, scramble, small_model, twins
from scipy.special import erf

from hf_pcgmlm import (
    PCG32,
    BertConfig,
    BertEncoder,
    BertForMLM,
    BertLayer,
    PCGBertConfig,
    PCGBertForMaskedLM,
    load_hf_bert,
    mlm_batch,
)

CFG = BertConfig(VOCAB, 64, 32, 4, 2, 48, dropout=0.0)


@pytest.mark.parametrize("padding", ["none", "right", "left", "holes"])
@pytest.mark.parametrize("mode", ["eval", "train", "train with logits", "checkpointed"])
def test_logits_loss_and_every_gradient_equal_transformers(padding, mode):
    (ours, upstream), batch = twins(), make_batch(padding=padding)
    ours.train(mode != "eval")
    if mode == "checkpointed":
        ours.gradient_checkpointing_enable()
    got, expected = ours(**batch, **({"skip_logits": False} if "logits" in mode else {})), upstream(**batch)
    if mode in ("train", "checkpointed"):
        assert got.logits is None
    else:
        real = batch["attention_mask"] != 0
        assert_close(got.logits[real], expected.logits[real])
        assert got.logits.isfinite().all()
    assert_close(got.loss, expected.loss)
    (got.loss * 3 + expected.loss * 3).backward()
    assert_same_gradients(ours, upstream)


def test_the_plain_module_equals_transformers_and_takes_arrays(tok):
    _, upstream = twins()
    ours, batch = load_hf_bert(BertForMLM(CFG).double(), upstream.state_dict()), make_batch()
    arrays = [batch[name].numpy() for name in ("input_ids", "token_type_ids", "attention_mask", "labels")]
    (logits, loss), expected, real = ours(*arrays), upstream(**batch), batch["attention_mask"] != 0
    assert_close((logits[real], loss), (expected.logits[real], expected.loss))
    (loss + expected.loss).backward()
    assert_same_gradients(ours, upstream)
    assert ours(mlm_batch(tok, ["w5 w6"], 8, 0.5, PCG32(0))["input_ids"])[1] is None


def test_one_layer_equals_the_formula_in_numpy():
    layer = scramble(BertLayer(CFG)).double()
    w = {name: tensor.numpy() for name, tensor in layer.state_dict().items()}
    x, real = np.random.default_rng(0).normal(size=(2, 5, 32)), np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])

    def dense(name, h):
        return h @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, h):
        return (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-12) * w[f"{name}.weight"] + w[
            f"{name}.bias"
        ]

    q, k, v = (dense(f"attention.self.{name}", x).reshape(2, 5, 4, 8) for name in ("query", "key", "value"))
    weights = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(8)) * real[:, None, None]
    context = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v).reshape(2, 5, 32)
    h = norm("attention.output.LayerNorm", x + dense("attention.output.dense", context))
    up = dense("intermediate.dense", h)
    h = norm("output.LayerNorm", h + dense("output.dense", up * (1 + erf(up / np.sqrt(2))) / 2))
    assert_close(layer(x, real)[real != 0], torch.from_numpy(h[real != 0]), 1e-12)


def test_fresh_weights_are_pcg32_normals_in_plain_modules_too():
    plain, rng = BertForMLM(CFG), oracle.Pcg(oracle.mix64(oracle.G), 1)
    for name, parameter in plain.named_parameters():
        if parameter.ndim == 2:
            expected = torch.tensor([x * 0.02 for _ in range(parameter.numel() // 2) for x in rng.normal_pair()])
            assert_close(parameter.flatten(), expected, 1e-8)
        else:
            assert (parameter == name.endswith("LayerNorm.weight")).all()
    assert_close(small_model().state_dict(), plain.state_dict(), 0)
    assert small_model(initializer_range=0.06).get_input_embeddings().weight.std().item() == pytest.approx(
        0.06, rel=0.05
    )
    assert not torch.equal(
        BertEncoder(CFG, PCG32(1)).embeddings.word_embeddings.weight, plain.bert.embeddings.word_embeddings.weight
    )


def test_without_an_init_seed_weights_follow_torch():
    def table(seed):
        torch.manual_seed(seed)
        return small_model(init_seed=None).get_input_embeddings().weight

    assert torch.equal(table(1), table(1)) and not torch.equal(table(1), table(2))


@pytest.mark.parametrize("training", [True, False])
def test_a_label_on_padding_gets_transformers_loss(training):
    (ours, upstream), batch = twins(), make_batch()
    batch["labels"][2, -1] = 7
    assert_close(ours.train(training)(**batch).loss, upstream(**batch).loss)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("total", [None, 0])
def test_without_labels_the_loss_and_all_gradients_are_zero(training, total):
    model, batch = small_model().train(training), make_batch()
    batch["labels"][:] = -100
    batch["attention_mask"][1] = 0
    loss = model(**batch, num_items_in_batch=total).loss
    loss.backward()
    assert loss == 0 and all(not p.grad.any() and not p.grad.is_sparse for p in model.parameters())


def test_accumulated_halves_equal_the_whole_batch():
    (ours, upstream), batch = twins(), make_batch()
    for half in (slice(0, 1), slice(1, 4)):
        ours(
            **{k: v[half] for k, v in batch.items()}, num_items_in_batch=(batch["labels"] != -100).sum()
        ).loss.backward()
    upstream(**batch).loss.backward()
    assert_same_gradients(ours, upstream)


def test_embeddings_positions_states_and_attentions_equal_transformers():
    (ours, upstream), batch = twins(), make_batch()
    upstream.set_attn_implementation("eager")
    batch["inputs_embeds"] = upstream.get_input_embeddings()(batch.pop("input_ids")).detach()
    batch["position_ids"], real = torch.arange(14).flip(0)[None] + 5, batch["attention_mask"] != 0
    expected = upstream(**batch, output_hidden_states=True, output_attentions=True)
    assert_close(
        [h[real] for h in ours(**batch, output_hidden_states=True).hidden_states],
        [h[real] for h in expected.hidden_states],
    )
    assert_close(ours(**batch, output_attentions=True).attentions, expected.attentions)
    assert_close(ours.eval()(**batch, return_dict=False)[0], expected.loss)


@pytest.mark.parametrize("padding", ["right", "left"])
def test_the_encoder_and_its_pooler_equal_transformers(padding):
    (ours, upstream), batch = twins("BertModel"), make_batch(padding=padding)
    del batch["labels"]
    got, expected, real = ours(**batch), upstream(**batch), batch["attention_mask"] != 0
    assert_close((got[0][real], got.pooler_output), (expected[0][real], expected.pooler_output))


def test_a_mask_for_each_query_is_honoured():
    (ours, upstream), ids = twins(), make_batch()["input_ids"]
    causal = torch.ones(4, 1, 14, 14, dtype=torch.bool).tril()
    for mask in (causal, causal[:, 0].long()):
        assert_close(ours(ids, mask).logits, upstream(ids, causal).logits)


@pytest.mark.parametrize("size", [100, 130])
def test_resizing_keeps_the_tie_and_the_decoder_bias(tmp_path, size):
    model = scramble(small_model())
    bias = model.cls.predictions.bias.detach().clone()
    model.resize_token_embeddings(size)
    model(**make_batch(vocab=size)).loss.backward()
    model.save_pretrained(tmp_path)
    for resized in (model, transformers.BertForMaskedLM.from_pretrained(tmp_path)):
        head = resized.cls.predictions
        assert head.decoder.weight is resized.get_input_embeddings().weight and head.decoder.bias is head.bias
        assert len(head.bias) == size and torch.equal(head.bias[:100], bias[:100])


@pytest.mark.parametrize("how", ["autocast", "weights", "float16"])
def test_low_precision_stays_near_float32(how):
    (ours, upstream), batch = twins(dtype=torch.float32), make_batch()
    with torch.autocast("cpu", torch.float16 if how == "float16" else torch.bfloat16, enabled=how != "weights"):
        loss = (ours.bfloat16() if how == "weights" else ours)(**batch).loss
    expected = upstream(**batch).loss
    (loss + expected).backward()
    assert_close(loss, expected, 0.05)
    assert_same_gradients(ours.float(), upstream, 0.03)


def test_copies_and_pickles_give_the_same_loss():
    model, batch = small_model(), make_batch()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.load_state_dict(model.state_dict())
        assert twin(**batch).loss == model(**batch).loss


@pytest.mark.parametrize(
    "setting",
    [
        {"is_decoder": True},
        {"hidden_act": "relu"},
        {"tie_word_embeddings": False},
        {"position_embedding_type": "relative_key"},
    ],
)
def test_a_setting_that_cannot_be_honoured_is_an_error(tmp_path, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PCGBertConfig(**SMALL, **setting)
    small_model().save_pretrained(tmp_path)
    transformers.BertConfig(**SMALL, **setting).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=next(iter(setting))):
        PCGBertForMaskedLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_ids": [[2, 500]]}, "500.*120"),
        ({"input_ids": [[5] * 65]}, "65.*64"),
        ({"input_ids": [[5]], "labels": [[130]]}, "130.*120"),
        ({"input_ids": [[5]], "token_type_ids": [[2]]}, "token_type_ids"),
        ({"input_ids": [[5]], "attention_mask": [[1, 1]]}, "attention_mask"),
        ({"input_ids": [[5]], "encoder_hidden_states": [[1]]}, "encoder_hidden_states"),
        ({}, "exactly one"),
    ],
)
def test_bad_inputs_give_the_value_and_the_limit(inputs, cause):
    with pytest.raises(ValueError, match=cause):
        small_model()(**{name: torch.tensor(value) for name, value in inputs.items()})


@pytest.mark.parametrize(
    ("name", "count", "labels"),
    [
        ("Sequence", 3, torch.tensor([0, 2, 1, 1])),
        ("Sequence", 1, torch.tensor([0.5, -1, 2, 0]).double()),
        ("Sequence", 2, torch.tensor([[0, 1], [1, 1], [0, 0], [1, 0]]).double()),
        ("Token", 3, make_batch(vocab=3)["labels"]),
    ],
)
@pytest.mark.parametrize("padding", ["right", "left"])
def test_classifiers_equal_transformers_under_accumulation(name, count, labels, padding):
    ours, upstream = twins(f"BertFor{name}Classification", num_labels=count)
    batch = {**make_batch(padding=padding), "labels": labels}
    expected, real = upstream(**batch), batch["attention_mask"] != 0 if name == "Token" else slice(None)
    assert_close((ours(**batch).logits[real], ours(**batch).loss), (expected.logits[real], expected.loss))
    for half in (slice(0, 1), slice(1, 4)):
        ours(**{k: v[half] for k, v in batch.items()}, num_items_in_batch=(labels != -100).sum()).loss.backward()
    expected.loss.backward()
    assert_same_gradients(ours, upstream)
