"""Each shortcut, forced on at a size that is quick to check."""

import copy

import peft
import pytest
import torch
from helpers import SMALL, assert_close, assert_same_gradients, make_batch, small_model, twins
from reads import device_reads
from runs import DROPOUT
from torch.utils._python_dispatch import TorchDispatchMode

from hf_pcgmlm.model import layout as unpadding
from hf_pcgmlm.model.ops import linear, loss
from hf_pcgmlm.model.ops.linear import drop

LENGTHS = (64, 5, 40, 64, 1, 33, 7, 60, 64, 20)


@pytest.fixture
def shortcuts(monkeypatch):
    monkeypatch.setattr(unpadding, "_BUCKET_COST", 20_000)
    monkeypatch.setattr(loss, "_CHUNK_LOGITS", 25_000)
    monkeypatch.setattr(linear, "_SMALLEST_ONEDNN_PRODUCT", 1)
    monkeypatch.setattr(linear, "PREFER_ONEDNN", torch.backends.mkldnn.is_available())


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.add(str(function))
        self.shapes.add(tuple(getattr(result, "shape", ())))
        return result


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
@pytest.mark.parametrize("padding", ["none", "right", "left", "holes"])
def test_buckets_and_chunks_in_torchs_operations_equal_transformers(shortcuts, dtype, tolerance, padding):
    (ours, upstream), batch = twins(dtype=dtype, vocab_size=700), make_batch(LENGTHS, padding, vocab=700)
    with Recorder() as recorder:
        got = ours(**batch).loss
    expected = upstream(**batch).loss
    assert_close(got, expected, tolerance)
    (got + expected).backward()
    assert_same_gradients(ours, upstream, tolerance)
    assert max(shape[0] for shape in recorder.shapes if shape[1:] == (700,) and shape[0] != 32) <= 25_000 / 700 + 1
    assert ("mkldnn._linear_pointwise.default" in recorder.names) == (linear.PREFER_ONEDNN and dtype == torch.float32)


def test_second_derivatives_work_with_logits_and_are_refused_without(shortcuts):
    (ours, upstream), batch = twins(dtype=torch.float32), make_batch()
    upstream.set_attn_implementation("eager")
    for model in (ours, upstream):
        gradient = torch.autograd.grad(
            model(**batch, skip_logits=False, output_attentions=True).loss, model.parameters(), create_graph=True
        )
        sum(g.square().sum() for g in gradient).backward()
    assert_same_gradients(ours, upstream, 1e-3)
    with pytest.raises(RuntimeError, match="skip_logits"):
        torch.autograd.grad(ours(**batch).loss, ours.parameters(), create_graph=True)


def test_a_retained_graph_gives_the_same_gradient_twice():
    (ours, upstream), batch = twins(), make_batch()
    value = ours(**batch).loss
    value.backward(retain_graph=True)
    value.backward()
    (2 * upstream(**batch).loss).backward()
    assert_same_gradients(ours, upstream)


def test_no_work_goes_to_padding_nor_in_the_last_layer_to_unlabelled_tokens():
    model, batch, rows = small_model(), make_batch(LENGTHS), []
    for layer in model.bert.encoder.layer:
        for module in (layer.attention.self.query, layer.attention.self.key, layer.intermediate.dense):
            module.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model(**batch)
    real, labelled = sum(LENGTHS), (batch["labels"] != -100).sum()
    assert rows == [real, real, real, rows[3], real, rows[3]] and labelled <= rows[3] <= labelled * 17 / 16


def test_on_a_cpu_the_head_meets_few_sizes_and_its_filler_tokens_count_for_nothing():
    (ours, upstream), sizes = twins(), set()
    ours.cls.predictions.transform.dense.register_forward_hook(lambda _, inputs, __: sizes.add(len(inputs[0])))
    ids = torch.randint(5, 100, (8, 64), generator=torch.Generator().manual_seed(0))
    for model in (ours, upstream):
        model.get_output_embeddings().bias.data[0] = -torch.inf
    for count in range(257, 289):
        labels = ids.masked_fill(torch.arange(ids.numel()).view_as(ids) >= count, -100)
        assert_close(ours(ids, labels=labels).loss, upstream(ids, labels=labels).loss)
    assert len(sizes) == 2


def whole_step(model, batch):
    model(**batch).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters(), fused=True).step()


def test_a_whole_step_reads_from_the_device_once():
    model, batch = small_model(**DROPOUT), make_batch(LENGTHS)
    with device_reads() as reads:
        whole_step(model, batch)
    assert reads == ["cpu"]


@pytest.mark.parametrize(
    "read", [lambda x: x.sum().item(), lambda x: x.tolist(), lambda x: x.numpy(), lambda x: x[x > 0], torch.unique]
)
def test_that_count_sees_a_read_in_the_backward_pass(read):
    model, batch = small_model(), make_batch(LENGTHS)
    model.cls.predictions.bias.register_hook(lambda grad: (read(grad), grad)[1])
    with device_reads() as reads:
        whole_step(model, batch)
    assert len(reads) == 2


def test_hooks_on_every_linear_layer_and_embedding_take_effect(shortcuts):
    (ours, upstream), batch = twins(), make_batch(LENGTHS)
    for module in [*ours.modules(), *upstream.modules()]:
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.register_forward_hook(lambda _, __, output: output * 1.5)
    assert_close(ours(**batch).loss, upstream(**batch).loss)


def test_lora_equals_transformers_and_saves_loads_and_merges(shortcuts, tmp_path):
    (ours, upstream), batch = twins(), make_batch(LENGTHS)
    base = copy.deepcopy(ours)
    config = {"target_modules": ["query", "value", "dense"], "init_lora_weights": False}
    ours, upstream = (peft.get_peft_model(model, peft.LoraConfig(**config)) for model in (ours, upstream))
    upstream.load_state_dict(ours.state_dict())
    (ours(**batch).loss + upstream(**batch).loss).backward()
    assert_same_gradients(ours, upstream)
    ours.save_pretrained(tmp_path)
    assert_close(
        peft.PeftModel.from_pretrained(base, tmp_path).merge_and_unload()(**batch).loss, upstream(**batch).loss, 1e-6
    )


@pytest.mark.slow
@pytest.mark.extended
def test_every_layer_is_compiled_and_gives_transformers_gradients():
    (ours, upstream), ran = twins(), []

    def backend(graph, inputs):
        names = [getattr(node.target, "__name__", "") for node in graph.graph.nodes]
        inner = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: ran.extend(names) or inner(*arguments)

    torch.compiler.reset()
    compiled, depth = torch.compile(ours, backend=backend), SMALL["num_hidden_layers"]
    for batch in (make_batch(), make_batch(LENGTHS)):
        ran.clear()
        (compiled(**batch).loss + upstream(**batch).loss).backward()
        assert (ran.count("layer_norm"), ran.count("gelu")) == (2 * depth + 2, depth + 1)
        assert ran.count("scaled_dot_product_attention") >= depth
    assert_same_gradients(ours, upstream)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 1.0])
def test_dropout_has_torchs_distribution_and_follows_its_seed(p):
    module, x = torch.nn.Dropout(p), torch.ones(1_000_001)
    torch.manual_seed(0)
    out = drop(module, x)
    lanes = (out[:-1] == 0).double().view(-1, 4)  # the four decisions of a word
    assert (lanes.mean(0) - p).abs().max() <= 4 * (p * (1 - p) / len(lanes)) ** 0.5
    if p < 1:
        assert out.max().item() == pytest.approx(1 / (1 - p), rel=1e-4)
        assert (torch.corrcoef(lanes.T) - torch.eye(4)).abs().max() < 0.01
        assert not torch.equal(drop(module, x), out)
    torch.manual_seed(0)
    assert_close(drop(module, x, residual=x), out + 1, 1e-6)
    assert torch.equal(drop(module.eval(), x), x)


@pytest.mark.parametrize("kind", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
@pytest.mark.slow
def test_dropout_spreads_the_loss_as_transformers_does(kind):
    batch = make_batch()
    torch.manual_seed(0)
    with torch.no_grad():
        ours, upstream = (torch.stack([model(**batch).loss for _ in range(300)]) for model in twins(**{kind: 0.2}))
    assert (
        abs(ours.mean() - upstream.mean()) < 4 * upstream.std() * (2 / 300) ** 0.5
        and 0.8 < ours.std() / upstream.std() < 1.25
    )


def test_checkpointing_replays_the_same_dropout():
    plain, checkpointed = (small_model(hidden_dropout_prob=0.1, attention_probs_dropout_prob=0.1) for _ in range(2))
    checkpointed.gradient_checkpointing_enable()
    for model in (plain, checkpointed):
        torch.manual_seed(0)
        model(**make_batch()).loss.backward()
    assert_same_gradients(checkpointed, plain, 1e-7)
