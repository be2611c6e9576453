"""`pcgmlm export`: a model folder that opens with transformers alone, or with ONNX Runtime."""

import copy
import shutil
import tempfile
from pathlib import Path
from typing import cast

from transformers import PreTrainedConfig, PreTrainedModel

from ..config.options import EXPORT_FORMATS, check_choice
from ..errors import UsageError
from ..model.bert.checkpoint import EXPORTED_AS, upstream_config, write_weights
from ..model.bert.config import LOADER_FILE, PCGBertConfig
from ..model.io.loading import has_tokenizer, load_config, load_model, load_tokenizer, quiet_transformers, saved_class
from ..model.io.onnx_runtime import require_onnx_extra
from ..model.io.untrained import EMBEDDER_MODULES, UntrainedParts
from ..reports.cards import CURVE, exported_card
from ..utils.atomic import model_directory
from ..utils.paths import Source
from .build.pretrained import TRAINED_LENGTH
from .export_onnx import OnnxExport, export_onnx
from .objects import Model, library_call


def _as_upstream_bert(model: Source, config: PreTrainedConfig) -> tuple[PreTrainedModel, PreTrainedConfig]:
    """The model, and its config in transformers' own class."""
    architecture = (config.architectures or ["BertModel"])[0]
    kind = next((kind for ending, kind in EXPORTED_AS.items() if architecture.endswith(ending)), None)
    if kind is None:
        raise UsageError(f"{model} is a {architecture}; export takes BERT masked LMs, encoders and classifiers")
    network = load_model(model, kind, config, new_head=kind is EXPORTED_AS["BertModel"], dtype="auto")
    if network.fresh_tensors:
        network.pooler = None  # never trained, so it is not passed off as part of the model
    upstream = upstream_config(network.config)
    upstream.architectures = [kind.__name__.removeprefix("PCG")]
    return network, upstream


def convert_in_place(folder: Path) -> None:
    """Rewrite a saved model in place in transformers' own class. It keeps its training sequence length."""
    if (folder / LOADER_FILE).exists():
        config = load_config(folder)
        network, upstream = _as_upstream_bert(folder, copy.deepcopy(config))
        upstream.update({name: value for name, value in vars(config).items() if name == TRAINED_LENGTH})
        network = copy.deepcopy(network)  # its tensors may be mapped from the files that go
        untrained = UntrainedParts.read(folder, network)
        for path in (*folder.glob("model*.safetensors*"), folder / LOADER_FILE):
            path.unlink()
        write_weights(network, upstream, folder)
        untrained.write(folder)


@library_call(models=("model",))
def export(
    model: Model, directory: Source, *, overwrite: bool = False, format: str = "transformers", int8: bool = False
) -> str | OnnxExport:
    """Write a masked LM, an encoder or a classifier so that it needs nothing of this package.

    Args:
        model: a folder, a name on the Hub, a model object or an earlier result.
        directory: where to write it.
        overwrite: replace a model that is there.
        format: "transformers" for transformers' own classes, or "onnx" for `model.onnx`.
        int8: quantize the ONNX model.

    Returns:
        The name of the model's class. For ONNX, a dict with that `architecture`, and with the size, the latency and
        the difference from PyTorch under `runtimes`.

    Examples:
        >>> export("finetuned", "deployed", format="onnx", int8=True)
    """
    model = cast(Source, model)  # `library_call` has turned objects into these
    target = Path(directory)
    check_choice("format", format, EXPORT_FORMATS)
    if int8 and format != "onnx":
        raise UsageError("int8 needs --format onnx")
    if target.exists() and (not target.is_dir() or (any(target.iterdir()) and not overwrite)):
        raise UsageError(f"{target} exists and is not an empty folder; choose another, or pass --overwrite")
    if format != "onnx":
        return _export_for_transformers(model, target)
    if target.resolve() == Path(model).resolve():
        raise UsageError(f"the ONNX model would replace the weights of {model}; give it its own folder")
    require_onnx_extra("onnx", "onnxruntime", "onnxscript")
    with tempfile.TemporaryDirectory() as upstream_folder, quiet_transformers():
        _export_for_transformers(model, Path(upstream_folder))
        return export_onnx(model, Path(upstream_folder), target, int8)


def _export_for_transformers(model: Source, target: Path) -> str:
    config = load_config(model)
    if isinstance(config, PCGBertConfig):
        network, upstream = _as_upstream_bert(model, config)
    else:  # it is in transformers' own class already
        network, upstream = load_model(model, saved_class(config), config, dtype="auto"), None
    tokenizer = load_tokenizer(model) if has_tokenizer(model) else None
    untrained = UntrainedParts.read(model, network)
    with model_directory(target) as staged:
        write_weights(network, upstream, staged) if upstream else network.save_pretrained(staged)
        untrained.write(staged)
        architecture = (upstream or network.config).architectures[0]
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        if (card := Path(model, "README.md")).is_file():
            (staged / card.name).write_bytes(exported_card(card.read_bytes(), architecture))
        if (curve := Path(model, CURVE)).is_file():
            shutil.copyfile(curve, staged / CURVE)
    if not untrained.files:
        (target / EMBEDDER_MODULES).unlink(missing_ok=True)  # left by the model that was replaced
    return architecture
