"""fill, score, mask and export, and the metric module."""

import io
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import evaluate
import numpy as np
import oracle
import pytest
import torch
import transformers
from helpers import (
    MASK,
    SPECIALS,
    VOCAB,
    make_batch,
    make_t5_tokenizer,
    run_python,
    scramble,
    small_model,
    twins,
)

import hf_pcgmlm as pcg


def test_fill_gives_the_pipelines_answers_for_each_mask(cli, model_dir):
    text = "w5 [MASK] w7 [MASK]"
    expected = transformers.pipeline("fill-mask", str(model_dir), top_k=3)(text)
    got = cli.json("fill", model_dir, text, "--top_k", 3)["masks"]
    assert [[(c["id"], c["probability"]) for c in mask] for mask in got] == [
        [(c["token"], pytest.approx(c["score"], abs=1e-6)) for c in mask] for mask in expected
    ]
    assert "[MASK]" in cli.error("fill", model_dir, "w5")
    assert len(cli.json("fill", model_dir, "[MASK] " * 70)["masks"]) == 70


@pytest.mark.parametrize("within_word", [False, True])
@pytest.mark.parametrize("which", [0, 1], ids=["ours", "stock"])
def test_pseudo_log_likelihood_equals_a_plain_loop(tok, which, within_word):
    models, texts, expected = twins(hidden_dropout_prob=0.5), ["w5 w6x95x96 w7", "", "w8", "w9x99 unknown w10 w11"], []
    for ids in tok(texts)["input_ids"]:
        expected.append(0.0)
        for at in range(1, len(ids) - 1):
            shown, end = list(ids), at + 1
            while within_word and ids[end] >= 90:
                end += 1
            shown[at:end] = [MASK] * (end - at)
            expected[-1] += models[1].eval()(torch.tensor([shown])).logits[0, at].log_softmax(0)[ids[at]].item()
    got = pcg.pseudo_log_likelihood(models[which].train(), tok, texts, within_word, batch_size=3)
    assert got == pytest.approx(expected, abs=1e-9) and models[which].training


def test_score_takes_texts_and_files_and_cuts_nothing(cli, model_dir):
    Path("a.csv").write_text("id,text\n1,w5 w6\n2,\n3,w7 \x1b[2J\n")
    lines = cli.text("score", model_dir, "a.csv").splitlines()
    assert "skipped 1 empty" in cli.err and lines[1].endswith("w7 \\x1b[2J")
    assert float(lines[0].split()[0]) == pytest.approx(
        cli.json("score", model_dir, "w5 w6")["scores"][0]["score"], abs=1e-5
    )
    Path("long.txt").write_text("w5\n" + "w6 " * 70)
    short, long = (each["score"] for each in cli.json("score", model_dir, "long.txt")["scores"])
    assert long < 30 * short
    assert "does not exist" in cli.error("score", model_dir, "missing.txt")


def test_an_ascii_terminal_still_gets_the_result(cli, model_dir, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    cli.text("score", model_dir, "café w5")
    assert b"caf\\xe9 w5" in sys.stdout.buffer.getvalue()


def test_mask_shows_the_keyed_mask(cli, model_dir):
    ids = [2, *range(5, 45), 3]
    shown, labels = oracle.mask_row(ids, SPECIALS, oracle.Pcg(oracle.key(7, 2, *ids, 0)), MASK, VOCAB)
    command = ["mask", model_dir, " ".join(f"w{i}" for i in ids[1:-1]), "--seed", 7, "--epoch", 2]
    row = cli.json(*command)["rows"][0]
    assert [cell["label"] for cell in row] == labels and [cell["shown"] == "[MASK]" for cell in row] == [
        i == MASK for i in shown
    ]
    assert "\x1b" not in cli.text(*command) and "\x1b[1;34m{[MASK] > w" in cli.text(*command, "--color", "always")


@pytest.mark.parametrize("flags", ["--mlm_probability 0.4", "--span_mask --mask_replace_prob 1", "--objective t5"])
def test_mask_measures_the_shares_that_it_expects(cli, corpus, flags):
    make_t5_tokenizer().save_pretrained("tok")
    corpus.write_text(corpus.read_text() * 10)
    result = cli.json("mask", "tok", corpus, *flags.split())
    assert result["row_count"] == 2000 and len(result["rows"]) == 10
    assert all(share["measured"] == pytest.approx(share["expected"], abs=0.015) for share in result["shares"].values())


def test_the_page_is_self_contained_and_keeps_text_as_text(cli, tok, tmp_path):
    odd = "<script>document.title='ran'</script>"
    tok = transformers.BertTokenizer(vocab=tok.get_vocab())
    tok.add_tokens([odd])
    tok.save_pretrained("tok")
    cli.text("mask", "tok", f"w5 {odd} w6 " * 9, "--html", "page.html", "--mlm_probability", 0.5)
    page = Path("page.html").read_text()
    assert "<script" not in page and "http" not in page and page.count("<svg") == 4
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync", "--dump-dom"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    dom = subprocess.run(
        [browser, *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>What the collator does</title>" in dom and "&lt;script&gt;" in dom


@pytest.mark.slow
def test_exports_give_equal_outputs_without_our_package(cli, tok):
    batch = {name: column[:1] for name, column in make_batch().items() if name != "labels"}
    kinds = [
        "BertForMaskedLM",
        "BertModel",
        "BertForSequenceClassification",
        "BertForTokenClassification",
        "ElectraForPreTraining",
    ]
    expected = {}
    for name in kinds:
        model = scramble(small_model(getattr(pcg, "PCG" + name), id2label={0: "a", 1: "b", 2: "c"})).eval()
        model.save_pretrained(name)
        tok.save_pretrained(name)
        upstream = cli.json("export", name, f"out/{name}")["architecture"]
        assert upstream == ("BertModel" if "Electra" in name else name) and not list(Path("out", name).glob("*.py"))
        assert "pcg" not in Path("out", name, "config.json").read_text().lower()
        expected[name] = upstream, (model.bert if "Electra" in name else model)(**batch)[0].detach()
    encoder = pcg.PCGBertModel.from_pretrained("BertModel")
    torch.save((batch, expected, encoder(**tok(["w5 w6"], return_tensors="pt"))[0].mean(1).detach()), "expected.pt")
    script = """
import sys, torch, transformers
from sentence_transformers import SentenceTransformer
batch, expected, embedding = torch.load("expected.pt")
for name, (upstream, output) in expected.items():
    model, report = getattr(transformers, upstream).from_pretrained("out/" + name, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all("pooler" in key and "Electra" in name for key in report["missing_keys"])
    assert model.config.model_type == "bert" and model.config.id2label[2] == "c"
    torch.testing.assert_close(model(**batch)[0], output)
torch.testing.assert_close(SentenceTransformer("out/BertModel").encode(["w5 w6"], convert_to_tensor=True), embedding)
print("hf_pcgmlm" in sys.modules)"""
    assert run_python("-c", script).strip() == "False"
    assert "--overwrite" in cli.error("export", "BertModel", "out/BertModel")


def test_the_metric_module_loads_offline_and_weighs_by_token(monkeypatch):
    monkeypatch.setattr(evaluate.config, "HF_EVALUATE_OFFLINE", True)
    metric = evaluate.load(pcg.MASKED_LM_METRIC)
    chances = np.array([0.3, 0.25, 0.2, 0.1, 0.08, 0.05, 0.02])
    logits, labels = np.tile(np.log(chances) + 3, (2, 3, 1)), np.array([[0, 4, 5], [-100, 0, -100]])
    loss = -np.log(chances[[0, 4, 5, 0]]).mean()
    expected = {"loss": loss, "perplexity": math.exp(loss), "accuracy": 0.5, "top5_accuracy": 0.75, "tokens": 4}
    assert metric.compute(predictions=logits, references=labels) == pytest.approx(expected)
    metric.add_batch(predictions=torch.tensor(logits[:1]), references=torch.tensor(labels[:1]))
    metric.add_batch(predictions=logits[:1], references=[[-100] * 3])
    metric.add(prediction=logits[1].tolist(), reference=labels[1].tolist())
    assert json.loads(json.dumps(metric.compute())) == pytest.approx(expected)
