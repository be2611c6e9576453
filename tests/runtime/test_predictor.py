"""`Predictor` beside transformers, which is given the same texts by hand."""

import json
import random
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from families import save_family
from helpers import SMALL, approximately, make_tokenizer, run_python, scramble
from hypothesis import given
from hypothesis import strategies as st
from mock_hub import mock_hub

import hf_pcgmlm as pcg
from pcgmlm_runtime import Predictor, UsageError
from pcgmlm_runtime.encoding import Input

TAGS = ["O", "B-x", "I-x"]
WITHOUT_TORCH = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "datasets", "hf_pcgmlm"]))
from pcgmlm_runtime import Predictor

predictor, files = Predictor(sys.argv[1]), set()
sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
answer = predictor.predict("w5 w6, w7")
sys.setprofile(None)
print(json.dumps([answer, [name for name in files if "pcgmlm" in name]]))
"""


def texts(count, longest=40):
    rng = random.Random(0)
    return [" ".join(f"w{rng.randrange(5, 90)}" for _ in range(rng.randint(1, longest))) for _ in range(count)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A classifier and a tagger, each also as an ONNX folder."""
    root = tmp_path_factory.mktemp("models")
    for name, head in {"classifier": "SequenceClassification", "tagger": "TokenClassification"}.items():
        config = transformers.BertConfig(**SMALL, id2label=dict(enumerate(TAGS)))
        scramble(getattr(transformers, f"BertFor{head}")(config)).save_pretrained(root / name)
        make_tokenizer().save_pretrained(root / name)
        pcg.export(root / name, root / f"{name}-onnx", format="onnx")
    return root


@pytest.mark.parametrize(
    ("folder", "backend"), [("classifier", "kernels"), ("classifier", "torch"), ("classifier-onnx", None)]
)
def test_a_classifiers_scores_are_those_of_transformers(models, folder, backend):
    model, tokenizer = (
        transformers.BertForSequenceClassification.from_pretrained(models / "classifier"),
        make_tokenizer(),
    )
    inputs = [*texts(20), {"text": "w5 w6", "text_pair": "w7 w8 w9"}]
    found = Predictor(models / folder, backend=backend).predict(inputs, all_scores=True)
    for text, answer in zip(inputs, found, strict=True):
        given = {"text": text} if isinstance(text, str) else text
        scores = model(**tokenizer(**given, return_tensors="pt")).logits[0].softmax(-1).tolist()
        expected = {
            "label": TAGS[np.argmax(scores)],
            "score": max(scores),
            "scores": dict(zip(TAGS, scores, strict=True)),
        }
        assert answer == approximately(given | expected)


@pytest.mark.parametrize("name", ["classifier", "tagger"])
def test_an_answer_depends_on_neither_the_backend_nor_the_batch_nor_other_threads(models, name):
    inputs = ["", *texts(40, 150), " "]
    alone = Predictor(models / name, backend="torch", batch_size=1)
    expected = approximately([alone.predict(text) for text in inputs])
    for predictor in (Predictor(models / name, threads=3), Predictor(models / f"{name}-onnx", batch_size=7)):
        assert predictor.predict(inputs) == predictor.predict(iter(inputs)) == expected
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(predictor.predict, inputs)) == expected


def test_an_int8_answer_does_not_depend_on_the_batch(models, tmp_path):
    inputs = texts(60, 6)
    pcg.export(models / "classifier", tmp_path, format="onnx", int8=True, check_file=inputs)
    predictor = Predictor(tmp_path)
    assert predictor.predict(inputs) == [predictor.predict(text) for text in inputs]
    assert "int8" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("folder", ["tagger-onnx", "tagger"])
def test_it_runs_without_torch_and_a_text_passes_through_few_files(models, folder):
    answer, files = json.loads(run_python("-c", WITHOUT_TORCH, models / folder))
    assert answer == approximately(pcg.predict(models / "tagger", ["w5 w6, w7"])[0]) and answer["entities"]
    assert 5 < len([name for name in files if Path(name).parent.name != "kernels"]) <= 15  # those are machine code


def test_the_command_imports_nothing_slow_for_an_onnx_folder(models, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,w5 w6\n")
    blocked = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'datasets', 'pyarrow', 'numba']))"
    (script := tmp_path / "pcgmlm").write_text(f"{blocked}\nfrom hf_pcgmlm.cli.main import main\nsys.exit(main())")
    answer = json.loads(run_python(script, "predict", models / "classifier-onnx", tmp_path / "a.csv"))
    assert answer == approximately({"id": "1"} | Predictor(models / "classifier").predict("w5 w6"))


def test_it_opens_a_name_on_the_hub(models, tmp_path):
    with mock_hub({path.name: path.read_bytes() for path in (models / "tagger-onnx").iterdir()}) as hub:
        env = {**hub.env, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        answer, _ = json.loads(run_python("-c", WITHOUT_TORCH, "user/model", env=env))
    assert answer == approximately(Predictor(models / "tagger").predict("w5 w6, w7"))


def test_a_string_is_never_a_path_and_anything_else_is_refused(models, tmp_path):
    predictor, path = Predictor(models / "tagger-onnx"), tmp_path / "secret.txt"
    path.write_text("w5")
    assert predictor.predict(str(path))["text"] == str(path) and predictor.predict([]) == []
    refused = {
        "text 0: expected a string, got a PosixPath": path,
        "text 1: expected a string, got a NoneType": ["w5", None],
        "got a bytes": b"w5",
        "not valid Unicode": "w5 \ud83d",
        "a tagger takes one text": {"text": "w5", "text_pair": "w6"},
    }
    for message, text in refused.items():
        with pytest.raises(UsageError, match=message):
            predictor.predict(text)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", '{"architectures": ["BertForMaskedLM"]}', "not a classifier"),
        ("tokenizer.json", "[]", "tokenizer.json cannot be read"),
        ("model.onnx", "", "model.onnx cannot be loaded"),
    ],
)
def test_a_damaged_folder_names_its_fault(models, tmp_path, name, content, message):
    folder = shutil.copytree(models / "classifier-onnx", tmp_path / "model")
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        Predictor(folder)


@pytest.fixture(scope="module")
def truncating(models):
    return Predictor(models / "classifier-onnx", truncate=True, max_seq_length=20), make_tokenizer()


@given(st.integers(1, 30), st.integers(0, 30))
def test_truncation_cuts_as_the_tokenizer_does(truncating, first, second):
    predictor, tokenizer = truncating
    text, pair = " ".join(f"w{5 + i}" for i in range(first)), " ".join(f"w{50 + i}" for i in range(second)) or None
    ((_, found),) = predictor.encode([Input(text, pair)])
    expected = tokenizer(text, pair, truncation=True, max_length=20, return_tensors="np")
    assert {name: values.tolist() for name, values in found.padded(0).items()} == {
        name: values.tolist() for name, values in expected.items()
    }


def test_a_long_document_has_the_tokens_of_the_whole_and_takes_little_memory(models):
    predictor, document = Predictor(models / "classifier-onnx"), " ".join(texts(12_000))
    ((_, encoded),) = predictor.encode([Input(document)])
    assert encoded.ids.tolist() == make_tokenizer()(document)["input_ids"]
    tracemalloc.start()
    predictor.predict(document)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6 * len(document)


def test_a_tagger_from_elsewhere_gets_the_tokens_of_its_whole_text(tmp_path):
    """The oracle is the pipeline. A word in an unspaced script is a character, and these tokens have two."""
    names = dict(enumerate(["O", "B-LOC", "I-LOC"]))
    folder = save_family("xlm-roberta", tmp_path, transformers.AutoModelForTokenClassification, id2label=names)
    model, text = transformers.AutoModelForTokenClassification.from_pretrained(folder), "我住在北京"
    batch = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    labels = torch.tensor([[0] * (batch["input_ids"].shape[1] - 2) + [1, 0]])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(20):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    (expected,) = transformers.pipeline("ner", str(folder), aggregation_strategy="simple")(text)
    (found,) = Predictor(folder).predict(text)["entities"]
    assert (found["text"], found["start"], found["end"]) == ("北京", expected["start"], expected["end"])
    assert found["score"] == pytest.approx(expected["score"], abs=0.01)
    Path(folder, "a.jsonl").write_text(json.dumps({"text": text, "entities": [{"start": 3, "end": 5, "label": "LOC"}]}))
    assert pcg.evaluate_classifier(folder, folder / "a.jsonl")["eval_entity_f1"] == 1
