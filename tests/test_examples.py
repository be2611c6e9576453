import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate.commands.config.config_args import load_config_from_file
from helpers import ROOT, labelled_texts, launcher, run_python, shared_data, small_model

from hf_pcgmlm import init_neighbours

EXAMPLES = ROOT / "examples"


@pytest.fixture
def example(monkeypatch, capsys, tmp_path):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(text):
    return [float(figure) for figure in re.findall(r"-?\d+\.\d+", text)]


def test_one_line(example, model_dir, corpus):
    assert "saved a PCGBertForMaskedLM | fast path: True" in example("one_line.py", model_dir, corpus)
    line = re.search(r"^trainer = PCGMLMTrainer.*", (ROOT / "README.md").read_text(), re.MULTILINE)[0]
    assert line in (EXAMPLES / "one_line.py").read_text()


@pytest.mark.slow
def test_both_directions(example):
    both, left, chance = figures(example("both_directions.py"))
    assert both > 99 and abs(left - chance) < 2.5


def test_adapt_then_classify(example, model_dir, corpus, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Sentence;Label\n" + "".join(f"{text};{('NA', 'neg', 'pos')[k]}\n" for k, text in labelled_texts())
    )
    assert "['NA', 'neg', 'pos']" in example("adapt_then_classify.py", model_dir, corpus, "a.csv")
    assert "from domain" in Path("classifier/README.md").read_text()


@pytest.mark.hub
@pytest.mark.extended
def test_adapt_to_pubmed(example):
    files = map(shared_data, ("pubmed-train.jsonl", "pubmed-test.jsonl", "wikitext2-valid.txt", "wikitext2-test.txt"))
    domain, general, interval = example("adapt_to_pubmed.py", "google/bert_uncased_L-2_H-128_A-2", *files).splitlines()[
        -3:
    ]
    (before, after, *_), (low, high) = figures(domain), figures(interval)
    assert "pubmed-test" in domain and "wikitext2-test" in general and after < before - 0.1 and low < high < -0.1
    assert type(transformers.AutoModelForMaskedLM.from_pretrained("pubmed")) is transformers.BertForMaskedLM


def test_embeddings(example, model_dir, tok):
    texts, upstream = ["w5 w6 w7", "w8"], transformers.BertModel.from_pretrained(model_dir)
    first, second = (upstream(**tok(text, return_tensors="pt"))[0].mean(1) for text in texts)
    expected = [1, torch.cosine_similarity(first, second).item()]
    assert figures(example("embeddings.py", model_dir, *texts)) == pytest.approx(expected, abs=1e-4)


def test_embedder(example, model_dir, tmp_path):
    texts = labelled_texts()
    rows = (f"{a},{b},{5 * (i == j)}\n" for (i, a), (j, b) in zip(texts, texts[::2] + texts[1::2], strict=True))
    (tmp_path / "a.csv").write_text("".join(rows))
    before, after, _ = figures(example("embedder.py", model_dir, "a.csv", "a.csv").splitlines()[-1])
    assert after > before + 0.1 and Path("embedder/modules.json").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_reranker(example, tok, tmp_path):
    init_neighbours(small_model(initializer_range=0.1)).save_pretrained(tmp_path / "start")
    tok.save_pretrained(tmp_path / "start")
    rows = [json.dumps({"question": f"w{5 + i % 40}", "text": f"w{5 + i % 40} w50"}) + "\n" for i in range(400)]
    (tmp_path / "a.jsonl").write_text("".join(rows))
    (tmp_path / "b.jsonl").write_text("".join(rows[:40]))
    bm25, retrieved, reranked = figures(example("reranker.py", "start", "a.jsonl", "b.jsonl").splitlines()[-1])
    assert bm25 == 1 and reranked >= retrieved > 0.5 and Path("reranker/model.safetensors").exists()


def test_bm25_follows_its_formula():
    scores = runpy.run_path(str(EXAMPLES / "bm25.py"))["bm25_scores"](["cat"], ["cat cat dog", "dog"])
    assert scores.tolist() == [[pytest.approx(math.log(2) * 2 * 2.2 / (2 + 1.2 * (0.25 + 0.75 * 3 / 2))), 0]]


def test_lora(example, model_dir, corpus):
    before, after = figures(example("lora.py", model_dir, corpus).splitlines()[-1])
    assert after < before and Path("merged/model.safetensors").exists()


@pytest.mark.distributed
@pytest.mark.extended
def test_the_loop_gives_the_same_losses_on_one_process_and_two(model_dir, corpus, tmp_path):
    script = [EXAMPLES / "accelerate_loop.py", model_dir, corpus]
    one, two = (figures(run_python(*start, *script, cwd=tmp_path)) for start in ([], launcher()))
    assert len(one) == 2 and two == pytest.approx(one, abs=1e-4)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("accelerate/*.yaml")), ids=lambda path: path.name)
def test_accelerate_reads_each_config(path):
    assert load_config_from_file(str(path)).num_processes > 1
