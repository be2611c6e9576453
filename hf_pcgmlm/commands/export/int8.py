"""Dynamic int8 quantization that is checked on real text, and leaves the layers that suffer in float32."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...data.labelled.inputs import read_inputs
from ...data.labelled.layout import Hints
from ...data.reading.sources import FilePart, Part
from ...errors import UsageError
from ...model.io.lengths import reading_length
from ...model.io.onnx_runtime import OnnxModel
from ...tasks import saved_task
from ..finetune.data import saved_hints
from .graphs import quiet, save_graph

_TEXTS, _LENGTH, _MASK_EVERY = 128, 128, 7
TOLERANCE = 0.01
_FLOAT32_SHARES = (0, 1 / 8, 1 / 4, 1 / 2, 3 / 4)  # of the linear layers, tried in turn
Input = tuple[Mapping[str, Tensor], Tensor]  # one text, and the positions whose outputs count


class Int8Check(TypedDict):
    texts: int
    disagreement: float
    layers: int
    float32_layers: list[str]


def _inputs(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, parts: Sequence[Part]) -> list[Input]:
    task, inputs = saved_task(config), []
    hints = saved_hints(config, task, tokenizer) if task and isinstance(parts[0], FilePart) else Hints()
    examples = (example for example, _ in read_inputs(parts, None, None, hints, Counter()) if str(example.text).strip())
    for example in islice(examples, _TEXTS):
        length = min(_LENGTH, reading_length(config))
        batch = tokenizer(example.text, example.pair, truncation=True, max_length=length, return_tensors="pt")
        counted = torch.ones_like(batch["input_ids"], dtype=torch.bool)
        if config.architectures[0].endswith("ForMaskedLM"):
            counted[0] = torch.arange(counted.shape[1]) % _MASK_EVERY == 1
            batch["input_ids"][counted] = tokenizer.mask_token_id
        inputs.append((batch, counted))
    if not inputs:
        raise UsageError("check_file holds no text")
    return inputs


def _outputs(model: nn.Module, inputs: list[Input], names: list[str]) -> Tensor:
    found = ((model(**{name: batch[name] for name in names})[0], counted) for batch, counted in inputs)
    return torch.cat([output[counted] if output.ndim == 3 else output for output, counted in found])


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
    names: list[str],
    parts: Sequence[Part],
) -> Int8Check:
    """Quantize the graph `source` of `model`. An input has one scale, so the layers with outliers in it suffer most."""
    import onnx
    import onnx_ir
    from onnxruntime.quantization import quantize_dynamic

    inputs, outliers = _inputs(config, tokenizer, parts), Counter[str]()
    layers = {layer: f"model.{name}" for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}

    def watch(layer: nn.Linear, arguments: tuple[Tensor]) -> None:
        outliers[layers[layer]] += int(arguments[0].abs().max() / (arguments[0].abs().mean() + 1e-9))

    for layer in layers:
        layer.register_forward_pre_hook(watch)
    expected, scratch = _outputs(model, inputs, names), path.parent.with_name("scratch") / path.name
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
        if (lost := disagreement(expected, _outputs(OnnxModel(path, config), inputs, names), config)) <= TOLERANCE:
            return Int8Check(texts=len(inputs), disagreement=lost, layers=len(outliers), float32_layers=sorted(kept))
    raise UsageError(f"int8 is {lost:.1%} from this model's answers even with most layers in float32; drop --int8")
