import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hf_pcgmlm.model import initialization as vectors
from hf_pcgmlm.model.initialization import word_vectors
from hf_pcgmlm.pretraining import data as text

TABLE = "model.embeddings.tok_embeddings.weight"


def chain(classes, members, length):
    """Word `w` is of class `w // members`, and the classes take turns."""
    return np.arange(length) % classes * members + np.random.default_rng(0).integers(members, size=length)


def cosines_by_definition(ids, size):
    blocks = []
    for offsets in ([-2], [-1], [1], [2], [d for d in range(-5, 6) if d]):
        pairs = Counter((w, ids[at + d]) for at, w in enumerate(ids) for d in offsets if 0 <= at + d < len(ids))
        joint = np.array([[pairs[w, c] for c in range(size)] for w in range(size)]) / pairs.total()
        blocks.append(np.log(np.maximum(1, joint / np.outer(joint.sum(1), joint.sum(0)))))
    table = np.hstack(blocks)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    left, values, _ = np.linalg.svd(table - table.mean(0), full_matrices=False)
    found = left * values**0.5
    found /= np.linalg.norm(found, axis=1, keepdims=True)
    return torch.from_numpy(found @ found.T).float()


def test_with_room_for_every_direction_they_are_those_of_a_full_svd():
    ids = chain(3, 4, 600)
    found = word_vectors(ids, 12, 32)
    torch.testing.assert_close(found @ found.T / 32, cosines_by_definition(ids.tolist(), 12), atol=0.02, rtol=0)


def test_a_words_nearest_are_its_class_and_an_unseen_or_too_rare_word_gets_none(monkeypatch):
    monkeypatch.setattr(vectors, "_MOST_WORDS", 70)
    found = word_vectors(np.append(chain(7, 10, 20_000), 70), 72, 8)
    nearest = (found[:70] @ found[:70].T).topk(10).indices
    assert (nearest // 10 == torch.arange(70)[:, None] // 10).all() and not found[70:].any()


def test_a_solvers_choice_of_signs_changes_nothing(monkeypatch):
    ids, solve = chain(7, 10, 5000), torch.linalg.eigh
    expected = word_vectors(ids, 70, 16)
    monkeypatch.setattr(torch.linalg, "eigh", lambda x: (solve(x)[0], solve(x)[1] * (-1) ** torch.arange(len(x))))
    assert_close(word_vectors(ids, 70, 16), expected, 1e-5)


@pytest.mark.parametrize("ids", [[3], [3] * 50, [3, 4], [3, 4] * 50])
def test_the_poorest_texts_give_finite_ones(ids):
    assert word_vectors(np.array(ids), 6, 128).isfinite().all()


@pytest.fixture
def turns(cli):
    rng = random.Random(0)
    lines = (" ".join(f"{'abc'[at % 3]}{rng.choice('uvwxyz')}" for at in range(60)) for _ in range(100))
    Path("turns.txt").write_text("\n".join(lines))
    return ["train", "--model_type", "modernbert", "--max_steps", 1, "--learning_rate", 0, "--train_file", "turns.txt"]


@pytest.mark.parametrize("flags", ["", "--streaming", "--packing documents", "corpus.txt --train_weights 1 1"])
@pytest.mark.slow
def test_a_new_modernbert_starts_from_them_and_nothing_else_changes(cli, corpus, turns, flags):
    cli.text(*turns, *flags.split())
    cli.text(*turns, *flags.split(), "--init", "neighbours", "--output_dir", "plain")
    ours, plain = (load_file(f"{folder}/model.safetensors") for folder in ("ckpt", "plain"))
    words = AutoTokenizer.from_pretrained("ckpt").convert_tokens_to_ids(["au", "av", "bu"])
    alike, unlike = torch.cosine_similarity(ours[TABLE][words[0]], ours[TABLE][words[1:]])
    assert alike > unlike + 0.5 and "| initialization | vectors |" in Path("ckpt/README.md").read_text()
    assert {name for name in ours if not ours[name].equal(plain[name])} == {TABLE}


@pytest.mark.slow
def test_they_count_only_rows_that_train_and_a_long_text_from_end_to_end(cli, turns, monkeypatch):
    counted = []
    monkeypatch.setattr(text, "word_vectors", lambda ids, *shape: counted.append(ids) or torch.zeros(shape))
    monkeypatch.setattr("hf_pcgmlm.data.corpus.packing._BATCH_CHARS", 500)
    turns += ["--cache_dir", "small-batches"]
    result = cli.json(*turns)
    cli.text(*turns, "--max_train_samples", 2, "--output_dir", "few")
    monkeypatch.setattr(text, "MOST_TOKENS", 2000)
    cli.text(*turns, "--output_dir", "sampled")
    whole, few, sampled = counted
    assert len(whole) == result["train_tokens"] + result["train_framing"] and few.tolist() == whole[:256].tolist()
    assert 1500 < len(sampled) < 2500 and whole.tobytes().find(sampled[-50:].tobytes()) > 0.8 * whole.nbytes


def test_a_model_that_cannot_take_them_is_told_its_best_start(cli, quick):
    assert "needs a ModernBERT; pass --init neighbours" in cli.error(
        *quick, "--model_type", "bert", "--init", "vectors"
    )
    modern = [*quick, "--model_type", "modernbert", "--config_overrides", "attention_bias=false"]
    assert "needs attention_bias=true; pass --init normal" in cli.error(*modern, "--init", "vectors")
