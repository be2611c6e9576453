"""`pcgmlm export`: a model folder that opens with transformers alone, or with ONNX Runtime."""

import shutil
from pathlib import Path

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ...config.options import EXPORT_FORMATS, check_choice
from ...config.reading import ReadOptions
from ...data.corpus.builtin import BuiltinPart
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...model.bert.checkpoint import upstream_config
from ...model.io.description import Kind, describe_model
from ...model.io.loading import ModelSource, has_tokenizer, load_config, load_model, load_tokenizer, quiet_transformers
from ...model.io.onnx_runtime import require_onnx_extra
from ...model.io.untrained import UntrainedParts
from ...reports.cards import CURVE, exported_card
from ...utils.atomic import check_unused, model_directory
from ...utils.paths import Paths, Source
from ..common.objects import Data, Model, as_data, as_models, restoring_process_state
from .onnx import OnnxExport, export_onnx


def _upstream_class(source: ModelSource, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the class of transformers for a checkpoint. ELECTRA is exported as its discriminator's encoder."""
    name = (config.architectures or ["AutoModel"])[0]
    name = {"PCGElectraForPreTraining": "BertModel"}.get(name, name.removeprefix("PCG"))
    if not hasattr(transformers, name):
        raise UsageError(f"{source} is a {name}, a class that transformers does not have")
    return getattr(transformers, name)


@restoring_process_state()
def export(
    model: Model,
    directory: Source,
    *,
    overwrite: bool = False,
    format: str = "transformers",
    int8: bool = False,
    check_file: Paths | Data | None = None,
    tokenizer: Source | PreTrainedTokenizerBase | None = None,
) -> str | OnnxExport:
    """Write a masked LM, an encoder or a classifier so that it needs nothing of this package.

    Args:
        model: a folder, a name on the Hub, a model object or an earlier result.
        directory: where to write it.
        overwrite: replace a model that is there.
        format: "transformers" for transformers' own classes, or "onnx" for `model.onnx`.
        int8: quantize the ONNX model, apart from the layers that would change its answers.
        check_file: texts like those that the model will get, to check int8 on. By default, built-in English.
        tokenizer: the tokenizer of a model object. By default, that of the folder that the model was loaded from.

    Returns:
        The name of the model's class. For ONNX, a dict with that `architecture`, and with the size, the latency and
        the difference from PyTorch under `runtimes`.

    Examples:
        >>> export("finetuned", "deployed", format="onnx", int8=True)
    """
    (source,), target = as_models([model], {"tokenizer": tokenizer}), Path(directory).expanduser()
    check_choice("format", format, EXPORT_FORMATS)
    if int8 and format != "onnx":
        raise UsageError("int8 needs --format onnx")
    if check_file is not None and not int8:
        raise UsageError("check_file is the text that int8 is checked on; add --int8")
    if not (overwrite and target.is_dir()):
        check_unused(target, "choose another, or pass --overwrite")
    description = describe_model(source)
    description.refuse(Kind.SETFIT, because="an export would lack that head")
    if format != "onnx":
        return _export_for_transformers(source, target)
    description.refuse(Kind.SPARSE, Kind.MULTI_VECTOR, Kind.MODULAR_RERANKER, because="ONNX export cannot write one")
    if target.resolve() == Path(str(source)).resolve():
        raise UsageError(f"the ONNX model would replace the weights of {source}; give it its own folder")
    require_onnx_extra("onnx", "onnxruntime", "onnxscript")
    parts = [BuiltinPart()] if check_file is None else file_parts(as_data(check_file), ReadOptions())
    return export_onnx(source, target, parts if int8 else None)


def _export_for_transformers(source: ModelSource, target: Path) -> str:
    config = upstream_config(load_config(source))
    model_class = _upstream_class(source, config)
    model = load_model(source, model_class, config, new_head=model_class is transformers.BertModel, dtype="auto")
    if model.fresh_tensors:
        model.pooler = None  # never trained, so it is not passed off as part of the model
    untrained = UntrainedParts.read(source, model)
    with model_directory(target) as staged, quiet_transformers():
        model.save_pretrained(
            staged, save_original_format=config.model_type != "bert"
        )  # or it writes `gamma` and `beta`
        untrained.write(staged)
        if has_tokenizer(source):
            load_tokenizer(source).save_pretrained(staged)
        if (card := Path(str(source), "README.md")).is_file():
            (staged / card.name).write_bytes(exported_card(card.read_bytes(), type(model).__name__))
        if (curve := Path(str(source), CURVE)).is_file():
            shutil.copyfile(curve, staged / CURVE)
    return type(model).__name__
