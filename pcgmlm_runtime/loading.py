"""Opening a model: its settings, its tokenizer, and a backend that can run its weights."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from shutil import which
from typing import Any

from .backends.onnx import OnnxBackend
from .chunks import Backend
from .description import Kind, describe
from .embedding import EmbedderModules
from .errors import MissingFileError, UsageError
from .files import ONNX_FILE, Source, check_format, check_source, is_onnx_folder, model_file, read_json
from .settings import config_from_json
from .tokenizer import Tokenizer, input_names_in_transformers

BACKENDS = ("kernels", "onnx", "torch")
PRECISIONS = ("float32", "bfloat16")
_PLUGINS = "pcgmlm_runtime.backends"  # the entry points by which another package supplies a backend
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_KERNEL_FAMILIES, _ADAPTER = ("bert", "pcg-bert", "modernbert"), "adapter_config.json"
_GPU_DEVICES, _GPU_TOOLS = ("/dev/nvidiactl", "/dev/kfd", "/dev/accel"), ("nvidia-smi", "xpu-smi")


@dataclass(frozen=True)
class Model:
    """An opened model. `config` is any object with the fields of its config.json.

    The backend gives logits or, for a model with an `embedder`, the last hidden states.
    """

    config: Any
    tokenizer: Tokenizer
    backend: Backend
    embedder: EmbedderModules | None = None


def _has_only_onnx(source: Source) -> bool:
    if Path(source).is_dir():
        return is_onnx_folder(source)
    return not any(model_file(source, name) for name in _WEIGHTS) and model_file(source, ONNX_FILE) is not None


def _required_file(source: Source, name: str) -> Path:
    if (path := model_file(source, name)) is None:
        raise MissingFileError(f"{source} has no {name}")
    return path


def _read_config(source: Source) -> tuple[Any, EmbedderModules | None]:
    stored = read_json(path := _required_file(source, "config.json"))
    check_format(stored, path)
    config = config_from_json(stored)
    find = partial(model_file, source)
    description = describe(str(source), config, find)
    description.require(Kind.CLASSIFIER, Kind.TAGGER, Kind.EMBEDDER, wanted="a classifier")
    return config, EmbedderModules.read(str(source), config, find) if description.kind is Kind.EMBEDDER else None


def _read_tokenizer(source: Source, config: Any) -> tuple[Tokenizer, dict[str, Any]]:
    """Also returns its tokenizer_config.json."""
    settings = read_json(path) if (path := model_file(source, "tokenizer_config.json")) else {}
    tokenizer = Tokenizer.from_file(_required_file(source, "tokenizer.json"), settings)
    check_vocabulary_size(tokenizer.backend.get_vocab_size(), config)
    return tokenizer, settings


def check_vocabulary_size(tokens: int, config: Any, own: bool = True) -> None:
    """Refuse a tokenizer that does not match `vocab_size`. The model's `own` may be smaller, if that was rounded up."""
    size = config.vocab_size
    spare = max(size // 100, min(size & -size, 128) - 1) if own else 0
    if not 0 <= size - tokens <= spare:
        raise UsageError(
            f"the tokenizer has {tokens} tokens, but the model's vocabulary has {size}; "
            "use the model's own tokenizer, or resize_token_embeddings first"
        )


def open_onnx(source: Source, config: Any, threads: int | None, needs_logits: bool = True) -> OnnxBackend:
    model_file(source, f"{ONNX_FILE}_data")  # downloads the weights of a large model beside its graph
    backend = OnnxBackend(path := _required_file(source, ONNX_FILE), config.pad_token_id, threads)
    if needs_logits and backend.output_name != "logits":
        raise UsageError(f"{path} is an encoder without a head, so it has no logits to predict from")
    return backend


def _open_kernels(source: Source, threads: int | None, precision: str | None) -> Model:
    config, embedder = _read_config(source)
    if config.model_type not in _KERNEL_FAMILIES or model_file(source, _ADAPTER):
        raise UsageError("they take BERT and ModernBERT, without adapters")
    weights, (tokenizer, settings) = _required_file(source, _WEIGHTS[0]), _read_tokenizer(source, config)
    if (names := input_names_in_transformers(tokenizer, settings)) is None:
        raise UsageError("its tokenizer needs transformers")
    from .backends.kernels import KernelBackend  # slow to import, and a wheel with ONNX lacks Numba

    backend = KernelBackend(weights, config, "token_type_ids" in names, threads, embedder is None, precision)
    return Model(config, tokenizer, backend, embedder)


def _plugin(name: str) -> Any:
    from importlib.metadata import entry_points  # slow to import

    return next((each.load() for each in entry_points(group=_PLUGINS, name=name)), None)


def _plugin_has_accelerator() -> bool:
    return bool((ask := _plugin("has_accelerator")) and ask())


def _may_have_accelerator() -> bool:
    """Return whether to ask torch, which takes seconds to import."""
    if "torch" in sys.modules:
        return sys.modules["torch"] is not None
    is_apple = sys.platform == "darwin" and os.uname().machine == "arm64"
    return is_apple or any(map(os.path.exists, _GPU_DEVICES)) or any(map(which, _GPU_TOOLS))


def open_light(
    source: Source,
    backend: str | None,
    threads: int | None,
    has_accelerator: Callable[[], bool] = _plugin_has_accelerator,
    precision: str | None = None,
) -> Model | None:
    """Open a model with a backend of this package, or return None if it is one for torch and transformers."""
    check_source(source)
    if precision not in (None, *PRECISIONS):
        raise UsageError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    if backend == "onnx" or (backend is None and _has_only_onnx(source)):
        config, embedder = _read_config(source)
        if model_file(source, "tokenizer.json"):
            graph = open_onnx(source, config, threads, needs_logits=embedder is None)
            return Model(config, _read_tokenizer(source, config)[0], graph, embedder)
    elif backend == "kernels" or (backend is None and not (_may_have_accelerator() and has_accelerator())):
        try:
            return _open_kernels(source, threads, precision)
        except UsageError as error:  # unless they were asked for, transformers runs the model or says what is wrong
            if backend:
                raise UsageError(f"the kernels cannot run {source}: {error}") from error
    return None


def open_model(
    source: Source, backend: str | None = None, threads: int | None = None, precision: str | None = None
) -> Model:
    """Open a folder or a name on the Hub. What this package cannot run by itself goes to hf-pcgmlm, if it is there."""
    if backend not in (None, *BACKENDS):
        raise UsageError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    source = os.path.expanduser(source)
    if model := open_light(source, backend, threads, precision=precision):
        return model
    if open_with_torch := _plugin("torch"):
        return open_with_torch(source)
    _read_config(source)
    raise UsageError(
        f"{source} needs torch and transformers; install hf-pcgmlm, or run `pcgmlm export --format onnx` where it is"
    )
