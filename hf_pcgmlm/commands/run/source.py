"""What the terminal and the card say about the pretrained model that a run starts from."""

import html
import re
from contextlib import suppress
from typing import NotRequired, TypedDict

import yaml
from huggingface_hub import metadata_load

from ...errors import FileError
from ...model.io.loading import Hub, check_size, load_config, local_file
from ...utils.paths import without_root
from ..build.source_model import changes_vocabulary
from ..build.trainer import PretrainingSetup

_LICENSE_ON_OUR_CARD = re.compile(r"^## Source model\n\n(?:\|.*\n)*?\| licence \| (.*) \|$", re.MULTILINE)


class Reshaping(TypedDict):
    """Each pair is the pretrained model's figure, then this run's."""

    parameters: list[int]
    layers: list[int]
    vocab_size: list[int]
    split_differently: NotRequired[float]  # after trimming: the share of the old tokens in a sample of the text


def reshaping_of(setup: PretrainingSetup) -> Reshaping | None:
    """None unless the run changes a pretrained model's vocabulary or depth."""
    config, new = setup.config, setup.model_config
    source = config.model.model_name_or_path
    if not source or not (config.model.reshapes or changes_vocabulary(config.model, setup.data.tokenizer, config.hub)):
        return None
    old = load_config(source, config.hub)
    found = Reshaping(
        parameters=[check_size(old, setup.objective.model_class, source), setup.parameters],
        layers=[old.num_hidden_layers, new.num_hidden_layers],
        vocab_size=[old.vocab_size, new.vocab_size],
    )
    if "split_differently" in setup.data.summary:
        found["split_differently"] = setup.data.summary["split_differently"]
    return found


def _license_of(source: str, hub: Hub) -> str | None:
    """The licence that a model's card states. One of our cards that states none passes on that of its own source."""
    if (card := local_file(source, "README.md", hub)) is None:
        return None
    metadata = metadata_load(card) or {}
    if stated := metadata.get("license_name") or metadata.get("license"):
        return ", ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    inherited = _LICENSE_ON_OUR_CARD.search(card.read_text(encoding="utf-8"))
    return html.unescape(inherited[1]) if inherited else None


def source_section(source: str, hub: Hub | None = None) -> dict[str, str]:
    """The card's table about the model that a run starts from."""
    found = None
    with suppress(FileError, ValueError, yaml.YAMLError):
        found = _license_of(source, hub or {})
    return {"name": without_root(source), "licence": found or "not found in its model card"}
