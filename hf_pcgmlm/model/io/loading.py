"""Opening a model directory strictly: a damaged file is named, nothing is filled at random, and no code is run."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from pcgmlm_runtime.description import Description, describe
from pcgmlm_runtime.files import Source, check_format, hub_errors, is_onnx_folder, model_file, read_json
from pcgmlm_runtime.loading import check_vocabulary_size

from ...config.record import last_checkpoint
from ...errors import MissingFileError, UsageError
from ...utils.atomic import NEW_MODEL
from ...utils.paths import InMemory
from ..architectures import fastest_class
from ..base import saved_class_name

MAX_PARAMETERS = 20_000_000_000
MAX_LAYERS = 1024
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
WEIGHTS_INDEX, ADAPTER = "model.safetensors.index.json", "adapter_config.json"

ModelSource = Source | InMemory
Hub = dict[str, str | None]  # `cache_dir`, `revision` and `token`


def local_folder(source: Source, hub: Hub | None = None) -> Path:
    """A model's own folder, or the cache's folder with what has been downloaded of it."""
    with hub_errors(source):
        return Path(cached_file(source, "config.json", **hub or {})).parent


def local_file(source: ModelSource, name: str, hub: Hub | None = None) -> Path | None:
    """Return one of a model's files, downloaded if need be, or None if the model has no such file."""
    return None if isinstance(source, InMemory) else model_file(source, name, hub)


def describe_model(source: ModelSource, hub: Hub | None = None) -> Description:
    """Say what a folder, a name on the Hub or a model in memory holds."""
    return describe(str(source), load_config(source, hub), partial(local_file, source, hub=hub))


def check_size(config: PreTrainedConfig, model_class: type[PreTrainedModel], source: object) -> int:
    """Count the parameters that a config asks for, without allocating them, and refuse absurd sizes."""
    layers = max(getattr(config, name, None) or 0 for name in ("num_hidden_layers", "num_decoder_layers"))
    if layers > MAX_LAYERS:
        raise UsageError(f"{source} asks for {layers:,} layers; the limit is {MAX_LAYERS:,}")
    try:
        with torch.device("meta"):
            model_class, config = fastest_class(model_class, config), copy.deepcopy(config)  # building one changes it
            count = getattr(model_class, "from_config", model_class)(config).num_parameters()
    except (RuntimeError, TypeError, ValueError, AssertionError, ArithmeticError) as error:
        raise UsageError(f"{source} describes a model that cannot be built: {str(error).splitlines()[0]}") from error
    if count > MAX_PARAMETERS:
        raise UsageError(f"{source} asks for {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
    return count


def load_config(source: ModelSource, hub: Hub | None = None) -> PreTrainedConfig:
    """Load a model's config, or copy that of an object in memory."""
    if isinstance(source, InMemory):
        config = copy.deepcopy(getattr(source.value, "config", source.value))
        if isinstance(source.value, PreTrainedModel):
            config.architectures, config.dtype = [saved_class_name(source.value)], source.value.dtype
        return config
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        if Path(source, ADAPTER).is_file():
            raise UsageError(f"{source} is an adapter, which a resume does not merge again; name it as the model")
        if Path(source, NEW_MODEL).is_dir():
            raise MissingFileError(f"saving {source} was interrupted; the whole model is in {Path(source, NEW_MODEL)}")
        if latest := last_checkpoint(str(source)):
            raise MissingFileError(
                f"{source} holds an unfinished run and no final model; its latest checkpoint is {latest}"
            )
        raise MissingFileError(f"{source} has no config.json, so it is not a model directory")
    path = Path(source)
    if not (path.is_file() and path.suffix == ".json"):
        path = local_folder(source, hub) / "config.json"
    settings = read_json(path)
    check_format(settings, path)
    for name in ("num_hidden_layers", "n_layers", "num_layers", "num_labels"):  # some configs make lists this long
        limit = 1_000_000 if name == "num_labels" else MAX_LAYERS
        if isinstance(settings.get(name), int) and settings[name] > limit:
            raise UsageError(f"{path} asks for {name}={settings[name]:,}; the limit is {limit:,}")
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=False, **hub or {})
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise UsageError(f"{path}: {' '.join(str(error).split())}") from error


def _weight_files(folder: Path) -> list[Path]:
    """The files that `from_pretrained` would read."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    if (folder / WEIGHTS_INDEX).exists():
        return [folder / name for name in sorted(set(read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values()))]
    if pickles := sorted(folder.glob("pytorch_model*.bin")):
        return pickles
    if is_onnx_folder(folder):
        raise UsageError(f"{folder} holds only an ONNX model; this needs the model that it was exported from")
    raise MissingFileError(f"{single} is missing")


def _unpickle(path: Path, device: str) -> dict[str, torch.Tensor]:
    try:
        return {name: x.detach() for name, x in torch.load(path, device, weights_only=True).items()}
    except Exception as error:  # a pickle can fail in any way
        raise UsageError(
            f"{path} is damaged, or is a pickle of more than tensors, which is never opened here"
        ) from error


def weight_shapes(folder: Path) -> dict[str, list[int]]:
    """The tensors in a directory's weights, without their values."""
    shapes: dict[str, list[int]] = {}
    for path in _weight_files(folder):
        if path.suffix == ".bin":
            shapes |= {name: list(tensor.shape) for name, tensor in _unpickle(path, "meta").items()}
            continue
        try:
            with safe_open(path, "pt") as file:
                shapes |= {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise UsageError(f"{path} is missing, cut off or damaged: {error}") from error
    return shapes


def read_tensors(folder: Path, names: Sequence[str]) -> dict[str, torch.Tensor]:
    """Copy some tensors out of a directory's weights, which `weight_shapes` has accepted."""
    tensors: dict[str, torch.Tensor] = {}
    for path in _weight_files(folder) if names else ():
        if path.suffix == ".bin":
            tensors |= {name: tensor for name, tensor in _unpickle(path, "cpu").items() if name in names}
        else:
            with safe_open(path, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in file.keys() if name in names}  # noqa: SIM118
    return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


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


def _missed_deberta_head(config: PreTrainedConfig, missing: Iterable[str], unexpected: Iterable[str]) -> bool:
    """DeBERTa's public checkpoints keep their masked-LM head under a name that needs `legacy=False` in the config."""
    return (
        getattr(config, "legacy", False)
        and any(name.startswith("cls.predictions.") for name in missing)
        and any(name.startswith("lm_predictions.lm_head.") for name in unexpected)
    )


def _from_pretrained(source: ModelSource, model_class: type[PreTrainedModel], hub: Hub | None, **options: Any) -> Any:
    if not isinstance(source, InMemory):
        with hub_errors(source):
            return model_class.from_pretrained(source, **options, **hub or {})
    if not issubclass(model_class, PreTrainedModel):  # an Auto class needs a name, so find the class that it stands for
        with torch.device("meta"):
            model_class = type(model_class.from_config(copy.deepcopy(options["config"])))
    tensors = {name: tensor.to("cpu", copy=True) for name, tensor in source.value.state_dict().items()}
    return model_class.from_pretrained(None, state_dict=tensors, **options)


def load_model(
    source: ModelSource,
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig | None = None,
    *,
    new_head: bool = False,
    dtype: torch.dtype | str = torch.float32,
    hub: Hub | None = None,
    **options: object,
) -> PreTrainedModel:
    """`model_class.from_pretrained`, where every tensor must come from the checkpoint.

    With `new_head`, what lies outside the encoder may be newly initialized.
    """
    config = config or load_config(source, hub)
    model_class = fastest_class(model_class, config)
    settings, weights = Path(str(source), "config.json"), Path(str(source), "model.safetensors")
    count = check_size(config, model_class, settings)
    if hasattr(config, "transformers_weights"):
        raise UsageError(f"{settings} names its own weights file; only model.safetensors and its shards are opened")
    if not isinstance(source, InMemory) and Path(source).is_dir():
        stored = sum(torch.Size(shape).numel() for shape in weight_shapes(Path(source)).values())
        if count > 2 * stored + 100_000_000:  # loading would allocate all the rest
            raise UsageError(f"{settings} asks for {count:,} parameters, but {weights} holds {stored:,}")
    options |= {"weights_only": True, "ignore_mismatched_sizes": True, "output_loading_info": True}  # checked below
    options["use_kernels"] = False  # on a GPU, transformers would otherwise download kernels from the Hub
    with quiet_transformers():
        model, report = _from_pretrained(source, model_class, hub, config=config, dtype=dtype, **options)
    if _missed_deberta_head(config, report["missing_keys"], report["unexpected_keys"]):
        config.legacy = False
        return load_model(source, model_class, config, new_head=new_head, dtype=dtype, hub=hub, **options)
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
    if extra := [name for name in report["unexpected_keys"] if re.search(r"^(?!generator\.).*\.layers?\.", name)]:
        raise UsageError(f"{weights} holds {min(extra)}, for which config.json has no place")
    model.fresh_tensors = sorted([*missing, *(name for name, *_ in report["mismatched_keys"])])
    return model


def has_tokenizer(source: ModelSource) -> bool:
    is_folder = not isinstance(source, InMemory) and Path(source).is_dir()
    return not is_folder or any(any(Path(str(source)).glob(pattern)) for pattern in _TOKENIZER_FILES)


def load_tokenizer(source: ModelSource, hub: Mapping[str, object] | None = None) -> PreTrainedTokenizerBase:
    if isinstance(source, InMemory):
        return copy.deepcopy(source.tokenizer)
    if not has_tokenizer(source):
        raise MissingFileError(f"{source} holds no tokenizer (no tokenizer.json or vocabulary file)")
    with hub_errors(source):
        try:
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub or {})
        except Exception as error:  # `tokenizers` raises bare Exceptions
            if isinstance(error, OSError) and not Path(source).is_dir():
                raise
            raise UsageError(
                f"the tokenizer files of {source} (tokenizer.json, ...) cannot be read: {error}"
            ) from error


def check_tokenizer_fits(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, own: bool = True) -> None:
    check_vocabulary_size(len(tokenizer), config, own)
