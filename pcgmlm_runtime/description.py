"""What a model's files say that it is. Every command asks here, so that none takes a model for what it is not."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from .errors import UsageError, as_usage_error
from .files import read_json

MODULES = "modules.json"  # makes a folder a model of sentence-transformers
FindFile = Callable[[str], Path | None]  # gives one of a model's files by its name, if the model has it


class Kind(Enum):
    """Each value completes the sentence "This model is ..."."""

    PRETRAINED = "a pretrained model without a head for a task"
    CLASSIFIER = "a classifier"
    TAGGER = "a tagger"
    EMBEDDER = "a sentence embedder"
    SETFIT = "a SetFit model, whose head is a pickle that only the setfit package runs"
    SPARSE = "a sparse encoder such as SPLADE"
    MULTI_VECTOR = "a multi-vector encoder such as ColBERT"
    MODULAR_RERANKER = "a cross-encoder whose head is a module of sentence-transformers"
    QUESTION_ANSWERING = "a question-answering model"
    MULTIPLE_CHOICE = "a multiple-choice model"


_HEADS = {
    "ForSequenceClassification": Kind.CLASSIFIER,
    "ForTokenClassification": Kind.TAGGER,
    "ForQuestionAnswering": Kind.QUESTION_ANSWERING,
    "ForMultipleChoice": Kind.MULTIPLE_CHOICE,
}


@dataclass(frozen=True)
class Description:
    name: str
    kind: Kind

    def require(self, *kinds: Kind, wanted: str) -> None:
        """Refuse any other kind of model. `wanted` names what the caller needs, such as "a classifier"."""
        if self.kind in kinds:
            return
        can_finetune = Kind.CLASSIFIER in kinds and self.kind in (Kind.PRETRAINED, Kind.EMBEDDER)
        remedy = "; make one of it with `pcgmlm finetune`" if can_finetune else ""
        raise UsageError(f"{self.name} is not {wanted}: it is {self.kind.value}{remedy}")

    def refuse(self, *kinds: Kind, because: str) -> None:
        if self.kind in kinds:
            raise UsageError(f"{self.name} is {self.kind.value}; {because}")


def listed_modules(listing: Path) -> list[tuple[str, Path]]:
    """Return the class name and the folder of each module in a `modules.json`."""
    with as_usage_error(f"{listing} is not a list of modules", ValueError, TypeError, KeyError, AttributeError):
        modules = [(str(each.get("type")), Path(each["path"])) for each in json.loads(listing.read_bytes())]
    for _, folder in modules:
        if folder.is_absolute() or ".." in folder.parts:
            raise UsageError(f"{listing} names the module folder {folder}, which is not inside the model's folder")
    return modules


def _kind_of_modules(listing: Path, find: FindFile) -> Kind:
    if find("config_setfit.json") or find("model_head.pkl"):
        return Kind.SETFIT
    settings = find("config_sentence_transformers.json")
    declared = read_json(settings).get("model_type") if settings else None
    names = " ".join([str(declared), *(name for name, _ in listed_modules(listing))]).lower().replace("_", "")
    if "sparse" in names or "splade" in names:
        return Kind.SPARSE
    if "colbert" in names or "pylate" in names or "multivector" in names:
        return Kind.MULTI_VECTOR
    return Kind.MODULAR_RERANKER if "crossencoder" in names else Kind.EMBEDDER


def describe(name: str, config: Any, find: FindFile) -> Description:
    """Say what a model is, from its config and its other files."""
    architecture = (config.architectures or [""])[0]
    for ending, kind in _HEADS.items():
        if architecture.endswith(ending):
            return Description(name, kind)
    listing = find(MODULES)
    return Description(name, _kind_of_modules(listing, find) if listing else Kind.PRETRAINED)
