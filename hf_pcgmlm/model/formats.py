"""The version that a stored file carries."""

from typing import Any

CONFIG_FORMAT = 1


def check_format(settings: dict[str, Any], source: object, newest: int = CONFIG_FORMAT) -> int:
    version = settings.get("pcgmlm_format", 1)
    if not isinstance(version, int) or version > newest:
        raise ValueError(
            f"{source} has format version {version!r}, and this release reads up to {newest}; upgrade hf-pcgmlm"
        )
    return version
