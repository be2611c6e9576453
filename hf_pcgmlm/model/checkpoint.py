"""A saved model, opened once and strictly: a damaged file is named, nothing is filled at random, and no code is run."""

import copy
import html
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml
from huggingface_hub import metadata_load
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from pcgmlm_runtime.description import MODULES, Description, describe, listed_modules
from pcgmlm_runtime.files import check_format, hub_errors, is_onnx_folder, model_file, read_json
from pcgmlm_runtime.loading import check_vocabulary_size

from ..errors import FileError, MissingFileError, UsageError, as_usage_error
from ..options.base import listed
from ..options.record import last_checkpoint
from ..utils.atomic import NEW_MODEL
from .architectures import fastest_class
from .base import saved_class_name

MAX_PARAMETERS = 20_000_000_000
MAX_LAYERS = 1024
_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
_ADAPTER_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "FEATURE_EXTRACTION": "",
}
ADAPTER = "adapter_config.json"
_NOT_THE_MODEL = ("*.md", "*.svg", "*.lock", ".*", "*_results.json", "trainer_state.json", "*.pt", "*.pth")
_LICENSE_ON_OUR_CARD = re.compile(r"^## (?:Source model|Teacher)\n\n(?:\|.*\n)*?\| licence \| (.*) \|$", re.MULTILINE)

Hub = Mapping[str, Any]  # keywords of `from_pretrained`: `cache_dir`, `revision` and `token`


class Checkpoint:
    """A model's config, tokenizer and weights, wherever they are. Each part is read when it is first needed.

    Attributes:
        name: the folder or the name on the Hub. An object is named after its class, as in `<BertModel>`.
        held: the model, tokenizer or config that was given in place of a name, or None. It is never changed.
    """

    def __init__(
        self, name: str, hub: Hub | None = None, held: Any = None, tokenizer: PreTrainedTokenizerBase | None = None
    ) -> None:
        self.name, self.hub, self.held = name, dict(hub or {}), held
        if tokenizer is not None:
            self.tokenizer = copy.deepcopy(tokenizer)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def open(cls, source: Any, tokenizer: Any = None, hub: Hub | None = None) -> "Checkpoint":
        """Open a folder, a name on the Hub, a PEFT adapter, an object of transformers, or the result of a run.

        `tokenizer` goes with a model object. By default it is that of the folder that the model was loaded from.
        """
        if isinstance(source, Checkpoint):
            return source
        if isinstance(source, str | os.PathLike):
            name = os.path.expanduser(source)
            is_adapter = Path(name, ADAPTER).is_file() and not Path(name, "model.safetensors").exists()
            return _merged_adapter(name) if is_adapter else cls(name, hub)
        if isinstance(source, Mapping):
            return cls._of_result(source)
        label = f"<{type(source).__name__}>"
        if isinstance(source, PreTrainedTokenizerBase):
            return cls(label, held=source, tokenizer=source)
        if isinstance(source, PreTrainedConfig):
            return cls(label, held=source)
        if not isinstance(source, PreTrainedModel):
            raise UsageError(
                f"expected a folder, a name on the Hub, a transformers model or a result, got a {type(source).__name__}"
            )
        if tokenizer is None and not (source.name_or_path and cls(source.name_or_path).has_tokenizer):
            raise UsageError("the model was not loaded from a folder with a tokenizer; pass one as tokenizer=")
        return cls(label, held=source, tokenizer=cls.open(tokenizer or source.name_or_path).tokenizer)

    @classmethod
    def _of_result(cls, result: Any) -> "Checkpoint":
        """Prefer the folder that the run saved. A result that was stored as JSON is a plain dict."""
        folder = result.saved_folder() if hasattr(result, "saved_folder") else result.get("output_dir")
        if folder:
            return cls(folder)
        if getattr(result, "model", None) is None:
            raise UsageError("this result is of a dry run, so it has no model")
        return cls.open(result.model, result.tokenizer)

    # Its files

    @property
    def is_folder(self) -> bool:
        return self.held is None and Path(self.name).is_dir()

    @property
    def is_onnx(self) -> bool:
        return self.is_folder and is_onnx_folder(self.name)

    @cached_property
    def folder(self) -> Path:
        """The model's own folder, or the cache's folder with what has been downloaded of it."""
        with hub_errors(self.name):
            return Path(cached_file(self.name, "config.json", **self.hub)).parent

    def file(self, name: str) -> Path | None:
        """Return one of the model's files, downloaded if need be, or None if it has no such file."""
        return None if self.held is not None else model_file(self.name, name, self.hub)

    def model_files(self) -> list[Path]:
        """Return those files of a folder that decide the model's outputs, an embedder's modules among them."""
        folder = Path(self.name)
        paths = [path for path in folder.iterdir() if not any(map(path.match, _NOT_THE_MODEL))]
        if (folder / MODULES).is_file():
            modules = [folder / module for _, module in listed_modules(folder / MODULES) if module.parts]
            paths += [path for module in modules for path in module.rglob("*")]
        return [path for path in paths if path.is_file()]

    def license(self) -> str | None:
        """Return the licence that the card states. One of our cards that states none passes on that of its source."""
        with suppress(FileError, ValueError, yaml.YAMLError):
            if card := self.file("README.md"):
                metadata = metadata_load(card) or {}
                if stated := metadata.get("license_name") or metadata.get("license"):
                    return ", ".join(map(str, listed(stated)))
                if inherited := _LICENSE_ON_OUR_CARD.search(card.read_text(encoding="utf-8")):
                    return html.unescape(inherited[1])
        return None

    # Its parts

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config as it is stored. To change one, take `copy_config`."""
        if self.held is not None:
            config = copy.deepcopy(getattr(self.held, "config", self.held))
            if isinstance(self.held, PreTrainedModel):
                config.architectures, config.dtype = [saved_class_name(self.held)], self.held.dtype
            return config
        path = Path(self.name)
        if path.is_dir() and not (path / "config.json").is_file():
            raise MissingFileError(_why_no_config(self.name))
        if not (path.is_file() and path.suffix == ".json"):
            path = self.folder / "config.json"
        _check_settings(path)
        try:
            return AutoConfig.from_pretrained(self.name, trust_remote_code=False, **self.hub)
        except (ValueError, TypeError, StrictDataclassError) as error:
            raise UsageError(f"{path}: {' '.join(str(error).split())}") from error

    def copy_config(self) -> PreTrainedConfig:
        return copy.deepcopy(self.config)

    @cached_property
    def description(self) -> Description:
        """What kind of model this is."""
        return describe(self.name, self.config, self.file)

    @property
    def has_tokenizer(self) -> bool:
        return not self.is_folder or any(any(Path(self.name).glob(pattern)) for pattern in _TOKENIZER_FILES)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self.load_tokenizer()

    def load_tokenizer(self, **keywords: object) -> PreTrainedTokenizerBase:
        """Return a tokenizer that the caller may change. `keywords` go to `AutoTokenizer`."""
        if "tokenizer" in vars(self) and self.held is not None:
            return copy.deepcopy(self.tokenizer)
        if self.held is not None or not self.has_tokenizer:
            raise MissingFileError(f"{self} holds no tokenizer (no tokenizer.json or vocabulary file)")
        with hub_errors(self.name):
            try:
                return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False, **self.hub, **keywords)
            except Exception as error:  # `tokenizers` raises bare Exceptions
                if isinstance(error, OSError) and not self.is_folder:
                    raise
                message = f"the tokenizer files of {self} (tokenizer.json, ...) cannot be read: {error}"
                raise UsageError(message) from error

    def load(
        self,
        model_class: type[PreTrainedModel],
        config: PreTrainedConfig | None = None,
        *,
        new_head: bool = False,
        dtype: torch.dtype | str = torch.float32,
        **options: object,
    ) -> PreTrainedModel:
        """Do `model_class.from_pretrained`, where every tensor must come from the checkpoint.

        With `new_head`, what lies outside the encoder may be newly initialized. The model's `fresh_tensors` names that.
        """
        config = config or self.copy_config()
        model_class = fastest_class(model_class, config)
        settings, weights = Path(self.name, "config.json"), Path(self.name, "model.safetensors")
        count = check_size(config, model_class, settings)
        if hasattr(config, "transformers_weights"):
            raise UsageError(f"{settings} names its own weights file; only model.safetensors and its shards are opened")
        if self.is_folder:
            stored = sum(torch.Size(shape).numel() for shape in weight_shapes(Path(self.name)).values())
            if count > 2 * stored + 100_000_000:  # loading would allocate all the rest
                raise UsageError(f"{settings} asks for {count:,} parameters, but {weights} holds {stored:,}")
        options |= {"weights_only": True, "ignore_mismatched_sizes": True, "output_loading_info": True}  # checked below
        options["use_kernels"] = False  # on a GPU, transformers would otherwise download kernels from the Hub
        with quiet_transformers():
            model, report = self._from_pretrained(model_class, config=config, dtype=dtype, **options)
        if _missed_deberta_head(config, report["missing_keys"], report["unexpected_keys"]):
            config.legacy = False
            return self.load(model_class, config, new_head=new_head, dtype=dtype, **options)
        model.fresh_tensors = _fresh_tensors(model, report, weights, new_head)
        return model

    def _from_pretrained(self, model_class: type[PreTrainedModel], **options: Any) -> Any:
        if self.held is None:
            with hub_errors(self.name):
                return model_class.from_pretrained(self.name, **options, **self.hub)
        if not issubclass(model_class, PreTrainedModel):  # an Auto class needs a name, so find the class that it means
            with torch.device("meta"):
                model_class = type(model_class.from_config(copy.deepcopy(options["config"])))
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.held.state_dict().items()}
        return model_class.from_pretrained(None, state_dict=tensors, **options)


def _why_no_config(folder: str) -> str:
    if Path(folder, NEW_MODEL).is_dir():
        return f"saving {folder} was interrupted; the whole model is in {Path(folder, NEW_MODEL)}"
    if latest := last_checkpoint(folder):
        return f"{folder} holds an unfinished run and no final model; its latest checkpoint is {latest}"
    return f"{folder} has no config.json, so it is not a model directory"


def _check_settings(path: Path) -> None:
    settings = read_json(path)
    check_format(settings, path)
    for name in ("num_hidden_layers", "n_layers", "num_layers", "num_labels"):  # some configs make lists this long
        limit = 1_000_000 if name == "num_labels" else MAX_LAYERS
        if isinstance(settings.get(name), int) and settings[name] > limit:
            raise UsageError(f"{path} asks for {name}={settings[name]:,}; the limit is {limit:,}")


def _fresh_tensors(model: PreTrainedModel, report: Mapping[str, Any], weights: Path, new_head: bool) -> list[str]:
    """Return the names of the tensors that loading has initialized, and refuse any that it must not have."""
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
    return sorted([*missing, *(name for name, *_ in report["mismatched_keys"])])


def _merged_adapter(folder: str) -> Checkpoint:
    """Open a PEFT adapter's folder, such as LoRA's, as its base model with the adapter merged in."""
    with as_usage_error(f"the adapter in {folder} cannot be merged", Exception):  # peft has no error class of its own
        from peft import PeftModel

        settings, tensors = read_json(Path(folder, ADAPTER)), load_file(Path(folder, "adapter_model.safetensors"))
        if not settings.get("base_model_name_or_path"):
            raise UsageError(f"{Path(folder, ADAPTER)} names no base_model_name_or_path")
        own, base = Checkpoint(folder), Checkpoint(settings["base_model_name_or_path"])
        config = (own if Path(folder, "config.json").is_file() else base).copy_config()
        heads = [x for name, x in tensors.items() if name.endswith(("classifier.weight", "classifier.out_proj.weight"))]
        if heads:
            config.num_labels = len(heads[-1])
        head = _ADAPTER_HEADS.get(str(settings.get("task_type")), "ForMaskedLM")
        model = base.load(getattr(transformers, f"AutoModel{head}"), config, new_head=True)
        if lacking := [name for name in model.fresh_tensors if not any(key.endswith(name) for key in tensors)]:
            raise UsageError(f"neither {folder} nor its base model {base} has the tensor {lacking[0]}")
        merged = PeftModel.from_pretrained(model, folder).merge_and_unload()
    return Checkpoint(folder, held=merged, tokenizer=(own if own.has_tokenizer else base).tokenizer)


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


def check_tokenizer_fits(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, own: bool = True) -> None:
    check_vocabulary_size(len(tokenizer), config, own)


WEIGHTS_INDEX = "model.safetensors.index.json"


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
