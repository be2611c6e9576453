"""A hash of a model, by which a cache of its results is found."""

import hashlib
from pathlib import Path

from datasets.fingerprint import Hasher

from pcgmlm_runtime.description import MODULES, listed_modules
from pcgmlm_runtime.files import read_json

from ...data.tokenizing.encoder import TextEncoder
from ...model.io.loading import ADAPTER, ModelSource, local_folder
from ...utils.paths import InMemory, file_digest

NOT_THE_MODEL = ("*.md", "*.svg", "*.lock", ".*", "*_results.json", "trainer_state.json", "*.pt", "*.pth")


def model_digest(source: ModelSource) -> str:
    """Return a hash of all that decides a model's outputs, or the commit of a model on the Hub.

    That is its config, weights and tokenizer; an embedder's modules and prompts; and an adapter's base model.
    """
    if isinstance(source, InMemory):
        parts = source.value.config.to_json_string(), source.value.state_dict(), TextEncoder(source.tokenizer).digest()
        return Hasher.hash(parts)
    folder = Path(source)
    if not folder.is_dir():
        return local_folder(source).name
    paths = [path for path in folder.iterdir() if not any(map(path.match, NOT_THE_MODEL))]
    if (folder / MODULES).is_file():
        modules = [folder / module for _, module in listed_modules(folder / MODULES) if module.parts]
        paths += [path for module in modules for path in module.rglob("*")]
    files = sorted((path.relative_to(folder).as_posix(), file_digest(path)) for path in paths if path.is_file())
    if (folder / ADAPTER).is_file():
        base = read_json(folder / ADAPTER).get("base_model_name_or_path")
        if base and Path(base).resolve() != folder.resolve():
            files.append(("base model", model_digest(base)))
    return hashlib.sha256(repr(files).encode()).hexdigest()[:24]
