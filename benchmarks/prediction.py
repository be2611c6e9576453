"""The kernels' tokens per second beside ONNX Runtime and OpenVINO, on ready-made batches.

With `--bf16`, the kernels and OpenVINO multiply in bfloat16. ONNX Runtime has no such mode on x86.
Batches of 32 are sorted by length, which leaves the peers almost no padding. OpenVINO is left out if it is missing.
Install it with `pip install --no-deps openvino`, which leaves out its telemetry package.
"""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

from hf_pcgmlm import export
from pcgmlm_runtime import Predictor
from pcgmlm_runtime.arrays import Packed, flattened, lengths_of, offsets_of

from .common import Table, interleaved, ratios, save_random_model, sentences_of, tokenizer

_SENTENCES = {"tiny": 512, "MiniLM": 128, "base": 32}  # in each turn


def _peers(folder: str, threads: int, bf16: bool) -> dict[str, Callable[[dict], Any]]:
    graph = Predictor(folder, threads=threads).model.backend
    peers = {"ONNX Runtime": graph.run}
    if find_spec("openvino"):
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        settings["INFERENCE_PRECISION_HINT"] = "bf16" if bf16 else "f32"
        settings["ENABLE_CPU_PINNING"] = False  # it would pin this process's main thread, for the others too
        request = openvino.Core().compile_model(f"{folder}/model.onnx", "CPU", settings).create_infer_request()
        peers["OpenVINO"] = lambda batch: request.infer({name: batch[name] for name in graph.input_names})
    return peers


def _run_all(run: Callable[[Any], Any], batches: list[Any], _: object) -> None:
    for batch in batches:
        run(batch)


def run(options: Namespace) -> Table:
    yield ["model", "batch", "tokens per second", "times ONNX Runtime", "times OpenVINO"]
    sentences = sentences_of(options.data / "bc5cdr-dev.tsv")
    for size, count in _SENTENCES.items():
        with tempfile.TemporaryDirectory() as root:
            save_random_model(size, "TokenClassification", f"{root}/model", options.data)
            export(f"{root}/model", f"{root}/onnx", format="onnx")
            precision = "bfloat16" if options.bf16 else "float32"
            ours = Predictor(
                f"{root}/model", backend="kernels", threads=options.threads, precision=precision
            ).model.backend
            peers, encode = _peers(f"{root}/onnx", options.threads, options.bf16), tokenizer(f"{root}/model")
        ordered = sorted(encode(sentences[:512])["input_ids"], key=len)
        middle = ordered[(512 - count) // 2 :][:count]
        workloads = {"32 texts": [middle[at : at + 32] for at in range(0, count, 32)]}
        workloads["one text"] = [[ids] for ids in middle[::2]]
        if size == "tiny":
            workloads["2,048 tokens"] = [[[i for ids in ordered[::-1] for i in ids][:2048]]] * 2
        for title, rows in workloads.items():
            packed = [Packed(flattened(each), offsets_of(lengths_of(each))) for each in rows]
            contenders = {"ours": partial(_run_all, ours, packed)}
            contenders |= {name: partial(_run_all, peer, [x.padded(0) for x in packed]) for name, peer in peers.items()}
            own, *others = interleaved(contenders, range(options.pairs)).values()
            speed = sum(len(each.ids) for each in packed) / median(own)
            yield [size, title, f"{speed:,.0f}", *(ratios(each, own) for each in others)]
