"""Reading a stored JSON file, and checking the format version that it carries."""

import json
from pathlib import Path
from typing import Any

from ..errors import UsageError

CONFIG_FORMAT = 1
MAX_CONFIG_BYTES = 1 << 24


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MB, too large for a settings file")
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return settings


def check_format(settings: dict[str, Any], source: object, newest: int = CONFIG_FORMAT) -> int:
    version = settings.get("pcgmlm_format", 1)
    if not isinstance(version, int) or version > newest:
        raise UsageError(
            f"{source} has format version {version!r}, and this release reads up to {newest}; upgrade hf-pcgmlm"
        )
    return version
