"""Opening a model directory strictly: a damaged file is named, nothing is filled at random, and no code is run."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ...errors import FileError, MissingFileError, UsageError
from ...utils.paths import Source, check_source
from ...utils.stored_json import check_format, read_json
from ..architectures import architecture_named, fastest_class
from .onnx_runtime import is_onnx_folder

MAX_PARAMETERS = 20_000_000_000
MAX_LAYERS = 1024
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")


@contextmanager
def _hub_errors(source: Source) -> Iterator[None]:
    """Give one message for a name that is neither a folder nor on the Hub."""
    check_source(source)
    if Path(source).is_dir():
        yield
        return
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise FileError(f"{source} is not a directory, and the Hub did not give it: {reason}") from error


def check_size(config: PreTrainedConfig, model_class: type[PreTrainedModel], source: object) -> int:
    """Count the parameters that a config asks for, without allocating them, and refuse absurd sizes."""
    layers = max(getattr(config, name, None) or 0 for name in ("num_hidden_layers", "num_decoder_layers"))
    if layers > MAX_LAYERS:
        raise UsageError(f"{source} asks for {layers:,} layers; the limit is {MAX_LAYERS:,}")
    try:
        with torch.device("meta"):
            model_class, config = fastest_class(model_class, config), copy.deepcopy(config)  # building one changes it
            count = getattr(model_class, "from_config", model_class)(config).num_parameters()
    except (RuntimeError, TypeError, AssertionError, ArithmeticError) as error:
        raise UsageError(f"{source} describes a model that cannot be built: {str(error).splitlines()[0]}") from error
    if count > MAX_PARAMETERS:
        raise UsageError(f"{source} asks for {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
    return count


def load_config(source: Source, hub: dict[str, Any] | None = None) -> PreTrainedConfig:
    """Load a model's config. A transformers config becomes our own config class, if that supports its settings."""
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise MissingFileError(f"{source} has no config.json, so it is not a model directory")
    path = Path(source)
    if not (path.is_file() and path.suffix == ".json"):
        with _hub_errors(source):
            path = Path(cached_file(source, "config.json", **hub or {}))
    settings = read_json(path)
    check_format(settings, path)
    for name in ("num_hidden_layers", "n_layers", "num_layers", "num_labels"):  # some configs make lists this long
        limit = 1_000_000 if name == "num_labels" else MAX_LAYERS
        if isinstance(settings.get(name), int) and settings[name] > limit:
            raise UsageError(f"{path} asks for {name}={settings[name]:,}; the limit is {limit:,}")
    try:
        ours = architecture_named(settings.get("model_type"))
        if ours and ours.read_upstream and (config := ours.read_upstream(settings)) is not None:
            return config
        return AutoConfig.from_pretrained(source, trust_remote_code=False, **hub or {})
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from error


def _pickled_shapes(path: Path) -> dict[str, list[int]]:
    try:
        return {name: list(x.shape) for name, x in torch.load(path, "meta", weights_only=True).items()}
    except Exception as error:  # a pickle can fail in any way
        raise UsageError(
            f"{path} is damaged, or is a pickle of more than tensors, which is never opened here"
        ) from error


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    """The tensors in a directory's weights, without their values."""
    index = folder / "model.safetensors.index.json"
    files = ["model.safetensors"]
    if not (folder / files[0]).exists():
        if not index.exists():
            if pickles := sorted(folder.glob("pytorch_model*.bin")):
                return {name: shape for path in pickles for name, shape in _pickled_shapes(path).items()}
            if is_onnx_folder(folder):
                raise UsageError(f"{folder} holds only an ONNX model; this needs the model that it was exported from")
            raise MissingFileError(f"{folder / files[0]} is missing")
        files = sorted(set(read_json(index).get("weight_map", {}).values()))
    shapes: dict[str, list[int]] = {}
    for name in files:
        try:
            with safe_open(folder / name, "pt") as file:
                shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{folder / name} is missing, cut off or damaged: {error}") from error
    return shapes


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the load report and its progress bar, where the caller reports by itself."""
    logs = transformers.utils.logging
    level, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        yield
    finally:
        logs.set_verbosity(level)
        if bars:
            logs.enable_progress_bar()


def load_model(
    source: Source,
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig | None = None,
    *,
    new_head: bool = False,
    dtype: torch.dtype | str = torch.float32,
    hub: dict[str, Any] | None = None,
) -> PreTrainedModel:
    """`model_class.from_pretrained`, where every tensor must come from the checkpoint.

    With `new_head`, what lies outside the encoder may be newly initialized.
    """
    config = config or load_config(source, hub)
    model_class = fastest_class(model_class, config)
    if (needed := getattr(model_class, "config_class", None)) and not isinstance(config, needed):
        config = needed.from_pretrained(source, **hub or {})  # raises, with the reason
    settings, weights = Path(source, "config.json"), Path(source, "model.safetensors")
    count = check_size(config, model_class, settings)
    if hasattr(config, "transformers_weights"):
        raise UsageError(f"{settings} names its own weights file; only model.safetensors and its shards are opened")
    if Path(source).is_dir():
        stored = sum(torch.Size(shape).numel() for shape in weight_shapes(Path(source)).values())
        if count > 2 * stored + 100_000_000:  # loading would allocate all the rest
            raise UsageError(f"{settings} asks for {count:,} parameters, but {weights} holds {stored:,}")
    options = {"weights_only": True, "ignore_mismatched_sizes": True, "output_loading_info": True}  # checked below
    with _hub_errors(source), quiet_transformers():
        model, report = model_class.from_pretrained(source, config=config, dtype=dtype, **options, **hub or {})
    encoder = "" if model.base_model is model else f"{model.base_model_prefix}."

    def in_encoder(name: str) -> bool:
        return name.startswith(encoder) and "pooler." not in name

    for name, found, shape in sorted(report["mismatched_keys"]):
        if in_encoder(name) or not new_head:
            raise UsageError(f"{weights}: {name} has shape {tuple(found)}, but config.json asks for {tuple(shape)}")
    missing = sorted(report["missing_keys"], key=lambda name: (not in_encoder(name), name))
    if missing and (in_encoder(missing[0]) or not new_head):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        hint = "" if in_encoder(missing[0]) else f"; it has no head for a {type(model).__name__}"
        raise UsageError(f"{weights} lacks the tensor {missing[0]}{more}{hint}")
    if extra := [name for name in report["unexpected_keys"] if ".layer." in name or ".layers." in name]:
        raise UsageError(f"{weights} holds {min(extra)}, for which config.json has no place")
    model.fresh_tensors = sorted([*missing, *(name for name, *_ in report["mismatched_keys"])])
    return model


def saved_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class of transformers that wrote a checkpoint."""
    name = (config.architectures or ["AutoModel"])[0]
    if not hasattr(transformers, name):
        raise UsageError(f"config.json names the class {name}, which transformers does not have")
    return getattr(transformers, name)


def has_tokenizer(source: Source) -> bool:
    return not Path(source).is_dir() or any(any(Path(source).glob(pattern)) for pattern in _TOKENIZER_FILES)


def load_tokenizer(source: Source, hub: dict[str, Any] | None = None) -> PreTrainedTokenizerBase:
    if not has_tokenizer(source):
        raise MissingFileError(f"{source} holds no tokenizer (no tokenizer.json or vocabulary file)")
    with _hub_errors(source):
        try:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub or {})
        except Exception as error:  # `tokenizers` raises bare Exceptions
            if isinstance(error, OSError) and not Path(source).is_dir():
                raise
            raise UsageError(
                f"the tokenizer files of {source} (tokenizer.json, ...) cannot be read: {error}"
            ) from error


def check_tokenizer_fits(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, own: bool = True) -> None:
    """Refuse a tokenizer that does not match `vocab_size`. The model's `own` may be smaller, if that was rounded up."""
    size = config.vocab_size
    spare = max(size // 100, min(size & -size, 128) - 1) if own else 0
    if not 0 <= size - len(tokenizer) <= spare:
        raise UsageError(
            f"the tokenizer has {len(tokenizer)} tokens, but the model's vocabulary has {config.vocab_size}; "
            "use the model's own tokenizer, or resize_token_embeddings first"
        )


def max_sequence_length(config: PreTrainedConfig) -> int:
    """`max_positions`, or a usual length for a model without a limit."""
    return max_positions(config) or 512


def max_positions(config: PreTrainedConfig) -> int | None:
    """The longest sequence that a model takes, where it has a limit."""
    positions = getattr(config, "max_position_embeddings", None)
    if positions and config.model_type in ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer"):
        return positions - config.pad_token_id - 1  # they count positions from after the pad id
    return positions
