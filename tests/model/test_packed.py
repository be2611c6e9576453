"""Concatenated sequences, and the accelerators' layout, taken on a CPU."""

import logging

import pytest
import torch
import transformers
from helpers import assert_close, assert_same_gradients, make_rows, modern_twins, scramble, small_model, twins

import hf_pcgmlm as pcg
from hf_pcgmlm.model import packed as inputs
from hf_pcgmlm.model.ops import attention as varlen
from hf_pcgmlm.training.objectives import MLM

SEQUENCES = [*make_rows(9, shortest=0, longest=38), [7]]
PAIRS = {"bert": twins, "modernbert": lambda: modern_twins(attention_bias=True)}
CPU = torch.device("cpu")


def collated(tok, sequences, **settings):
    collator = pcg.PCGMLMCollator(tok, mlm_probability=0.4, seed=0, **settings)
    collator.set_epoch(0)
    return dict(collator(sequences))


def one_by_one(upstream, tok, sequences):
    """Transformers' loss over the sequences, each run alone. Its gradients are left on the model."""
    batches = [batch for text in sequences if ((batch := collated(tok, [text]))["labels"] != -100).any()]
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    loss = sum(upstream(**batch).loss * count for batch, count in zip(batches, counts, strict=True)) / sum(counts)
    loss.backward()
    return loss


def by_loops(q, k, v, bounds_q, bounds_k, longest_q, longest_k, window_size=(-1, -1)):
    """`varlen_attn` as its documentation defines it."""
    assert bounds_q.dtype == torch.int32 and bounds_q.equal(bounds_k) and bounds_q[0] == 0 and bounds_q[-1] == len(q)
    assert bounds_q.diff().min() >= 0 and bounds_q.diff().max() <= longest_q == longest_k
    by_loops.shapes.add((*q.shape, len(bounds_q), longest_q))
    outputs = []
    for start, end in zip(bounds_q.tolist(), bounds_q[1:].tolist(), strict=False):
        scores = torch.einsum("qhd,khd->hqk", q[start:end], k[start:end]) / q.shape[-1] ** 0.5
        if window_size != (-1, -1):
            near = torch.ones(end - start, end - start).triu(-window_size[0]).tril(window_size[1])
            scores = scores.masked_fill(near == 0, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[start:end]))
    return torch.cat(outputs)


@pytest.fixture(params=["cpu", "rounded", "kernel"])
def backend(request, monkeypatch):
    by_loops.shapes = set()
    varlen._passes.cache_clear()
    varlen._warned.clear()
    if request.param != "cpu":
        monkeypatch.setattr(inputs, "ROUNDED_ON", {"cpu"})
    if request.param == "kernel":
        monkeypatch.setitem(varlen.KERNELS, ("cpu", torch.float64), by_loops)
    yield request.param
    varlen._passes.cache_clear()


@pytest.mark.parametrize("form", ["flat", "bounds", "concatenated in two", "padded", "padded on the left"])
@pytest.mark.parametrize("kind", PAIRS)
def test_packed_equals_one_by_one(upstream_in_float64, tok, monkeypatch, backend, kind, form):
    (ours, upstream), sequences = PAIRS[kind](), SEQUENCES[:-1] * 2 if form == "concatenated in two" else SEQUENCES
    monkeypatch.setattr(tok, "padding_side", "left" if "left" in form and kind == "modernbert" else "right")
    batch = collated(tok, sequences, padding_free="padded" not in form)
    if form == "bounds":
        del batch["position_ids"]
        batch["cu_seq_lens_q"] = torch.tensor([0, *map(len, sequences)]).cumsum(0).int()
    if form == "concatenated in two":
        batch = {name: column.view(2, -1) for name, column in batch.items()}
    loss = ours(**batch).loss
    tolerance = 1e-5 if tok.padding_side == "left" else 1e-9  # rotary angles are in float32, and these are shifted
    assert_close(loss, one_by_one(upstream, tok, sequences), tolerance)
    loss.backward()
    assert_same_gradients(ours, upstream, tolerance)
    assert any(shape[0] > 24 for shape in by_loops.shapes) == (backend == "kernel")


@pytest.mark.parametrize("name", ["Model", "ForMaskedLM", "ForTokenClassification", "ForSequenceClassification"])
@pytest.mark.parametrize("asked", [{}, {"output_attentions": True}, {"output_hidden_states": True}])
def test_every_class_keeps_the_sequences_of_transformers_flattening_collator_apart(upstream_in_float64, name, asked):
    for ours, upstream in (twins(f"Bert{name}"), modern_twins(f"ModernBert{name}")):
        alone = [upstream.eval()(torch.tensor([text]))[0] for text in SEQUENCES]
        expected = (
            alone[0] if "Sequence" in name else torch.cat(alone, 1)
        )  # a concatenation gets one label, by its first token
        for flash in (False, True):
            collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash)
            batch = collator([{"input_ids": text} for text in SEQUENCES])
            del batch["labels"]
            assert_close(ours.eval()(**batch, **asked)[0], expected)


def test_electra_samples_and_scores_a_sequence_alike_packed_or_padded(tok):
    model = scramble(small_model(pcg.PCGElectraForPreTraining)).double()
    padded, flat = collated(tok, SEQUENCES), collated(tok, SEQUENCES, padding_free=True)
    assert model(**flat).corrupted_ids[0].equal(model(**padded).corrupted_ids[padded["attention_mask"] != 0])
    assert_close(model(**flat).loss, model(**padded).loss)


@pytest.mark.parametrize("backend", ["kernel"], indirect=True)
@pytest.mark.parametrize("fault", [lambda *given, **_: given[2] + 0 * given[0] * given[1], lambda *_, **__: 1 / 0])
def test_a_kernel_that_is_wrong_or_fails_is_dropped_with_one_warning(
    upstream_in_float64, tok, monkeypatch, caplog, backend, fault
):
    monkeypatch.setitem(varlen.KERNELS, ("cpu", torch.float64), fault)
    ours, upstream = modern_twins()
    with caplog.at_level(logging.WARNING):
        losses = [ours(**collated(tok, SEQUENCES)).loss for _ in range(2)]
    assert_close(losses[1], one_by_one(upstream, tok, SEQUENCES))
    assert caplog.text.count("kernel is not used") == 1


@pytest.mark.parametrize("backend", ["kernel"], indirect=True)
def test_dropout_and_checkpointing_beside_the_kernel(tok, backend):
    twins(attention_probs_dropout_prob=0.5)[0](**collated(tok, SEQUENCES))
    assert not by_loops.shapes  # the kernel has none
    ours, upstream = twins()
    ours.gradient_checkpointing_enable()
    ours(**collated(tok, SEQUENCES)).loss.backward()
    one_by_one(upstream, tok, SEQUENCES)
    assert_same_gradients(ours, upstream)


def padded_batches(tok, model, count):
    for seed in range(count):
        batch = collated(tok, make_rows(32, seed, shortest=3, longest=60))
        yield {**batch, **MLM.host_work(model, CPU)(batch)}


@pytest.mark.parametrize("backend", ["rounded"], indirect=True)
@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.slow
@pytest.mark.extended
def test_200_padded_batches_have_few_shapes_and_compile_the_whole_encoder_at_most_8_times(tok, backend, kind):
    model, graphs = PAIRS[kind]()[0].float(), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    shapes, spare = set(), []
    with torch.no_grad():
        for batch in padded_batches(tok, model, 200):
            loss = compiled(**batch).loss
            shapes.add(batch["layout"].keys.shapes[0])
            spare.append(len(batch["layout"].kept) / batch["attention_mask"].sum())
        assert_close(loss, model(**batch).loss, 1e-5)
    attentions = [str(graph.graph).count("target=torch._C._nn.scaled_dot_product_attention") for graph in graphs]
    assert len(graphs) <= 8 and set(attentions) - {0} == {model.config.num_hidden_layers}
    assert len(shapes) <= 8 and sum(spare) / len(spare) < 1.15
