"""`pcgmlm export --format onnx`: export the graph, quantize it if asked, and check it against PyTorch."""

import ast
import copy
import inspect
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from pcgmlm_runtime import Predictor
from pcgmlm_runtime.backends.onnx import OnnxBackend
from pcgmlm_runtime.encoding import Input
from pcgmlm_runtime.files import ONNX_FILE, read_json
from pcgmlm_runtime.loading import open_light
from pcgmlm_runtime.settings import max_sequence_length

from ...errors import UsageError, as_usage_error
from ...finetuning.models import predictor_of
from ...model.bert.checkpoint import upstream_config
from ...model.checkpoint import Checkpoint
from ...model.untrained import UntrainedParts, embedder_files
from ...readers.sources import Part
from ...reports.cards import write_card
from ...tasks import saved_task
from ...utils.atomic import model_directory
from .int8 import Int8Check, quiet, save_graph, write_int8

Batch = dict[str, Tensor]

_AUTO_CLASSES = {  # by the end of the checkpoint's class name
    "ForMaskedLM": AutoModelForMaskedLM,
    "ForSequenceClassification": AutoModelForSequenceClassification,
    "ForTokenClassification": AutoModelForTokenClassification,
    "ForPreTraining": AutoModel,
    "Model": AutoModel,
}
_TOLERANCE = 1e-3  # relative to the largest output. Rounding stays far below it, and a wrong graph far above
_TIMED_LENGTH, _TIMED_RUNS = 128, 15
_INT8_FORM = "to ONNX in int8. Any scores above are from before it was quantized, and `pcgmlm eval` gives its own"
_PROBE = "Zoë's X-ray (No. 3.5) showed  NOTHING [SEP] in 東京, naïve or not!"


class Runtime(TypedDict):
    name: str  # pytorch, onnx or onnx-int8
    size_bytes: int
    latency_ms: float  # the median for one sequence of `timed_length` tokens, on the CPU
    max_difference: float  # from PyTorch's outputs


class OnnxExport(TypedDict):
    architecture: str
    directory: str
    inputs: list[str]
    output: str
    checked_lengths: list[int]
    timed_length: int
    runtimes: list[Runtime]  # the last one is what the directory holds
    int8: Int8Check | None


class _FirstOutput(nn.Module):
    """A model whose only output is its logits, or an encoder's last hidden state."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        segments = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **segments)[0]


def _auto_class_and_output(source: Checkpoint, config: PreTrainedConfig) -> tuple[type[AutoModel], str]:
    architecture = (config.architectures or ["AutoModel"])[0]
    for ending, auto_class in _AUTO_CLASSES.items():
        if architecture.endswith(ending) and not config.is_encoder_decoder:
            return auto_class, "last_hidden_state" if auto_class is AutoModel else "logits"
    raise UsageError(f"{source} is a {architecture}; ONNX export takes encoders, masked LMs, classifiers and taggers")


def _input_names(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The inputs that the tokenizer returns and the model reads, so that one can be fed straight to the other."""
    segments = "token_type_ids"
    has_segments = segments in tokenizer.model_input_names and segments in inspect.signature(model.forward).parameters
    return ["input_ids", "attention_mask", *([segments] if has_segments else [])]


def _random_batch(lengths: list[int], names: list[str], config: PreTrainedConfig, left: bool = False) -> Batch:
    """Sequences of random tokens, padded to the longest, whose second halves are a second segment."""
    sizes, positions = torch.tensor(lengths)[:, None], torch.arange(max(lengths))
    real = positions < sizes
    ids = torch.randint(config.vocab_size, real.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    batch = {
        "input_ids": ids.masked_fill(~real, config.pad_token_id or 0),
        "attention_mask": real.long(),
        "token_type_ids": (real & (positions >= sizes // 2) & (getattr(config, "type_vocab_size", 1) > 1)).long(),
    }
    return {name: batch[name].flip(1) if left else batch[name] for name in names}


def _lengths_to_check(config: PreTrainedConfig) -> list[list[int]]:
    """One sequence, a full batch, a padded batch, and a padded batch that reaches beyond any local attention window."""
    longest = max(256, getattr(config, "local_attention", 0) + 32)
    batches = [[3], [16, 16], [45, 7, 29], [longest, 20]]
    return [[min(length, max_sequence_length(config)) for length in lengths] for lengths in batches]


def _write_graph(model: PreTrainedModel, example: Batch, output: str, path: Path) -> None:
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    failure = f"torch cannot export a {type(model).__name__} to ONNX"
    with quiet(), as_usage_error(failure, torch.onnx.OnnxExporterError):
        program = torch.onnx.export(
            _FirstOutput(model), (), kwargs=example, dynamic_shapes=axes, output_names=[output], verbose=False
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        if node.op_type in ("MatMul", "Gemm"):  # named for its module, so that int8 can leave a layer out
            scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[0, 0]"))
            node.name = f"{node.name}:{scopes[-2]}"
        node.metadata_props.clear()  # stack traces, with this machine's paths
    save_graph(program.model, path)


def _at_real_tokens(output: Tensor, batch: Batch) -> Tensor:
    return output[batch["attention_mask"] != 0] if output.ndim == 3 else output


def _latency_ms(run: Callable[[Batch], Tensor], batch: Batch) -> float:
    seconds = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        run(batch)
        seconds.append(time.perf_counter() - start)
    return round(1000 * statistics.median(seconds), 3)


@torch.no_grad()
def _measure(
    reference: nn.Module, folders: dict[str, Path], config: PreTrainedConfig, checked: list[Batch], timed: Batch
) -> list[Runtime]:
    """Run the PyTorch model and each graph. A float32 graph that gives other outputs is refused."""
    expected = [_at_real_tokens(reference(**batch), batch) for batch in checked]
    size = sum(parameter.nbytes for parameter in reference.parameters())
    latency = _latency_ms(lambda batch: reference(**batch), timed)
    runtimes = [Runtime(name="pytorch", size_bytes=size, latency_ms=latency, max_difference=0.0)]
    for name, folder in folders.items():
        graph = OnnxBackend(folder / ONNX_FILE, config.pad_token_id, torch.get_num_threads())

        def run(batch: Batch, graph: OnnxBackend = graph) -> Tensor:
            return torch.from_numpy(graph.run({name: values.numpy() for name, values in batch.items()}))

        errors = [(_at_real_tokens(run(b), b) - want).abs().max() for b, want in zip(checked, expected, strict=True)]
        difference = float(torch.stack(errors).max())
        scale = max(1.0, *(float(want.abs().max()) for want in expected))
        if name == "onnx" and not difference <= _TOLERANCE * scale:
            raise UsageError(f"the ONNX graph differs from PyTorch by {difference:.2g}, so nothing was written")
        size = sum(path.stat().st_size for path in folder.iterdir())
        runtimes.append(
            Runtime(name=name, size_bytes=size, latency_ms=_latency_ms(run, timed), max_difference=difference)
        )
    return runtimes


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save the tokenizer under the names that transformers 4 knows too, because Optimum needs that release."""
    tokenizer.save_pretrained(folder)
    settings = read_json(path := folder / "tokenizer_config.json")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    path.write_text(json.dumps(settings, indent=2))


def _check_tokenizer(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Refuse a classifier whose saved files, which the runtime reads without transformers, give other tokens."""
    task = saved_task(model.config)
    if task and (exported := open_light(folder, None, None)):
        predictors = Predictor(exported, truncate=True), predictor_of(model, tokenizer, task, truncate=True)
        probe = [Input(_PROBE, None if task.is_tagger else _PROBE)]
        found, expected = (next(each.encode(probe))[1].ids.tolist() for each in predictors)
        if found != expected:
            raise UsageError("the saved tokenizer.json gives other tokens than transformers, so nothing was written")


def export_onnx(
    source: Checkpoint, directory: Path, int8_texts: Sequence[Part] | None, package: str | None = None
) -> OnnxExport:
    """Write `model.onnx`, quantized if there are `int8_texts`, with the config, tokenizer, card and any modules.

    The graph is traced from transformers' class, and checked against the class that `predict` runs for the model.
    `package` is the name of the wheel that the folder is for, if it is for one.
    """
    config, tokenizer = upstream_config(source.copy_config()), source.load_tokenizer()
    embedder = UntrainedParts(files=embedder_files(source))
    auto_class, output = _auto_class_and_output(source, config)
    if embedder.files and auto_class is AutoModelForMaskedLM:  # an adapted embedder, whose head only served training
        auto_class, output = AutoModel, "last_hidden_state"
    is_encoder = auto_class is AutoModel  # its pooler may be missing, and is not exported
    reference = _FirstOutput(source.load(auto_class, new_head=is_encoder))
    with torch.device("meta"):
        model_class = type(auto_class.from_config(copy.deepcopy(config)))
    model = source.load(model_class, config, new_head=is_encoder, attn_implementation="eager")
    names, lengths = _input_names(model, tokenizer), _lengths_to_check(config)
    left = tokenizer.padding_side == "left"
    config.dtype, config.architectures = torch.float32, [model_class.__name__]
    checked = [_random_batch(each, names, config, left) for each in lengths]
    timed_length = min(_TIMED_LENGTH, max_sequence_length(config))
    with tempfile.TemporaryDirectory() as scratch:
        folders, int8 = {"onnx": Path(scratch, "float32")}, None
        _write_graph(model, checked[2], output, folders["onnx"] / ONNX_FILE)
        if int8_texts:
            folders["onnx-int8"] = Path(scratch, "int8")
            paths = [folder / ONNX_FILE for folder in folders.values()]
            int8 = write_int8(paths[0], paths[1], model, config, tokenizer, int8_texts)
        runtimes = _measure(reference, folders, config, checked, _random_batch([timed_length], names, config))
        with model_directory(directory) as staged:
            shutil.copytree(folders[runtimes[-1]["name"]], staged, dirs_exist_ok=True)
            config.save_pretrained(staged)
            _save_tokenizer(tokenizer, staged)
            embedder.write(staged)
            _check_tokenizer(staged, model, tokenizer)
            write_card(source, staged, config, _INT8_FORM if int8 else "to ONNX", package)
    return OnnxExport(
        architecture=type(model).__name__,
        directory=str(directory),
        inputs=names,
        output=output,
        checked_lengths=sorted({length for each in lengths for length in each}),
        timed_length=timed_length,
        runtimes=runtimes,
        int8=int8,
    )
