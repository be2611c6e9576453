"""`export --format onnx`, and the commands that run such a folder. The oracle is transformers' own model."""

import json
import shutil
import sys

import onnxruntime
import pytest
import torch
import transformers
from helpers import ROOT, assert_close, make_batch, make_tokenizer, modern_twins, twins

import hf_pcgmlm as pcg
from hf_pcgmlm.commands.export import onnx as export_onnx

TAGS = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}, "label2id": {"O": 0, "B-X": 1, "I-X": 2}}
pytestmark = pytest.mark.slow


def saved(model, folder):
    model.float().save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def assert_matches(folder, upstream, vocab=120, longest=60):
    """On other shapes than the export saw, through onnxruntime alone."""
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for lengths, padding in [((4,), "none"), ((longest, 5, 33, 1, 18), "right"), ((21, 9), "left")]:
        batch = make_batch(lengths, padding, vocab=vocab)
        batch = {node.name: batch[node.name] for node in session.get_inputs()}
        (found,) = session.run(None, {name: x.numpy() for name, x in batch.items()})
        expected = upstream.float().eval()(**batch)[0]
        real = batch["attention_mask"] != 0 if expected.ndim == 3 else slice(None)
        assert_close(torch.from_numpy(found)[real], expected[real], 1e-4)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """A folder with a tagger in PyTorch and in ONNX, transformers' twin of it, and the export's report."""
    folder = tmp_path_factory.mktemp("tagger")
    ours, upstream = twins("BertForTokenClassification", num_hidden_layers=1, **TAGS)
    ours.config.pcgmlm_row_length = 16
    return folder, upstream, pcg.export(saved(ours, folder / "torch"), folder / "onnx", format="onnx")


def test_our_bert_matches_transformers_and_the_folder_holds_what_a_server_needs(tagger):
    folder, upstream, report = tagger
    assert_matches(folder / "onnx", upstream)
    assert report["inputs"] == ["input_ids", "attention_mask", "token_type_ids"] and report["output"] == "logits"
    assert report["runtimes"][1]["size_bytes"] == (folder / "onnx/model.onnx").stat().st_size
    assert report["runtimes"][1]["max_difference"] < 1e-4 and max(report["checked_lengths"]) == 64
    names = {path.name for path in (folder / "onnx").iterdir()}
    assert names == {"README.md", "model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"}
    assert json.loads((folder / "onnx/config.json").read_text())["model_type"] == "bert"
    graph = (folder / "onnx/model.onnx").read_bytes()
    assert not any(str(path).encode() in graph for path in (ROOT, sys.prefix))


def test_predict_and_eval_give_the_pytorch_models_results(tagger, cli, tmp_path):
    folder = tagger[0]
    texts = [" ".join(f"w{5 + (7 * i + n) % 80}" for i in range(n)) for n in (3, 9, 90)]  # the last needs windows
    (tmp_path / "new.txt").write_text("\n".join(texts) + "\n")
    sentences = ("".join(f"{word} {'B-X' if len(word) == 2 else 'O'}\n" for word in text.split()) for text in texts)
    (tmp_path / "dev.conll").write_text("\n".join(sentences))
    expected, found = (cli.json("predict", folder / name, "new.txt")["predictions"] for name in ("torch", "onnx"))
    expected, found = ([entity for answer in answers for entity in answer["entities"]] for answers in (expected, found))
    assert expected and found == [entity | {"score": pytest.approx(entity["score"], abs=1e-4)} for entity in expected]
    assert cli.json("eval", folder / "onnx", "dev.conll") == cli.json("eval", folder / "torch", "dev.conll")


def test_our_modernbert_matches_beyond_its_local_window_and_fills_masks(cli, corpus, tmp_path):
    ours, upstream = modern_twins(num_hidden_layers=2)
    assert ours.config.layer_types == ["full_attention", "sliding_attention"] and ours.config.local_attention == 8
    report = cli.json("export", saved(ours, tmp_path / "torch"), "onnx", "--format", "onnx")
    assert report["inputs"] == ["input_ids", "attention_mask"]
    assert_matches(tmp_path / "onnx", upstream, longest=300)
    expected, found = (cli.json("eval", name, corpus, "--max_seq_length", 32) for name in ("torch", "onnx"))
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], abs=1e-4)
    assert cli.text("fill", "onnx", "w5 [MASK] w9") == cli.text("fill", "torch", "w5 [MASK] w9")


def test_an_int8_classifier_is_smaller_and_close(cli, tmp_path):
    ours, upstream = twins("BertForSequenceClassification", num_hidden_layers=1, intermediate_size=1024)
    table = cli.text("export", saved(ours, tmp_path / "torch"), "int8", "--format", "onnx", "--int8")
    assert all(name in table for name in ("pytorch", "onnx", "onnx-int8", "difference"))
    assert (tmp_path / "int8/model.onnx").stat().st_size < 0.5 * (tmp_path / "torch/model.safetensors").stat().st_size
    (tmp_path / "new.txt").write_text("w5 w6 w7\nw8\n")
    batch = make_tokenizer()(["w5 w6 w7", "w8"], padding=True, return_tensors="pt")
    expected = upstream.float().eval()(**batch).logits.softmax(-1).max(-1).values.tolist()
    assert [answer["score"] for answer in pcg.predict("int8", "new.txt")] == pytest.approx(expected, abs=0.05)


def test_an_encoder_gives_its_last_hidden_state_and_cannot_be_evaluated(cli, corpus, tmp_path):
    ours, upstream = twins("BertModel", num_hidden_layers=1)
    ours.pooler = None
    assert pcg.export(saved(ours, tmp_path / "torch"), "onnx", format="onnx")["output"] == "last_hidden_state"
    assert_matches(tmp_path / "onnx", upstream)
    assert "without a head" in cli.error("eval", "onnx", corpus)


@pytest.mark.hub
def test_a_public_bert_matches_transformers(tmp_path):
    name = "google/bert_uncased_L-2_H-128_A-2"
    upstream = transformers.BertForMaskedLM.from_pretrained(name)
    upstream.save_pretrained(tmp_path / "torch")  # the Hub's config names no class, which would make it an encoder
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path / "torch")
    pcg.export(tmp_path / "torch", tmp_path / "onnx", format="onnx")
    assert_matches(tmp_path / "onnx", upstream, vocab=30522, longest=200)


def test_a_graph_that_computes_something_else_is_refused(tagger, cli, tmp_path, monkeypatch):
    def another_models_graph(model, example, output, path):
        shutil.copytree(tagger[0] / "onnx", path.parent)

    monkeypatch.setattr(export_onnx, "_write_graph", another_models_graph)
    other = saved(twins("BertForTokenClassification", **TAGS)[0], tmp_path / "other")
    assert "differs from PyTorch" in cli.error("export", other, "out", "--format", "onnx")
    assert not (tmp_path / "out").exists()


def test_mistakes_are_named(tagger, cli, tmp_path, monkeypatch):
    source, onnx = tagger[0] / "torch", shutil.copytree(tagger[0] / "onnx", tmp_path / "onnx")
    (tmp_path / "train.conll").write_text("w5 B-X\nw6 O\n\nw7 O\nw8 B-X\n")
    assert "--format onnx" in cli.error("export", source, "out", "--int8")
    assert "--overwrite" in cli.error("export", source, onnx, "--format", "onnx")
    assert "own folder" in cli.error("export", source, source, "--format", "onnx", "--overwrite")
    assert "only an ONNX" in cli.error("export", onnx, "out", "--format", "onnx")
    assert "only an ONNX" in cli.error("finetune", onnx, "--train_file", "train.conll")
    reader = saved(twins("BertForQuestionAnswering")[0], tmp_path / "reader")
    assert "BertForQuestionAnswering" in cli.error("export", reader, "out", "--format", "onnx")
    (onnx / "model.onnx").write_bytes((onnx / "model.onnx").read_bytes()[:500])
    assert "model.onnx cannot be loaded" in cli.error("eval", onnx, "train.conll")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert "run `pip install onnx" in cli.error("export", source, "out", "--format", "onnx")
    assert "run `pip install onnx" in cli.error("eval", onnx, "train.conll")
