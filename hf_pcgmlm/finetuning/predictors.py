"""Opening a classifier as a `Predictor`, and timing one. torch is imported only for a model that needs it."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from pcgmlm_runtime import Predictor
from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.loading import Model, open_light
from pcgmlm_runtime.predictor import MOSTLY_UNKNOWN

from ..utils.process import ONEDNN_CACHES, environment_defaults

Item = TypeVar("Item")
_WARM_UP_ITEMS = 8


def open_with_torch(source: object) -> Model:
    """Open any classifier or embedder that transformers can run. The runtime finds this function by its entry point."""
    from ..model.checkpoint import Checkpoint
    from .models import embedder_predictor, load_classifier, predictor_of

    checkpoint = Checkpoint.open(source)
    is_embedder = checkpoint.description.kind is Kind.EMBEDDER
    predictor = embedder_predictor(checkpoint) if is_embedder else predictor_of(*load_classifier(checkpoint))
    with environment_defaults(ONEDNN_CACHES):  # oneDNN reads these when it first runs
        predictor.predict({"text": "a", **({"text_pair": "a"} if "pair" in predictor.settings.columns else {})})
    return predictor.model


def has_accelerator() -> bool:
    import torch

    return torch.accelerator.is_available()


def open_predictor(source: object, precision: str | None = None, **options: Any) -> Predictor:
    """Open a folder, a name on the Hub or a model in memory. `options` are those of `Predictor`."""
    model = None
    if getattr(source, "held", None) is None:  # a path, or a `Checkpoint` that is not in memory
        model = open_light(os.path.expanduser(str(source)), None, None, has_accelerator, precision)
    return Predictor(model or open_with_torch(source), **options)


def items_per_second(run: Callable[[Sequence[Item]], object], items: Sequence[Item]) -> float:
    """Time one call on all items, after a warm-up on a few."""
    run(items[:_WARM_UP_ITEMS])
    start = time.perf_counter()
    run(items)
    return len(items) / (time.perf_counter() - start)


def unknown_warnings(counts: Counter[str]) -> list[str]:
    """Take the texts that were mostly unknown tokens out of a predictor's counts, and warn if there were any."""
    unknown = counts.pop(MOSTLY_UNKNOWN, 0)
    return [f"{unknown:,} texts are {MOSTLY_UNKNOWN}, so their answers mean little"] if unknown else []
