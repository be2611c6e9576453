"""The parts of a checkpoint that a run does not train, and that its saved model must not lose."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from pcgmlm_runtime.description import MODULES, listed_modules
from pcgmlm_runtime.files import read_json

from ..errors import as_usage_error
from .base import modern_name
from .checkpoint import WEIGHTS_INDEX, Checkpoint, read_tensors, weight_shapes

_EMBEDDER_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# Old checkpoints' buffers, DeBERTa's second copy of its embeddings, and the generator that only ELECTRA training uses.
_NOT_KEPT = re.compile(r"\.layers?\.|(position|token_type)_ids$|\._weight$|^generator\.")


def _unused_tensors(source: Checkpoint, model: PreTrainedModel) -> dict[str, Tensor]:
    """The checkpoint's tensors that the model has no place for, under the names that they would have in it."""
    prefix = f"{model.base_model_prefix}."
    stored = weight_shapes(source.folder) if source.held is None else source.held.state_dict()
    is_bare_encoder = not any(name.startswith(prefix) for name in stored)
    if model.base_model is model:  # it has no head, so it keeps no other head either
        names = {name: name.removeprefix(prefix) for name in stored if is_bare_encoder or name.startswith(prefix)}
    else:
        names = {name: prefix + name if is_bare_encoder else name for name in stored}
    used = {*map(modern_name, model.state_dict()), *(name for name, _ in model.named_buffers())}
    unused = [old for old, new in names.items() if modern_name(new) not in used and not _NOT_KEPT.search(new)]
    if source.held is None:
        tensors = read_tensors(source.folder, unused)
    else:
        tensors = {name: source.held.state_dict()[name].to("cpu", copy=True) for name in unused}
    return {modern_name(names[name]): tensor for name, tensor in tensors.items()}


def embedder_files(source: Checkpoint) -> dict[str, bytes]:
    """The files that sentence-transformers keeps beside the encoder: pooling, dense layers, the maximum length."""
    if (listing := source.file(MODULES)) is None:
        return {}
    modules = [folder for _, folder in listed_modules(listing) if folder.parts]
    root = listing.parent
    if not source.is_folder:
        with as_usage_error(f"the Hub did not give the sentence-transformers files of {source}", OSError):
            patterns = [*_EMBEDDER_SETTINGS, *(f"{module.as_posix()}/*" for module in modules)]
            snapshot_download(str(source), allow_patterns=patterns, **source.hub)
    paths = [listing, *(root / name for name in _EMBEDDER_SETTINGS)]
    paths += [path for module in modules for path in (root / module).rglob("*")]
    return {str(path.relative_to(root)): path.read_bytes() for path in paths if path.is_file()}


@dataclass(frozen=True)
class UntrainedParts:
    """Tensors that the model does not use, such as a pooler, and the files of a sentence-transformers embedder."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Checkpoint, model: PreTrainedModel) -> "UntrainedParts":
        """Collect what `model` left behind when it was loaded from `source`."""
        return cls(_unused_tensors(source, model), embedder_files(source))

    def write(self, folder: Path) -> None:
        """Add the parts to a model that has been saved in `folder`."""
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        saved = weight_shapes(folder) if self.tensors else {}
        if not (tensors := {name: tensor for name, tensor in self.tensors.items() if name not in saved}):
            return
        path = folder / "model.safetensors"
        if not path.exists():  # the weights are sharded, and the last shard takes them
            index = read_json(folder / WEIGHTS_INDEX)
            path = folder / max(index["weight_map"].values())
            index["weight_map"] |= dict.fromkeys(tensors, path.name)
            (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2))
        merged = path.with_suffix(".merged")  # the loaded tensors may be mapped from `path`
        save_file(load_file(path) | tensors, merged, metadata={"format": "pt"})
        merged.replace(path)
