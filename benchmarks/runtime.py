"""A tiny tagger's ONNX folder in use: beside the last release, and beside ONNX Runtime with only a tokenizer."""

import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import tokenizers

from hf_pcgmlm import export
from pcgmlm_runtime import Predictor

from .commands import command
from .common import Table, interleaved, ratios, save_random_model, sentences_of
from .release import RELEASE, version, worker

_CALLS = 20  # in each turn, of one text each


def _bare(folder: str, predictor: Predictor, texts: list[str]) -> None:
    """Each token's likeliest tag, in batches of 32 that are sorted by length."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    rows = sorted((each.ids for each in tokenizer.encode_batch_fast(texts)), key=len)
    for at in range(0, len(rows), 32):
        ids = np.array([row + [0] * (len(rows[at : at + 32][-1]) - len(row)) for row in rows[at : at + 32]])
        predictor.model.backend.run({"input_ids": ids, "attention_mask": (ids != 0).astype(np.int64)}).argmax(-1)


def run(options: Namespace) -> Table:
    yield ["work", "milliseconds", "peer", "times as fast"]
    sentences, threads = sentences_of(options.data / "bc5cdr-dev.tsv")[:2000], options.threads
    with tempfile.TemporaryDirectory() as root:
        save_random_model("tiny", "TokenClassification", f"{root}/model", options.data)
        export(f"{root}/model", folder := f"{root}/onnx", format="onnx")
        Path(root, "one.txt").write_text(sentences[0])
        with version(None, threads) as ours, version(RELEASE, threads) as release:
            contenders = {
                "ours": partial(command, ours, "predict", folder),
                "release": partial(command, release, "predict", folder),
            }
            own, other = interleaved(contenders, [f"{root}/one.txt"] * options.pairs).values()
        yield ["the command's first answer", f"{1000 * median(own):.0f}", "the release", ratios(other, own)]
        predictor = Predictor(folder, threads=threads)
        with worker(RELEASE, threads) as call:
            contenders = {"ours": lambda texts: list(map(predictor.predict, texts))}
            contenders["release"] = lambda texts: [call("predict", model=folder, texts=[text]) for text in texts]
            own, other = interleaved(contenders, [sentences[:_CALLS]] * options.pairs).values()
        yield ["one text from Python", f"{1000 * median(own) / _CALLS:.2f}", "the release", ratios(other, own)]
        contenders = {"ours": predictor.predict, "bare": partial(_bare, folder, predictor)}
        own, other = interleaved(contenders, [sentences] * options.pairs).values()
        yield ["2,000 sentences", f"{1000 * median(own):,.0f}", "ONNX Runtime and the tokenizer", ratios(other, own)]
