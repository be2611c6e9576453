"""Fine-tuning steps and predictions of a tagger on real sentences, beside transformers and ONNX Runtime, in float32.

The peers get batches that are sorted by length for prediction, which is their best case, and shuffled ones to train.
"""

import random
import tempfile
from argparse import Namespace
from collections import deque
from functools import partial
from typing import Any

import torch
import transformers
from transformers import AutoModelForTokenClassification

from hf_pcgmlm import export
from hf_pcgmlm.commands.common.pretrained import load_classifier
from hf_pcgmlm.model.modernbert.models import preset_shape
from hf_pcgmlm.training.classifier import sequence_logits

from .common import BERT, Table, interleaved, ratios, stepper, tokenizer

_SENTENCES = {"tiny": (512, 32), "base": (32, 8)}  # in each turn of prediction, and in a training step


def _model(size: str) -> Any:
    if size == "base":
        return AutoModelForTokenClassification.from_pretrained(BERT, num_labels=3)
    shape = {
        "vocab_size": len(tokenizer()),
        "hidden_size": 128,
        "num_hidden_layers": 4,
        **preset_shape(4, 128, 0.1, 128),
    }
    ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    return AutoModelForTokenClassification.from_config(transformers.ModernBertConfig(**shape, **ids, num_labels=3))


@torch.no_grad()
def _in_sorted_batches(model: Any, sequences: list[dict]) -> None:
    ordered = sorted(sequences, key=lambda each: len(each["input_ids"]))
    for at in range(0, len(ordered), size := min(32, len(ordered) // 4)):
        model(**tokenizer().pad(ordered[at : at + size], return_tensors="pt"))


def _ours(model: Any, sequences: list[dict]) -> None:
    deque(sequence_logits(model, tokenizer(), sequences, 32), maxlen=0)


def run(options: Namespace) -> Table:
    yield ["model", "work", "sentences per second", "times transformers", "times ONNX Runtime"]
    blocks, tok = (options.data / "ncbi-disease-train.tsv").read_text().strip().split("\n\n"), tokenizer()
    sentences = [" ".join(line.split("\t")[0] for line in block.splitlines()) for block in blocks]
    sequences = [{"input_ids": ids} for ids in tok(sentences)["input_ids"]]
    random.Random(0).shuffle(sequences)
    for size, (count, batch_size) in _SENTENCES.items():
        with tempfile.TemporaryDirectory() as folder:
            for part in (peer := _model(size).eval(), tok):
                part.save_pretrained(f"{folder}/model")
            export(f"{folder}/model", f"{folder}/onnx", format="onnx")
            ours, onnx = (load_classifier(f"{folder}/{name}")[0] for name in ("model", "onnx"))
        contenders = {"ours": partial(_ours, ours)}
        contenders |= {name: partial(_in_sorted_batches, model) for name, model in {"peer": peer, "onnx": onnx}.items()}
        own, *peers = interleaved(contenders, [sequences[i * count :][:count] for i in range(options.pairs)]).values()
        yield [size, "prediction", f"{count * len(own) / sum(own):,.0f}", *(ratios(each, own) for each in peers)]

        batches = [tok.pad(sequences[i * batch_size :][:batch_size], return_tensors="pt") for i in range(options.pairs)]
        batches = [{**each, "labels": each["attention_mask"] * 100 - 100} for each in batches]
        own, other = interleaved({"ours": stepper(ours.train()), "peer": stepper(peer.train())}, batches).values()
        yield [size, "training step", f"{batch_size * len(own) / sum(own):,.1f}", ratios(other, own), ""]
