"""What the terminal and the card say about the pretrained model that a run starts from."""

import html
import re
from contextlib import suppress

import yaml
from huggingface_hub import metadata_load

from ...errors import FileError
from ...model.io.loading import Hub, ModelSource, local_file
from ...utils.paths import without_root

_LICENSE_ON_OUR_CARD = re.compile(r"^## (?:Source model|Teacher)\n\n(?:\|.*\n)*?\| licence \| (.*) \|$", re.MULTILINE)


def _license_of(source: ModelSource, hub: Hub) -> str | None:
    """The licence that a model's card states. One of our cards that states none passes on that of its own source."""
    if (card := local_file(source, "README.md", hub)) is None:
        return None
    metadata = metadata_load(card) or {}
    if stated := metadata.get("license_name") or metadata.get("license"):
        return ", ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    inherited = _LICENSE_ON_OUR_CARD.search(card.read_text(encoding="utf-8"))
    return html.unescape(inherited[1]) if inherited else None


def source_section(source: ModelSource, hub: Hub | None = None) -> dict[str, str]:
    """The card's table about the model that a run starts from."""
    found = None
    with suppress(FileError, ValueError, yaml.YAMLError):
        found = _license_of(source, hub or {})
    return {"name": without_root(source), "licence": found or "not found in its model card"}
