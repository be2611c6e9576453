"""Each CPU kernel beside torch in float64, on odd sizes. Every array lies between guards of NaN."""

import os
import platform
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, run_python
from hypothesis import example, given
from hypothesis import strategies as st

from pcgmlm_runtime.kernels import ABSENT, activations, attention, dropout, loss, norms, products
from pcgmlm_runtime.kernels.assistants import assisted
from pcgmlm_runtime.kernels.compiling import HAS_BFLOAT16
from pcgmlm_runtime.kernels.threads import ONE_THREAD

GUARD = 64
sizes, rows = st.integers(1, 70), st.integers(0, 140)


class Arrays:
    """Random matrices. A read beyond one spoils a result, and a write is found at the end."""

    def __init__(self):
        self.rng, self.memories = np.random.default_rng(0), []

    def new(self, *shape):
        self.memories.append(memory := np.full(int(np.prod(shape)) + 2 * GUARD, np.nan, np.float32))
        return memory[GUARD:-GUARD].reshape(shape)

    def __call__(self, *shape):
        (array := self.new(*shape))[:] = self.rng.normal(size=shape)
        return array

    def output_of(self, kernel, shapes, *arguments, start=np.nan):
        """Return what a kernel writes into its first arguments, which must not depend on the threads."""
        runs = []
        for count in (1, 3):
            runs.append(outputs := [self.new(*shape) for shape in shapes])
            outputs[0][:] = start
            with assisted(count) as threads:
                kernel(threads, *outputs, *arguments)
        assert all(map(np.array_equal, *runs))
        return runs[0]


@contextmanager
def guarded():
    yield (arrays := Arrays())
    assert all(np.isnan(each[:GUARD]).all() and np.isnan(each[-GUARD:]).all() for each in arrays.memories)


def exact(*arrays):
    return [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in arrays]


def assert_near(found, expected, tolerance=2e-5):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other.detach().numpy(), rtol=tolerance, atol=tolerance)


@given(
    rows,
    st.integers(0, 70),
    sizes,
    st.booleans(),
    st.sampled_from(["rows", "columns", "packed"]),
    st.booleans(),
    st.booleans(),
)
@example(1100, 530, 401, False, "columns", True, False)
@example(53, 600, 1001, True, "rows", True, True)
@example(7, 1030, 500, False, "packed", True, True)
def test_product(height, terms, width, a_is_transposed, order, has_bias, add):
    with guarded() as draw:
        a = draw(terms, height).T if a_is_transposed else draw(height, terms)
        b = draw(width, terms).T if order == "columns" else draw(terms, width)
        bias, start, is_packed = draw(1, width), draw(height, width), order == "packed"
        form = products.PACKED if is_packed else products.PLAIN
        arguments = a, products.pack(b) if is_packed else b, form, bias if has_bias else ABSENT, add
        found = draw.output_of(products.product, [(height, width)], *arguments, start=start if add else np.nan)
    a, b, bias, start = exact(a, b, bias, start)
    assert_near(found, [a @ b + bias * has_bias + start * add], 1e-4)


@given(sizes, sizes, sizes, st.booleans(), st.sampled_from(["rows", "columns", "packed"]))
@example(101, 531, 401, True, "rows")
@example(101, 531, 401, False, "columns")
@example(101, 531, 401, False, "packed")
def test_a_product_in_bfloat16_rounds_its_factors_and_not_its_sums(height, terms, width, a_is_transposed, order):
    with guarded() as draw:
        a = draw(terms, height).T if a_is_transposed else draw(height, terms)
        b = draw(width, terms).T if order == "columns" else draw(terms, width)
        form = products.IN_BFLOAT16 + (products.PACKED if order == "packed" else 0)
        factor = products.pack(b, form) if order == "packed" else b
        found = draw.output_of(products.product, [(height, width)], a, factor, form, ABSENT, False)
    a, b = (x.bfloat16().double() if HAS_BFLOAT16 else x for x in exact(a, b))
    assert_near(found, [a @ b], 1e-4)


@given(rows, st.integers(3, 70), st.booleans())
@example(701, 131, True)
def test_norm(height, width, has_bias):
    with guarded() as draw:
        x, gain, bias, d_out = draw(height, width), draw(1, width), draw(1, width), draw(height, width)
        x += 3
        found = draw.output_of(norms.norm, [x.shape], x, gain, bias if has_bias else ABSENT, 1e-3)
        d_x, d_weights = draw.output_of(norms.norm_backward, [x.shape, (2, width)], d_out, x, gain, 1e-3)
    inputs = exact(x, gain[0], bias[0] * has_bias)
    out = F.layer_norm(inputs[0], [width], *inputs[1:], 1e-3)
    assert_near([*found, d_x, *d_weights], [out, *torch.autograd.grad(out, inputs, *exact(d_out))], 2e-4)


@given(rows, sizes, st.booleans(), st.sampled_from([1, 4, 1000]))
@example(701, 131, True, 1)
def test_gelu(height, width, gated, scale):
    with guarded() as draw:
        x, d_out = draw(height, width * (1 + gated)), draw(height, width)
        x[:, :width] *= scale
        found = draw.output_of(activations.gelu, [d_out.shape], x)
        found += draw.output_of(activations.gelu_backward, [x.shape], d_out, x)
    (x,) = exact(x)
    out = F.gelu(x[:, :width]) * (x[:, width:] if gated else 1)
    assert_near(found, [out, *torch.autograd.grad(out, x, *exact(d_out))], 5e-6)


def kept(height, width, probability, seed):
    with guarded() as draw:
        (ones := draw.new(height, width))[:] = 1
        return draw.output_of(dropout.dropout, [ones.shape], ones, probability, seed)[0]


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.5])
def test_dropout_drops_its_share_independently_across_rows_columns_and_seeds(probability):
    one, other = (kept(1001, 999, probability, seed) for seed in (0, 1))
    assert np.unique(one).tolist() == [0, pytest.approx(1 / (1 - probability))]
    assert abs((one == 0).mean() - probability) < 4 * (probability / one.size) ** 0.5
    for shifted in (other, *(np.roll(one, step, axis) for step in (1, 2, 8, 16, 64) for axis in (0, 1))):
        assert abs(np.corrcoef(one.ravel(), shifted.ravel())[0, 1]) < 5 / one.size**0.5
    assert np.array_equal(kept(70, 37, probability, 0), one[:70, :37])


@given(
    st.lists(st.integers(0, 80), min_size=1, max_size=3).filter(any),
    st.integers(1, 3),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([0, 1, 7, 40, attention.NO_WINDOW]),
    st.sampled_from([0.0, 0.3]),
    st.sampled_from([1, 0.3, 0.02]),
)
@example([300, 1], 2, 32, True, 150, 0.3, 1)
@example([300, 1, 70], 2, 32, True, 20, 0.3, 0.3)
def test_attention(lengths, heads, size, rotates, window, probability, wanted_share):
    size, tokens, offsets = size + (size % 2) * rotates, sum(lengths), np.cumsum([0, *lengths])
    with guarded() as draw:
        wanted = np.flatnonzero(draw.rng.random(tokens) < wanted_share)
        qkv, d_out, angles = draw(tokens, 3 * heads * size), draw(len(wanted), heads * size), draw(tokens, size // 2)
        cos, sin = (np.cos(angles), np.sin(angles)) if rotates else (ABSENT, ABSENT)
        arguments = tuple(np.hsplit(qkv, 3)), offsets, wanted, cos, sin, (heads, window, probability, 5)

        def backward(threads, d_qkv):
            attention.attention_backward(threads, tuple(np.hsplit(d_qkv, 3)), d_out, *arguments)

        found = draw.output_of(attention.attention, [d_out.shape], *arguments) + draw.output_of(backward, [qkv.shape])
    qkv, angles = exact(qkv, angles)
    q, k, v = qkv.view(tokens, 3, heads, size).permute(1, 2, 0, 3)
    if rotates:
        turned = (torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles) for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], -1) for x in turned)
    owners, places = np.repeat(range(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    hidden = torch.tensor((owners[:, None] != owners) | (abs(places[:, None] - places) > window))
    columns = np.array([(owners[wanted[wanted < token]] == owners[token]).sum() for token in range(tokens)])
    factors = kept(heads * tokens, max(lengths), probability, 5).reshape(heads, tokens, -1)[:, :, columns]
    weights = (q @ k.mT / size**0.5).masked_fill(hidden, -torch.inf).softmax(-1) * torch.tensor(factors).mT
    out = (weights @ v).transpose(0, 1).flatten(1)[wanted]
    assert_near(found, [out, *torch.autograd.grad(out, qkv, *exact(d_out))])


@given(st.integers(1, 9), st.integers(2, 300), st.sampled_from([1, 100]))
@example(33, 8001, 1)
def test_cross_entropy(height, width, scale):
    with guarded() as draw:
        logits, labels = draw(height, width) * scale, draw.rng.integers(1, width, height)
        logits[:, 0], labels[1::3] = -np.inf, -100

        def run(threads, gradient, losses):
            loss.cross_entropy(threads, losses, gradient, labels, 0.5)

        found = draw.output_of(run, [logits.shape, (height, 1)], start=logits)
    (logits,) = exact(logits)
    losses = 0.5 * F.cross_entropy(logits, torch.tensor(labels), reduction="none")
    assert_near(found, [*torch.autograd.grad(losses.sum(), logits), losses[:, None]])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_never_lost(value):
    """Training finds a diverged run by its loss."""
    x, out, losses = np.ones((3, 20), np.float32), np.zeros((3, 20), np.float32), np.zeros((3, 1), np.float32)
    x[1, 11], ones, whole = value, np.ones_like(x), (np.array([0, 3]), np.arange(3))
    for run in (
        lambda: activations.gelu(ONE_THREAD, out, x),
        lambda: norms.norm(ONE_THREAD, out, x, ones[:1], ABSENT, 1e-5),
        lambda: attention.attention(ONE_THREAD, out, (x, ones, ones), *whole, ABSENT, ABSENT, (1, 9, 0.0, 0)),
    ):
        run()
        assert np.isfinite(out).all(1).tolist() == [True, False, True]
    loss.cross_entropy(ONE_THREAD, losses, x, np.zeros(3, np.int64), 1.0)
    assert np.isfinite(losses[:, 0]).tolist() == [True, False, True]


def test_shapes_that_do_not_fit_are_refused():
    x, short, settings = np.zeros((4, 6), np.float32), np.zeros((3, 6), np.float32), (2, 9, 0.0, 0)
    offsets, every = np.array([0, 4]), np.arange(4)
    calls = [
        (products.product, x, x, short, products.PLAIN, ABSENT, False),
        (products.product, x, x, np.zeros((12, 12), np.float32)[::2, ::2], products.PLAIN, ABSENT, False),
        (norms.norm, short, x, x[:1], ABSENT, 0.0),
        (norms.norm_backward, x, x[:1], x, x, x[:1], 0.0),
        (activations.gelu, short, x),
        (activations.gelu_backward, short, x, x),
        (dropout.dropout, short, x, 0.1, 0),
        (loss.cross_entropy, x[:, :1].copy(), x, np.array([0, 1, 2, 6]), 1.0),
        (attention.attention, x, (x, x, short), offsets, every, ABSENT, ABSENT, settings),
        (attention.attention, x, (x, x, x), np.array([0, 9, 4]), every, ABSENT, ABSENT, settings),
        (attention.attention, x, (x, x, x), offsets, every, short, short, settings),
        (attention.attention, x, (x, x, x), offsets, every + 1, ABSENT, ABSENT, settings),
        (attention.attention, short, (x, x, x), offsets, np.array([0, 2, 1]), ABSENT, ABSENT, settings),
        (attention.attention_backward, (x, x, short), x, (x, x, x), offsets, every, ABSENT, ABSENT, settings),
        (attention.attention_backward, (short,) * 3, short, (x, x, x), offsets, every[:3], ABSENT, ABSENT, settings),
    ]
    for kernel, *arguments in calls:
        with pytest.raises(ValueError, match="not fit|contiguous|outside the vocabulary"):
            kernel(ONE_THREAD, *arguments)


OTHER_TARGETS = {
    "wide vectors and bfloat16": {"PCGMLM_LANES": "16", "PCGMLM_EMULATE_BFLOAT16": "1"},
    "no extensions": {"NUMBA_CPU_NAME": "generic"},
}
if torch.backends.cpu.get_cpu_capability() == "AVX512" and platform.machine() == "x86_64":
    OTHER_TARGETS["AVX2"] = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("target", OTHER_TARGETS)
def test_every_kernel_passes_in_each_other_instruction_set(target):
    env = {
        **OTHER_TARGETS[target],
        "PYTEST_ADDOPTS": "",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    assert " passed" in run_python("-m", "pytest", "-q", "-m", "not extended", __file__, env=env)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86")
def test_the_product_compiles_to_the_bfloat16_instruction_on_any_machine(tmp_path):
    target = {
        "NUMBA_CPU_NAME": "znver4",
        "NUMBA_CPU_FEATURES": "+avx512f,+avx512bf16",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    script = "from pcgmlm_runtime.kernels.products import product; print(*product.compiled().inspect_asm().values())"
    assert "vdpbf16ps" in run_python("-c", script, cwd=ROOT, env=target)
