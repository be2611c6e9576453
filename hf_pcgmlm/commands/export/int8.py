"""Dynamic int8 quantization that is checked on real text, and leaves the layers that suffer in float32."""

import logging
import shutil
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.arrays import ranges
from pcgmlm_runtime.backends.onnx import OnnxBackend
from pcgmlm_runtime.chunks import Backend, token_outputs
from pcgmlm_runtime.encoding import EncodedWords, Input, encode_texts
from pcgmlm_runtime.settings import reading_length, task_of

from ...data.tokenizing.encoder import TextEncoder
from ...errors import UsageError
from ...finetuning.data import saved_hints
from ...finetuning.models import predictor_of
from ...model.backends import TorchBackend
from ...readers.labelled.examples import read_inputs
from ...readers.labelled.layout import Hints
from ...readers.sections import spread
from ...readers.sources import FilePart, Part
from ...tasks import saved_task

_TEXTS, _SCANNED_RECORDS, _MASK_EVERY = 128, 20_000, 7
_LENGTH, _CHARACTERS = 128, 1000  # of each text that is checked
TOLERANCE = 0.01
_FLOAT32_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the linear layers, tried in turn


class Int8Check(TypedDict):
    texts: int
    disagreement: float
    layers: int
    float32_layers: list[str]


def _sample(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, parts: Sequence[Part]) -> list[Input]:
    """Return the starts of texts from all over the first records. A file may well be sorted by its labels."""
    hints = saved_hints(config, tokenizer) if task_of(config) and isinstance(parts[0], FilePart) else Hints()
    examples = (example for example, _ in read_inputs(parts, None, None, hints, Counter()) if str(example.text).strip())
    inputs = [Input(str(each.text)[:_CHARACTERS], each.pair) for each in islice(examples, _SCANNED_RECORDS)]
    if not inputs:
        raise UsageError("check_file holds no text")
    return [inputs[number] for number in islice(spread(len(inputs)), _TEXTS)]


def _check(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, inputs: list[Input]
) -> Callable[[Backend], Tensor]:
    """Return a function that gives a backend's outputs on these inputs, wherever the model's answers come from."""
    config = model.config
    length = min(_LENGTH, reading_length(config))
    if task := saved_task(config):
        predictor = predictor_of(
            model, tokenizer, task, batch_size=1, max_seq_length=None if task.is_tagger else length, truncate=True
        )
        groups = [encoded for _, encoded in predictor.encode(inputs)]

        def answers(backend: Backend) -> Tensor:
            predictor.model = replace(predictor.model, backend=backend)
            found = [predictor.word_logits(x) if isinstance(x, EncodedWords) else predictor.logits(x) for x in groups]
            return torch.from_numpy(np.concatenate(found))

        return answers
    sequences = encode_texts(inputs, TextEncoder(tokenizer), length, truncate=True)
    counted = np.arange(len(sequences.ids))
    if config.architectures[0].endswith("ForMaskedLM"):
        counted = counted[ranges(np.zeros_like(sequences.lengths), sequences.lengths) % _MASK_EVERY == 1]
        sequences.ids[counted] = tokenizer.mask_token_id
    return lambda backend: torch.from_numpy(token_outputs(backend, sequences, counted, 1))


def disagreement(expected: Tensor, found: Tensor, config: PreTrainedConfig) -> float:
    """Return the accuracy lost if the model's probabilities are right or, for vectors and values, a cosine distance."""
    name = config.architectures[0]
    if "For" not in name or config.num_labels == 1 or config.problem_type == "multi_label_classification":
        return 1 - float(torch.cosine_similarity(expected.flatten(), found.flatten(), 0))
    probabilities, theirs, ours = expected.softmax(-1), expected.argmax(-1), found.argmax(-1)
    lost = probabilities.max(-1).values - probabilities.gather(-1, ours[:, None])[:, 0]
    usual = theirs.mode().values if name.endswith("ForTokenClassification") else -1  # most words are no entity
    return float(lost.sum()) / max(_TEXTS / 2, int(((theirs != usual) | (ours != usual)).sum()))


@torch.no_grad()
def write_int8(
    source: Path,
    path: Path,
    model: PreTrainedModel,
    config: PreTrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    parts: Sequence[Part],
) -> Int8Check:
    """Quantize the graph `source` of `model`. An input has one scale, so the layers with outliers in it suffer most."""
    import onnx
    import onnx_ir
    from onnxruntime.quantization import quantize_dynamic

    inputs, outliers = _sample(config, tokenizer, parts), Counter[str]()
    outputs = _check(model, tokenizer, inputs)
    layers = {layer: f"model.{name}" for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}

    def watch(layer: nn.Linear, arguments: tuple[Tensor]) -> None:
        outliers[layers[layer]] += int(arguments[0].abs().max() / (arguments[0].abs().mean() + 1e-9))

    for layer in layers:
        layer.register_forward_pre_hook(watch)
    expected, scratch = outputs(TorchBackend(model, tokenizer)), path.parent.with_name("scratch") / path.name
    for share in _FLOAT32_SHARES:
        kept, graph = [name for name, _ in outliers.most_common(int(share * len(outliers)))], onnx.load(source)
        del graph.graph.value_info[:]  # onnxruntime up to 1.30 transposes a weight, and trips over its stored shape
        excluded = [node.name for node in graph.graph.node if node.name.partition(":")[2] in kept]
        for folder in (path.parent, scratch.parent):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        with quiet():  # without `reduce_range`, sums overflow on x86 processors that lack VNNI
            options = {"per_channel": True, "reduce_range": True, "use_external_data_format": True}
            quantize_dynamic(graph, scratch, nodes_to_exclude=excluded, **options)
        save_graph(onnx_ir.external_data.load_to_model(onnx_ir.load(scratch)), path)
        if (lost := disagreement(expected, outputs(OnnxBackend(path, config.pad_token_id)), config)) <= TOLERANCE:
            return Int8Check(texts=len(inputs), disagreement=lost, layers=len(outliers), float32_layers=sorted(kept))
    raise UsageError(f"int8 is {lost:.1%} from this model's answers even with most layers in float32; drop --int8")


MAX_FILE_BYTES = 2_000_000_000  # protobuf's limit is 2 GiB


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter and the quantizer warn of their own internals. The check that follows them tells what matters."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def save_graph(model: Any, path: Path) -> None:
    """Save an `onnx_ir` model. Weights that do not fit go to a second file, under the name that Optimum looks for."""
    import onnx_ir

    path.parent.mkdir(exist_ok=True)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    onnx_ir.save(model, path, external_data=f"{path.name}_data" if size > MAX_FILE_BYTES else None)
