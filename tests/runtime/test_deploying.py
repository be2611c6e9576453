"""A model as a wheel, and behind HTTP."""

import json
import re
import socket
import time
import zipfile
from contextlib import suppress
from http.client import HTTPConnection

import pytest
from helpers import ROOT, approximately, make_tokenizer, run_python, scramble, small_model, started

import hf_pcgmlm as pcg

pytestmark = pytest.mark.slow
BLOCKED = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'hf_pcgmlm', 'pcgmlm_runtime']))"


@pytest.fixture
def tagger(tmp_path):
    model = scramble(small_model(pcg.PCGBertForTokenClassification, id2label={0: "B-x", 1: "I-x"}))
    model.save_pretrained(tmp_path / "My tagger")
    make_tokenizer().save_pretrained(tmp_path / "My tagger")
    return tmp_path / "My tagger"


@pytest.mark.parametrize(("backend", "needs"), [("onnx", {"onnxruntime"}), ("kernels", {"numba", "safetensors"})])
def test_a_wheel_needs_nothing_of_ours_and_its_cards_snippet_gives_the_models_answer(cli, tagger, backend, needs):
    flags = ["--format", "wheel", "--package_version", "2.1", "--backend", backend]
    wheel = cli.json("export", tagger, "dist", *flags)["wheel"]
    assert wheel == "dist/my_tagger-2.1-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        metadata = archive.read("my_tagger-2.1.dist-info/METADATA").decode()
    assert set(re.findall(r"^Requires-Dist: (\w+)", metadata, re.M)) == {"numpy", "regex", "tokenizers", *needs}
    assert re.search(r"^Requires-Dist: tokenizers<0\.", metadata, re.M)  # its release 1 has another API
    snippet = re.search(r"```python\n(.*?)```", metadata, re.DOTALL)[1].replace("Some text.", "w5 w6 w7")
    printed = run_python("-c", f"{BLOCKED}\n{snippet}\nimport json; print(json.dumps(answer))", cwd="site")
    assert json.loads(printed) == approximately(pcg.predict(tagger, ["w5 w6 w7"])[0])


def test_a_wheel_is_refused_for_a_bad_name_or_version_or_a_model_without_answers(cli, tagger, model_dir):
    for name in ("json", "my-tagger", "1st", "class", "x = 1"):
        assert "--name" in cli.error("export", tagger, "dist", "--format", "wheel", "--name", name)
    assert "1.2.0" in cli.error("export", tagger, "dist", "--format", "wheel", "--package_version", '1"')
    assert "classifier" in cli.error("export", model_dir, "dist", "--format", "wheel")


def post(port, body):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request("POST", "/predict", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize("from_wheel", [False, True])
def test_the_example_service_answers_over_http(cli, tagger, from_wheel):
    model = tagger
    if from_wheel:
        model = "my_tagger"
        zipfile.ZipFile(cli.json("export", tagger, "dist", "--format", "wheel")["wheel"]).extractall("site")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with started(ROOT / "examples" / "service.py", model, port, env={"PYTHONPATH": f"site:{ROOT}"}) as process:
        deadline, reply = time.monotonic() + 120, None
        while reply is None and process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError):
                reply = post(port, {"texts": ["w5 w6", ""]})
            time.sleep(0.1)
        assert reply == (200, approximately(pcg.predict(tagger, ["w5 w6", ""])))
        status, body = post(port, {"texts": [{"text": "w5", "text_pair": "w6"}]})
        assert status == 422 and "a tagger takes one text" in body["detail"]
