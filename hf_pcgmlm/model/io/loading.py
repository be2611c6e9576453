"""Opening a model directory strictly: a damaged file is named, nothing is filled at random, and no code is run."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, StrictDataclassError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from ...config.record import last_checkpoint
from ...errors import FileError, MissingFileError, UsageError
from ...utils.paths import Source, check_source
from ...utils.stored_json import check_format, read_json
from ..architectures import architecture_named, fastest_class
from .onnx_runtime import is_onnx_folder

MAX_PARAMETERS = 20_000_000_000
MAX_LAYERS = 1024
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
WEIGHTS_INDEX = "model.safetensors.index.json"
# These count positions from after the id of the pad token, so their first position embeddings are never used.
_POSITIONS_AFTER_PAD = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod", "camembert"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet"),
)

Hub = dict[str, str | None]  # `cache_dir`, `revision` and `token`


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


def local_folder(source: Source, hub: Hub | None = None) -> Path:
    """A model's own folder, or the cache's folder with what has been downloaded of it."""
    with _hub_errors(source):
        return Path(cached_file(source, "config.json", **hub or {})).parent


def local_file(source: Source, name: str, hub: Hub | None = None) -> Path | None:
    """One of a model's files, downloaded if need be. None if the model has no such file."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    with _hub_errors(source), suppress(EntryNotFoundError):
        return Path(hf_hub_download(str(source), name, **hub or {}))
    return None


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


def load_config(source: Source, hub: Hub | None = None) -> PreTrainedConfig:
    """Load a model's config. A transformers config becomes our own config class, if that supports its settings."""
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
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
        ours = architecture_named(settings.get("model_type"))
        if ours and ours.read_upstream and (config := ours.read_upstream(settings)) is not None:
            return config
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


def load_model(
    source: Source,
    model_class: type[PreTrainedModel],
    config: PreTrainedConfig | None = None,
    *,
    new_head: bool = False,
    dtype: torch.dtype | str = torch.float32,
    hub: Hub | None = None,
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
    options["use_kernels"] = False  # on a GPU, transformers would otherwise download kernels from the Hub
    with _hub_errors(source), quiet_transformers():
        model, report = model_class.from_pretrained(source, config=config, dtype=dtype, **options, **hub or {})
    if _missed_deberta_head(config, report["missing_keys"], report["unexpected_keys"]):
        config.legacy = False
        return load_model(source, model_class, config, new_head=new_head, dtype=dtype, hub=hub)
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


def load_tokenizer(source: Source, hub: Mapping[str, object] | None = None) -> PreTrainedTokenizerBase:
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
    is_absolute_esm = config.model_type == "esm" and config.position_embedding_type == "absolute"
    if positions and (config.model_type in _POSITIONS_AFTER_PAD or is_absolute_esm):
        return positions - (config.pad_token_id or 0) - 1
    return positions
