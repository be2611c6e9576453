"""What a model's files say that it is. Every command asks here, so that none takes a model for what it is not."""

import json
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from ...errors import UsageError, as_usage_error
from ...utils.stored_json import read_json
from .loading import Hub, ModelSource, load_config, local_file

MODULES = "modules.json"  # makes a folder a model of sentence-transformers
_INFERENCE_LABELS = {"entailment", "contradiction", "not_entailment"}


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


def _kind_of_modules(source: ModelSource, listing: Path, hub: Hub | None) -> Kind:
    if local_file(source, "config_setfit.json", hub) or local_file(source, "model_head.pkl", hub):
        return Kind.SETFIT
    settings = local_file(source, "config_sentence_transformers.json", hub)
    declared = read_json(settings).get("model_type") if settings else None
    names = " ".join([str(declared), *(name for name, _ in listed_modules(listing))]).lower().replace("_", "")
    if "sparse" in names or "splade" in names:
        return Kind.SPARSE
    if "colbert" in names or "pylate" in names or "multivector" in names:
        return Kind.MULTI_VECTOR
    return Kind.MODULAR_RERANKER if "crossencoder" in names else Kind.EMBEDDER


def describe_model(source: ModelSource, hub: Hub | None = None) -> Description:
    """Say what a folder, a name on the Hub or a model in memory holds."""
    architecture = (load_config(source, hub).architectures or [""])[0]
    for ending, kind in _HEADS.items():
        if architecture.endswith(ending):
            return Description(str(source), kind)
    listing = local_file(source, MODULES, hub)
    return Description(str(source), _kind_of_modules(source, listing, hub) if listing else Kind.PRETRAINED)


def takes_pairs(config: dict[str, Any]) -> bool:
    """Return whether a classifier from elsewhere reads two texts, as NLI models and cross-encoders do.

    A classifier that `finetune` trained lists its columns in its config, so nothing is inferred for it.
    """
    if "pcgmlm_window" in config:
        return False
    is_cross_encoder = "sentence_transformers" in config or "sbert_ce_default_activation_function" in config
    labels = {str(name).lower() for name in (config.get("id2label") or {}).values()}
    return is_cross_encoder or bool(labels & _INFERENCE_LABELS)
