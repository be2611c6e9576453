"""Reading a stored JSON file, and checking the format version that it carries."""

import json
from pathlib import Path
from typing import Any

from ..errors import FileError, MissingFileError, UsageError, as_usage_error

CONFIG_FORMAT = 1
MAX_CONFIG_BYTES = 1 << 24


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
