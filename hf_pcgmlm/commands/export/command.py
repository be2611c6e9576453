"""`pcgmlm export`: a model folder that opens with transformers alone or with ONNX Runtime, or a wheel."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime import Predictor
from pcgmlm_runtime.backends.onnx import require_onnx_packages
from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.files import Source

from ...calls import Data, ModelLike, as_data, open_models, restoring_process_state
from ...data.corpus.passages import BuiltinPart
from ...errors import UsageError
from ...model.bert.checkpoint import upstream_config
from ...model.checkpoint import Checkpoint, quiet_transformers
from ...model.untrained import UntrainedParts
from ...options.base import ReadOptions, check_choice
from ...options.classifiers import EXPORT_FORMATS
from ...readers.sources import file_parts
from ...reports.cards import write_card
from ...utils.atomic import check_unused, model_directory, replace_file
from ...utils.paths import Paths
from .onnx import export_onnx
from .wheel import BACKEND_REQUIREMENTS, build_wheel, check_version, package_name


def _upstream_class(source: Checkpoint, config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return the class of transformers for a checkpoint. ELECTRA is exported as its discriminator's encoder."""
    name = (config.architectures or ["AutoModel"])[0]
    name = {"PCGElectraForPreTraining": "BertModel"}.get(name, name.removeprefix("PCG"))
    if not hasattr(transformers, name):
        raise UsageError(f"{source} is a {name}, a class that transformers does not have")
    return getattr(transformers, name)


def _check_options(format: str, backend: str, name: str | None, int8: bool, check_file: object) -> None:
    check_choice("format", format, EXPORT_FORMATS)
    check_choice("backend", backend, tuple(BACKEND_REQUIREMENTS))
    if backend != "onnx" and format != "wheel":
        raise UsageError("backend is what runs a wheel's model; add --format wheel")
    if int8 and (format == "transformers" or backend != "onnx"):
        raise UsageError("int8 needs --format onnx, or a wheel with the backend onnx")
    if name is not None and format != "wheel":
        raise UsageError("name is what a wheel's package is called; add --format wheel")
    if check_file is not None and not int8:
        raise UsageError("check_file is the text that int8 is checked on; add --int8")


@restoring_process_state()
def export(
    model: ModelLike,
    directory: Source,
    *,
    overwrite: bool = False,
    format: str = "transformers",
    name: str | None = None,
    package_version: str = "1.0.0",
    backend: str = "onnx",
    int8: bool = False,
    check_file: Paths | Data | None = None,
    tokenizer: Source | PreTrainedTokenizerBase | None = None,
) -> str | Mapping[str, Any]:
    """Write a masked LM, an encoder or a classifier so that it needs nothing of this package.

    Args:
        model: a folder, a name on the Hub, a model object or an earlier result.
        directory: where to write it.
        overwrite: replace a model that is there.
        format: "transformers" for transformers' own classes, "onnx" for `model.onnx`, or "wheel" for a package of a
            classifier or a tagger that installs without torch.
        name: what a wheel's package is called. By default, as the model's folder.
        package_version: a wheel's version.
        backend: what runs a wheel's model: "onnx", or "kernels", which are faster and need Numba.
        int8: quantize the ONNX model, apart from the layers that would change its answers.
        check_file: texts like those that the model will get, to check int8 on. By default, built-in English.
        tokenizer: the tokenizer of a model object. By default, that of the folder that the model was loaded from.

    Returns:
        The name of the model's class. For ONNX and a wheel, a dict with that `architecture`, and with the size, the
        latency and the difference from PyTorch under `runtimes`. A wheel's path is under `wheel`.

    Examples:
        >>> export("finetuned", "deployed", format="onnx", int8=True)
    """
    (source,), target = open_models([model], {"tokenizer": tokenizer}), Path(directory).expanduser()
    _check_options(format, backend, name, int8, check_file)
    if not (overwrite and target.is_dir()):
        check_unused(target, "choose another, or pass --overwrite")
    description = source.description
    description.refuse(Kind.SETFIT, because="an export would lack that head")
    if format == "transformers":
        return _export_for_transformers(source, target)
    description.refuse(Kind.SPARSE, Kind.MULTI_VECTOR, Kind.MODULAR_RERANKER, because="ONNX export cannot write one")
    if target.resolve() == Path(str(source)).resolve():
        raise UsageError(f"the ONNX model would replace the weights of {source}; give it its own folder")
    if backend == "onnx":
        require_onnx_packages("onnx", "onnxruntime", "onnxscript")
    parts = [BuiltinPart()] if check_file is None else file_parts(as_data(check_file), ReadOptions())
    if format == "onnx":
        return export_onnx(source, target, parts if int8 else None)
    description.require(Kind.CLASSIFIER, Kind.TAGGER, wanted="a classifier")
    require_onnx_packages("build", "setuptools")
    check_version(package_version)
    package = package_name(name, source)
    with tempfile.TemporaryDirectory() as scratch:
        if backend == "onnx":
            result = dict(export_onnx(source, Path(scratch), parts if int8 else None, package))
        else:
            result = {"architecture": _export_for_transformers(source, Path(scratch), package)}
            Predictor(scratch, backend=backend)  # which refuses a model that the kernels cannot run
        file_name, content = build_wheel(Path(scratch), package, package_version, backend)
    replace_file(target / file_name, content)
    return {**result, "directory": str(target), "wheel": str(target / file_name), "package": package}


def _export_for_transformers(source: Checkpoint, target: Path, package: str | None = None) -> str:
    config = upstream_config(source.copy_config())
    model_class = _upstream_class(source, config)
    model = source.load(model_class, config, new_head=model_class is transformers.BertModel, dtype="auto")
    if model.fresh_tensors:
        model.pooler = None  # never trained, so it is not passed off as part of the model
    untrained = UntrainedParts.read(source, model)
    with model_directory(target) as staged, quiet_transformers():
        model.save_pretrained(
            staged, save_original_format=config.model_type != "bert"
        )  # or it writes `gamma` and `beta`
        untrained.write(staged)
        if source.has_tokenizer:
            source.load_tokenizer().save_pretrained(staged)
        form = "as a package" if package else f"as a `{type(model).__name__}`, which needs only transformers"
        write_card(source, staged, config, form, package)
    return type(model).__name__
