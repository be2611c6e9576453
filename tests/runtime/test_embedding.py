"""An embedder's vectors from `Predictor`, beside those of sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import SMALL, make_tokenizer, modern_config, scramble
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import hf_pcgmlm
from pcgmlm_runtime import Predictor, UsageError

TEXTS = ["w5 w6 w7", "", "w9", " ".join(f"w{5 + i % 50}" for i in range(90))]


def save_embedder(architecture="bert", pooling="mean", dense=True):
    config = transformers.BertConfig(**SMALL) if architecture == "bert" else modern_config(num_hidden_layers=2)
    scramble(transformers.AutoModel.from_config(config)).save_pretrained("encoder")
    make_tokenizer().save_pretrained("encoder")
    parts = [modules.Transformer("encoder", max_seq_length=20), modules.Pooling(config.hidden_size, pooling)]
    if dense:
        parts += [modules.Dense(parts[1].get_embedding_dimension(), 7), modules.Normalize()]
    prompts = {"query": "w11 w12 ", "document": "w13 "}
    SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document").save("embedder")


def vectors(answers):
    return np.array([answer["vector"] for answer in answers])


@pytest.mark.parametrize("backend", ["kernels", "torch"])
@pytest.mark.parametrize(
    ("architecture", "pooling", "dense"),
    [("bert", "mean", True), ("bert", "cls", False), ("modernbert", ("mean", "max"), True)],
)
def test_the_vectors_are_those_of_sentence_transformers(cli, backend, architecture, pooling, dense):
    save_embedder(architecture, pooling, dense)
    for name in (None, "query"):
        found = vectors(Predictor("embedder", backend=backend, prompt_name=name).predict(TEXTS))
        assert found == pytest.approx(SentenceTransformer("embedder").encode(TEXTS, prompt_name=name), abs=2e-5)


@pytest.mark.slow
def test_the_command_and_an_onnx_export_give_them_too(cli):
    save_embedder()
    hf_pcgmlm.export("embedder", "onnx", format="onnx")
    Path("a.txt").write_text("w5 w6\nw7\n")
    expected = SentenceTransformer("embedder").encode(["w5 w6", "w7"], prompt_name="query")
    for folder in ("embedder", "onnx"):
        found = cli.json("predict", folder, "a.txt", "--prompt_name", "query")["predictions"]
        assert vectors(found) == pytest.approx(expected, abs=1e-4)


def test_what_would_give_other_vectors_is_refused(cli):
    save_embedder(pooling="lasttoken")
    with pytest.raises(UsageError, match="the pooling lasttoken"):
        Predictor("embedder")
    Path("embedder/1_Pooling/config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))
    with pytest.raises(UsageError, match="no prompt called 'passage'"):
        Predictor("embedder", prompt_name="passage")
    with pytest.raises(UsageError, match="one text"):
        Predictor("embedder").predict({"text": "w5", "text_pair": "w6"})
    with pytest.raises(UsageError, match="is not a classifier"):
        hf_pcgmlm.evaluate_classifier("embedder", [{"text": "w5", "label": "a"}])
