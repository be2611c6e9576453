"""The files of a model, in a folder or on the Hub."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import FileError, MissingFileError, UsageError, as_usage_error

Source = str | os.PathLike[str]  # a directory, or a name on the Hub
ONNX_FILE = "model.onnx"
CONFIG_FORMAT = 1
MAX_CONFIG_BYTES = 1 << 24


def may_be_on_hub(source: Source) -> bool:
    return not (os.path.exists(source) or str(source).startswith(("/", ".", "~")) or len(Path(source).parts) > 2)


def check_source(source: Source) -> None:
    if not (os.path.isdir(source) or may_be_on_hub(source)):
        raise MissingFileError(f"{source} is not a directory")


@contextmanager
def hub_errors(source: Source) -> Iterator[None]:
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


def model_file(source: Source, name: str, hub: Mapping[str, Any] | None = None) -> Path | None:
    """Return one of a model's files, downloaded if need be, or None if the model has no such file."""
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    from huggingface_hub import hf_hub_download  # slow to import, and a folder does not need it
    from huggingface_hub.errors import EntryNotFoundError

    with hub_errors(source), suppress(EntryNotFoundError):
        return Path(hf_hub_download(str(source), name, **hub or {}))
    return None


def is_onnx_folder(source: object) -> bool:
    """Whether the folder's only weights are ONNX. Many folders from the Hub hold both kinds, and PyTorch's win."""
    folder = Path(str(source))
    return (folder / ONNX_FILE).is_file() and not any([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*")])


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"cannot read {path}: {error.strerror}") from error
    if len(content) > MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MB, too large for a settings file")
    with as_usage_error(f"{path} is not valid JSON", ValueError, RecursionError):
        settings = json.loads(content)
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return settings


def check_format(settings: dict[str, Any], source: object, newest: int = CONFIG_FORMAT) -> int:
    version = settings.get("pcgmlm_format", 1)
    if not isinstance(version, int) or version > newest:
        raise UsageError(
            f"{source} has format version {version!r}, and {newest} is the newest known; upgrade hf-pcgmlm"
        )
    return version
