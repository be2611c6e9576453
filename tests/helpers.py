"""Small tokenizers, models, sequences and subprocesses for the tests."""

import os
import random
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

import hf_pcgmlm
from hf_pcgmlm import PCGBertConfig, PCGBertForMaskedLM

ROOT = Path(__file__).parents[1]
SPECIALS, MASK, VOCAB = {0, 1, 2, 3, 4}, 4, 120
FIRST_PIECE = 90  # ids from here on continue a word
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def make_tokenizer(size=VOCAB, **options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens += [f"w{i}" if i < FIRST_PIECE else f"##x{i}" for i in range(5, size)]
    return transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)}, do_lower_case=True, **options)


def make_t5_tokenizer(sentinels=20):
    tok = make_tokenizer(eos_token="[SEP]")
    tok.add_special_tokens({"extra_special_tokens": [f"<extra_id_{i}>" for i in range(sentinels)]})
    return tok


@cache
def hub_tokenizer(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def make_rows(count, seed=0, shortest=3, longest=20, vocab=VOCAB):
    rng = random.Random(seed)
    return [[2, *(rng.randrange(5, vocab) for _ in range(rng.randint(shortest, longest))), 3] for _ in range(count)]


def word_numbers(row):
    numbers = []
    for t, i in enumerate(row):
        numbers.append(numbers[-1] if t and i >= FIRST_PIECE else t)
    return numbers


def real_rows(batch, column="input_ids"):
    return [row[real != 0].tolist() for row, real in zip(batch[column], batch["attention_mask"], strict=True)]


def scramble(model, seed=0):
    """Make every tensor matter: fresh biases are 0 and gains 1, which would hide their misuse."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + ("Norm.weight" in name))
    return model


def small_model(kind=PCGBertForMaskedLM, **settings):
    return kind(PCGBertConfig(**{**SMALL, "init_seed": 0, **settings}))


def twins(name="BertForMaskedLM", dtype=torch.float64, **settings):
    """Our model and transformers', with the same weights."""
    upstream = scramble(getattr(transformers, name)(transformers.BertConfig(**{**SMALL, **settings}))).to(dtype)
    ours = small_model(getattr(hf_pcgmlm, "PCG" + name), **settings).to(dtype)
    ours.load_state_dict(upstream.state_dict())
    return ours, upstream


MODERN = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
MODERN |= {"intermediate_size": 24, "local_attention": 8, "pad_token_id": 0}
MODERN |= {f"{role}_token_id": 2 for role in ("bos", "eos", "cls", "sep")}


def save_embedder(folder, tokenizer):
    """An untrained sentence embedder with mean pooling."""
    from sentence_transformers import SentenceTransformer

    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    SentenceTransformer(str(folder)).save(str(folder))


def modern_config(**settings):
    return transformers.ModernBertConfig(**{**MODERN, **settings})


def modern_twins(name="ModernBertForMaskedLM", **settings):
    upstream = scramble(getattr(transformers, name)(modern_config(**settings))).double()
    with torch.no_grad():
        for gain in (p for key, p in upstream.named_parameters() if key.endswith("norm.weight")):
            gain += 1
    ours = getattr(hf_pcgmlm, f"PCG{name}")(modern_config(**settings)).double()
    ours.load_state_dict(upstream.state_dict())
    return ours, upstream


def make_batch(lengths=(14, 9, 3, 14), padding="right", seed=0, vocab=VOCAB):
    """Two segments, and a label on about a third of the real positions."""
    generator = torch.Generator().manual_seed(seed)
    shape, places, lengths = (len(lengths), max(lengths)), torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    real = {
        "right": places < lengths,
        "left": places.flip(0) < lengths,
        "holes": (places < lengths) & (places % 4 != 1),
        "none": torch.ones(shape, dtype=torch.bool),
    }[padding]
    ids, labels = (torch.randint(vocab, shape, generator=generator) for _ in range(2))
    ids[0, 2] = 0  # random replacement can show the pad id, whose embedding takes no gradient from the input
    return {
        "input_ids": ids * real,
        "attention_mask": real.long(),
        "token_type_ids": (places >= lengths // 2).long(),
        "labels": labels.masked_fill(~real | (torch.rand(shape, generator=generator) > 0.35), -100),
    }


def legacy(state):
    return {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in state.items()}


def labelled_texts():
    """The first word decides."""
    rng = random.Random(0)
    return [(i % 3, " ".join([f"w{5 + i % 3}", *(f"w{rng.randrange(10, 20)}" for _ in range(5))])) for i in range(300)]


def assert_close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def approximately(answer, tolerance=1e-4):
    if isinstance(answer, dict):
        return {key: approximately(value, tolerance) for key, value in answer.items()}
    if isinstance(answer, list):
        return [approximately(each, tolerance) for each in answer]
    return pytest.approx(answer, abs=tolerance) if isinstance(answer, float) else answer


def assert_same_gradients(ours, upstream, tolerance=1e-9):
    theirs = {name: p.grad for name, p in upstream.named_parameters() if p.requires_grad}
    assert_close({name: p.grad for name, p in ours.named_parameters() if p.requires_grad}, theirs, tolerance)


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the corpus {name} is not in ../shared/data")
    return path


@contextmanager
def started(*arguments, cwd=None, env=None, **options):
    """Python in a session of its own, so that a test can end it and its children, and nothing else."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    }
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**environment, **(env or {})},
        text=True,
        start_new_session=True,
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            process.terminate()  # a launcher passes this on to its ranks
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_python(*arguments, status=0, **options):
    with started(*arguments, **options) as process:
        out, err = process.communicate(timeout=400)
    assert process.returncode == status, err[-4000:]
    return out


def launcher(config="cpu.yaml"):
    """`accelerate launch` with an example's config, for two CPU processes on a free loopback port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    return ["-m", "accelerate.commands.launch", "--config_file", ROOT / "examples" / "accelerate" / config, *place]
