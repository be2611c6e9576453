import json

import pytest
import torch
import transformers
from helpers import VOCAB, assert_close, assert_same_gradients, make_batch, modern_config, modern_twins
from test_initialization import IDS, favourite_offsets

import hf_pcgmlm as pcg
from hf_pcgmlm.model import layout as unpadding

LENGTHS = (40, 5, 33, 40, 1, 17)
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


def batch_of(*arguments):
    return {name: values for name, values in make_batch(*arguments).items() if name != "token_type_ids"}


@pytest.mark.parametrize("padding", ["none", "right", "left", "holes"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        BIASES,
        {"decoder_bias": False, "tie_word_embeddings": False, "global_rope_theta": 50.0, "local_rope_theta": 7.0},
    ],
    ids=["plain", "biases", "untied"],
)
def test_the_loss_and_every_gradient_equal_transformers(upstream_in_float64, monkeypatch, padding, settings):
    monkeypatch.setattr(unpadding, "_BUCKET_COST", 20_000)
    (ours, upstream), batch = modern_twins(**settings), batch_of(LENGTHS, padding)
    got, expected = ours(**batch), upstream(**batch)
    assert got.logits is None
    assert_close(got.loss, expected.loss)
    (got.loss + expected.loss).backward()
    assert_same_gradients(ours, upstream)
    real = batch["attention_mask"] != 0
    assert_close(ours.eval()(**batch).logits[real], expected.logits[real])


def test_against_transformers_as_it_is_the_gap_is_its_rounding():
    (ours, upstream), batch = modern_twins(**BIASES), batch_of(LENGTHS)
    (ours(**batch).loss + upstream(**batch).loss).backward()
    assert_same_gradients(ours, upstream, 1e-6)


@pytest.mark.parametrize("padding", ["none", "right", "left"])
def test_bfloat16_on_a_cpu_is_as_near_to_float64_as_transformers_is_without_the_slow_kernel(monkeypatch, padding):
    def gradients(model, low):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=low):
            model(**batch_of(LENGTHS, padding)).loss.backward()
        return torch.cat([parameter.grad.flatten() for _, parameter in sorted(model.named_parameters())])

    ours, upstream = modern_twins(**BIASES)
    exact, peer = gradients(upstream, False), gradients(upstream.float(), True)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert (gradients(ours.float(), True) - exact).norm() < 2 * (peer - exact).norm() < 0.2 * exact.norm()


def test_states_attentions_given_positions_and_sparse_prediction_are_transformers(upstream_in_float64):
    (ours, upstream), batch = modern_twins(sparse_prediction=True), batch_of(LENGTHS, "none")
    upstream.set_attn_implementation("eager")
    asked = {"output_hidden_states": True, "output_attentions": True, "position_ids": 3 * torch.arange(40)[None]}
    got, expected, real = ours.eval()(**batch, **asked), upstream(**batch, **asked), batch["attention_mask"] != 0
    assert_close(got.logits, expected.logits, 1e-5)  # its eager softmax is in float32
    assert_close([x[real] for x in got.hidden_states], [x[real] for x in expected.hidden_states], 1e-5)
    assert_close(*([x.transpose(1, 2)[real] for x in each.attentions] for each in (got, expected)), 1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SequenceClassification", {}),
        ("SequenceClassification", {"classifier_pooling": "mean"}),
        ("TokenClassification", {}),
    ],
)
def test_the_classifiers_equal_transformers(upstream_in_float64, name, settings):
    (ours, upstream), batch = modern_twins(f"ModernBertFor{name}", num_labels=3, **settings), batch_of(LENGTHS)
    tags = batch["labels"].where(batch["labels"] < 0, batch["labels"] % 3)
    batch["labels"] = tags if "Token" in name else torch.arange(len(LENGTHS)) % 3
    (ours(**batch).loss + upstream(**batch).loss).backward()
    assert_same_gradients(ours, upstream)


@pytest.mark.parametrize("name", ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"])
def test_it_saves_transformers_own_files_and_opens_them(tmp_path, name):
    ours, upstream = modern_twins(f"ModernBert{name}")
    for folder, model in {"ours": ours, "upstream": upstream}.items():
        model.save_pretrained(tmp_path / folder)
    files = [
        {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()} for folder in ("ours", "upstream")
    ]
    assert files[0] == files[1] and json.loads(files[0]["config.json"])["architectures"] == [f"ModernBert{name}"]
    assert_close(type(ours).from_pretrained(tmp_path / "upstream").state_dict(), upstream.state_dict(), 0)


def test_a_missing_head_is_made_afresh_and_the_embedding_matrix_is_kept(tmp_path):
    encoder = modern_twins("ModernBertModel")[0]
    encoder.save_pretrained(tmp_path)
    model = pcg.PCGModernBertForMaskedLM.from_pretrained(tmp_path)
    assert_close(model.model.state_dict(), encoder.state_dict(), 0)
    assert model.decoder.weight is model.get_input_embeddings().weight and not model.decoder.bias.any()
    assert model.head.norm.weight.eq(1).all() and 0 < model.head.dense.weight.std() < 0.02


def test_what_it_cannot_honour_is_refused():
    with pytest.raises(ValueError, match="rope_type"):
        pcg.PCGModernBertModel(modern_config(rope_scaling={"rope_type": "linear", "factor": 2.0}))
    with pytest.raises(ValueError, match="attention_bias"):
        pcg.init_neighbours(pcg.PCGModernBertModel(modern_config()))


def test_in_transformers_model_each_head_starts_on_its_neighbour_and_the_decoder_on_the_counts():
    torch.manual_seed(0)
    settings = modern_config(hidden_size=128, num_attention_heads=4, attention_bias=True, attn_implementation="eager")
    model = pcg.init_neighbours(transformers.ModernBertForMaskedLM(settings), [9, 19, *[0] * (VOCAB - 2)])
    for weights in model(IDS, output_attentions=True).attentions:
        offsets, share = favourite_offsets(weights)
        assert offsets == [1, -1, 2, -2] and share > 0.3
    assert_close(model.decoder.bias[:3].exp(), torch.tensor([10, 20, 1]) / (VOCAB + 28), 1e-6)


@pytest.mark.hub
def test_the_public_model_gives_transformers_logits():
    name = "answerdotai/ModernBERT-base"
    texts = ["The capital of France is [MASK].", "A longer text, beyond one window. " * 14]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        kinds = pcg.PCGModernBertForMaskedLM, transformers.ModernBertForMaskedLM
        ours, upstream = (kind.from_pretrained(name)(**batch).logits[batch["attention_mask"] != 0] for kind in kinds)
    assert_close(ours, upstream, 5e-3)


@pytest.mark.parametrize("change", ["none", "hooks", "frozen embeddings", "few tokens"])
def test_hooks_and_frozen_embeddings_give_the_gradients_of_transformers(upstream_in_float64, change):
    (ours, upstream), batch = modern_twins(**BIASES), batch_of((9, 4) if change == "few tokens" else LENGTHS)
    for model in (ours, upstream):
        model.get_input_embeddings().requires_grad_(change != "frozen embeddings")
        for layer in model.model.layers if change == "hooks" else ():
            for linear in (layer.attn.Wqkv, layer.mlp.Wi):
                linear.register_forward_hook(lambda _, __, output: 1.5 * output)
    (ours(**batch).loss + upstream(**batch).loss).backward()
    assert_same_gradients(ours, upstream)


def test_second_derivatives_pass_through_the_rotary_embedding(upstream_in_float64):
    (ours, upstream), batch = modern_twins(**BIASES), batch_of(LENGTHS, "none")
    upstream.set_attn_implementation("eager")
    for model, more in ((ours, {"skip_logits": False}), (upstream, {})):
        loss = model(**batch, **more, output_attentions=True).loss
        sum(g.square().sum() for g in torch.autograd.grad(loss, model.parameters(), create_graph=True)).backward()
    assert_same_gradients(ours, upstream, 1e-4)  # transformers' eager softmax is in float32
