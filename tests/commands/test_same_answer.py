"""A model gives the same answers on every way out: its folder, a checkpoint, an export, ONNX and its card's snippet."""

import json
import re
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import peft
import pytest
import torch
import transformers
from helpers import SMALL, labelled_texts, make_tokenizer, modern_config, scramble, small_model
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer

import hf_pcgmlm as pcg
from hf_pcgmlm.commands.export import int8
from hf_pcgmlm.commands.export import int8 as graphs

pytestmark = pytest.mark.slow
TEXTS = labelled_texts()[:60]
TAGS = [["B-x", "I-x", "O", "O", "B-y"], ["O", "O", "O", "O", "O"], ["B-y", "O", "B-x", "O", "O"]]
ROWS = {
    "classes": [{"text": text, "label": "abc"[k]} for k, text in TEXTS],
    "pairs": [{"question": "w8 w9", "reply": text, "label": "abc"[k]} for k, text in TEXTS],
    "several": [{"text": text, "labels": [*"abc"][k:]} for k, text in TEXTS],
    "regression": [{"text": text, "label": 1000.5 * k} for k, text in TEXTS],
    "tags": [{"tokens": [f"w{5 + k}", "w20", "w21", "w22-w23", f"w{30 + k}"], "tags": TAGS[k]} for k, _ in TEXTS],
}
QUICK = {("pairs", "modernbert"), ("tags", "bert")}


def save_base(architecture):
    transformers.set_seed(0)
    modern = pcg.PCGModernBertForMaskedLM(modern_config(num_hidden_layers=2, classifier_pooling="mean"))
    (small_model(initializer_range=0.1) if architecture == "bert" else modern).save_pretrained("base")
    make_tokenizer().save_pretrained("base")


def card_pipeline(folder, snippet=-1):
    """Run one of the card's snippets on its own folder, and return its names."""
    code = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[snippet]
    exec(code.replace("path/to/this/folder", folder), names := {})
    return names


def plain(answer):
    """The labels or spans of an answer, and its scores, whether it is `predict`'s or a pipeline's."""
    items = answer if isinstance(answer, list) else answer.get("entities", answer.get("labels", [answer]))
    found = sorted((x.get("entity_group", x.get("label")), x.get("start"), x.get("end"), x["score"]) for x in items)
    return [each[:3] for each in found], [each[3] for each in found]


@pytest.mark.parametrize(
    ("task", "architecture"),
    [
        pytest.param(task, kind, marks=[] if (task, kind) in QUICK else pytest.mark.extended)
        for task in ROWS
        for kind in ("bert", "modernbert")
    ],
)
def test_every_way_out_of_a_classifier_gives_its_answers(cli, task, architecture):
    save_base(architecture)
    columns = {"text_column": "question", "text_pair_column": "reply"} if task == "pairs" else {}
    pcg.finetune("base", train_dataset=ROWS[task], max_steps=40, learning_rate=0.01, **columns)
    records = [{k: v for k, v in row.items() if k in ("text", "question", "reply")} for row in ROWS[task][:6]]
    records = [{"text": " ".join(row["tokens"])} for row in ROWS[task][:6]] if task == "tags" else records
    expected = list(map(plain, pcg.predict("finetuned", records)))
    assert len({str(each) for each in expected}) > 2
    pcg.export("finetuned", "exported")
    pcg.export("finetuned", "onnx", format="onnx")
    for folder in ("finetuned/checkpoint-40", "exported", "onnx"):
        found = map(plain, pcg.predict(folder, records))
        assert [(labels, pytest.approx(scores, rel=1e-3, abs=1e-3)) for labels, scores in found] == expected
    inputs = [each.get("text") or {"text": each["question"], "text_pair": each["reply"]} for each in records]
    for folder in ("finetuned", "exported", "onnx"):
        found = map(plain, card_pipeline(folder, 0)["model"].predict(inputs))
        assert [(labels, pytest.approx(scores, rel=1e-3, abs=1e-3)) for labels, scores in found] == expected
    for folder in ("finetuned", "exported"):
        classify = card_pipeline(folder)["classify"]
        for text, (labels, scores) in zip(inputs, expected, strict=True):
            answer = classify(text)
            answer = [each for each in np.ravel(answer) if task != "several" or each["score"] > 0.5]
            assert plain(answer)[1] == pytest.approx(scores, rel=1e-3, abs=1e-3)
            assert task == "regression" or plain(answer)[0] == labels


@pytest.mark.parametrize("architecture", ["bert", pytest.param("modernbert", marks=pytest.mark.extended)])
def test_every_way_out_of_an_embedder_gives_its_vectors(cli, quick, architecture):
    config = transformers.BertConfig(**SMALL) if architecture == "bert" else modern_config(num_hidden_layers=2)
    scramble(transformers.AutoModel.from_config(config)).save_pretrained("encoder")
    make_tokenizer().save_pretrained("encoder")
    SentenceTransformer("encoder").save("embedder")
    settings = json.loads((pooling := Path("embedder/1_Pooling/config.json")).read_text())
    pooling.write_text(json.dumps(settings | {"pooling_mode": "cls"}))
    cli.text(*quick, "--model_name_or_path", "embedder")
    expected = SentenceTransformer("ckpt").encode("Some text.")
    pcg.export("ckpt", "exported")
    for folder in ("ckpt/checkpoint-3", "exported"):
        assert SentenceTransformer(folder).encode("Some text.") == pytest.approx(expected, abs=1e-5)
    assert load_file("ckpt/checkpoint-3/model.safetensors").keys() == load_file("ckpt/model.safetensors").keys()
    assert card_pipeline("ckpt")["answer"] == pytest.approx(expected, abs=1e-5)
    pcg.export("ckpt", "onnx", format="onnx")
    for name in ("modules.json", "1_Pooling/config.json"):
        assert Path("onnx", name).read_bytes() == Path("embedder", name).read_bytes()
    session = onnxruntime.InferenceSession("onnx/model.onnx")
    batch = make_tokenizer()(["Some text."], return_tensors="np")
    (states,) = session.run(["last_hidden_state"], {node.name: batch[node.name] for node in session.get_inputs()})
    assert states[0, 0] == pytest.approx(expected, abs=1e-4)
    cli.text(*quick, "--resume_from_checkpoint", "true", "--max_steps", 5)


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_a_trimmed_tagger_is_a_tagger_with_the_same_answers(cli, architecture):
    save_base(architecture)
    pcg.finetune("base", train_dataset=ROWS["tags"], max_steps=20, learning_rate=0.01)
    texts = [" ".join(row["tokens"]) for row in ROWS["tags"]]
    Path("a.txt").write_text("\n".join([*texts, " ".join(texts)]))
    trim = ["--vocab_size", 40, "--do_train", "false"]
    cli.text("train", "--model_name_or_path", "finetuned", "--train_file", "a.txt", *trim)
    assert pcg.predict("ckpt", "a.txt") == pcg.predict("finetuned", "a.txt") and card_pipeline("ckpt")["classify"]
    assert load_file("ckpt/model.safetensors").keys() == load_file("finetuned/model.safetensors").keys()
    assert transformers.AutoConfig.from_pretrained("ckpt").vocab_size <= 40


def test_a_lora_adapters_folder_opens_as_its_merged_model(cli):
    scramble(transformers.BertModel(transformers.BertConfig(**SMALL))).save_pretrained("base")
    make_tokenizer().save_pretrained("base")
    model = transformers.BertForSequenceClassification.from_pretrained("base", num_labels=3)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained("adapter")
    Path("a.txt").write_text("w5 w6\n")
    expected = model(**make_tokenizer()("w5 w6", return_tensors="pt")).logits.softmax(-1)[0].tolist()
    cli.text("export", "adapter", "merged")
    for folder in ("adapter", "merged"):
        (answer,) = cli.json("predict", folder, "a.txt", "--all_scores")["predictions"]
        assert list(answer["scores"].values()) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "char"])
def test_a_new_tokenizer_reads_decomposed_accents_as_composed_ones(cli, kind):
    text = "Zoë préfère le café à Hà Nội"
    pcg.inspect_tokenizer([text] * 9, tokenizer_type=kind, output_dir="tokenizer")
    tokenizer = transformers.AutoTokenizer.from_pretrained("tokenizer")
    assert tokenizer(unicodedata.normalize("NFD", text)) == tokenizer(text)
    assert tokenizer.unk_token_id not in tokenizer(text)["input_ids"]


def test_predict_counts_the_texts_that_are_mostly_unknown_tokens(cli):
    small_model(pcg.PCGBertForSequenceClassification).save_pretrained("model")
    make_tokenizer().save_pretrained("model")
    Path("a.txt").write_text("w5 w6 other\nall of w5 these\n\n")
    cli.text("predict", "model", "a.txt")
    assert "1 texts are mostly tokens that the model does not know" in cli.err


def with_outlier(folder):
    """One channel into the first feed-forward output is a thousand times the others, and has no weight."""
    model = scramble(transformers.BertForMaskedLM(transformers.BertConfig(**SMALL)))
    layer = model.bert.encoder.layer[0]
    with torch.no_grad():
        layer.intermediate.dense.bias[0], layer.output.dense.weight[:, 0] = 3000, 0
        model.cls.predictions.transform.LayerNorm.weight *= 3
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def test_int8_keeps_the_layer_that_suffers_in_float32_and_refuses_what_still_disagrees(cli, corpus, monkeypatch):
    with_outlier("model")
    monkeypatch.setattr(graphs, "MAX_FILE_BYTES", 1000)
    command = ["export", "model", "int8", "--format", "onnx", "--int8", "--check_file", corpus]
    found = cli.json(*command)["int8"]
    assert "model.bert.encoder.layer.0.output.dense" in found["float32_layers"] and found["texts"] == 128
    assert "MatMulInteger" in {node.op_type for node in onnx.load("int8/model.onnx").graph.node}
    assert sorted(path.name for path in Path("int8").glob("model*")) == ["model.onnx", "model.onnx_data"]
    expected, quantized = (cli.json("eval", folder, corpus)["eval_loss"] for folder in ("model", "int8"))
    assert quantized == pytest.approx(expected, rel=0.01)
    cli.text("export", "model", "int8", "--overwrite")
    assert [path.name for path in Path("int8").glob("model*")] == ["model.safetensors"]
    monkeypatch.setattr(int8, "_FLOAT32_SHARES", [0])
    assert "drop --int8" in cli.error(*command, "--overwrite")


def test_a_cards_licence_and_language_are_those_that_the_hub_takes(cli, quick):
    assert "ISO 639" in cli.error(*quick, "--language", "english")
    for given, expected in {"Apache 2.0": ("apache-2.0", None), "Acme Internal": ("other", "acme-internal")}.items():
        cli.text(*quick, "--license", given, "--overwrite_output_dir")
        data = ModelCard.load("ckpt/README.md").data
        assert (data.license, data.license_name) == expected
