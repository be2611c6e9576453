"""What a command does with the arguments of a call from Python, which may be objects as well as paths."""

import logging
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, cast

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from transformers import PreTrainedModel

from pcgmlm_runtime.files import Source

from .errors import UsageError
from .model.checkpoint import Checkpoint
from .options.base import Values, listed
from .reports.result import RunResult
from .utils.paths import InMemory, Paths
from .utils.process import ONEDNN_CACHES, environment_defaults

Data: TypeAlias = (
    datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | pd.DataFrame | Iterable[str | Mapping]
)
ModelLike = Source | PreTrainedModel | RunResult | Checkpoint
_DATASET_KEYWORDS = {
    "train_file": "train_dataset",
    "validation_file": "eval_dataset",
    "test_file": "test_dataset",
    "unlabelled_file": "unlabelled_dataset",
}
_SPLITS = {"eval_dataset": ("validation", "valid", "dev"), "test_dataset": ("test",)}
_MODEL_OPTIONS = ("model_name_or_path", "tokenizer_name", "config_name", "student")
_TRAINER_HOOKS = ("callbacks", "compute_metrics", "preprocess_logits_for_metrics")


def _names_files(value: object) -> bool:
    """Return whether this names files: a single string, or `Path` objects. A string in a list is always a text.

    What a string looks like must not decide, or a stranger's message could make a service read a local file.
    """
    if isinstance(value, str | os.PathLike):
        return True
    if not isinstance(value, list | tuple) or not any(isinstance(item, os.PathLike) for item in value):
        return False
    if not all(isinstance(item, os.PathLike) for item in value):
        raise UsageError("a list holds either files, each as a Path, or texts; this one has both")
    return True


def _in_memory(name: str, data: object) -> InMemory:
    if isinstance(data, str | bytes | os.PathLike) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UsageError(f"{name} takes a Dataset, a DataFrame or a list, not a {type(data).__name__}")
    if isinstance(data, Mapping) and any(isinstance(value, str) for value in data.values()):
        data = [data]  # one record
    elif isinstance(data, Mapping) and not any(hasattr(split, "features") for split in data.values()):
        data = datasets.Dataset.from_dict(dict(data))
    elif isinstance(data, Mapping) and name in _SPLITS and len(data) > 1:
        split = next((split for split in _SPLITS[name] if split in data), None)
        if split is None:
            raise UsageError(f"{name} has no split called {_SPLITS[name][0]}, only {list(data)}; pass one of them")
        data = data[split]
    if isinstance(data, Iterator) or not isinstance(data, Iterable):  # the data is read more than once
        data = list(data)  # type: ignore[call-overload]
    return InMemory(f"<{name}>", data)


def as_data(value: Paths | Data) -> Paths | InMemory:
    """Return files as they are, and check data in memory."""
    return cast(Paths, value) if _names_files(value) else _in_memory("data", value)


def open_models(models: Sequence[object], keywords: dict[str, Any]) -> list[Checkpoint]:
    """Open a command's models, and take the keyword `tokenizer` for them out of its keywords."""
    tokenizer = keywords.pop("tokenizer", None)
    if tokenizer is not None and not any(isinstance(model, PreTrainedModel) for model in models):
        raise UsageError("tokenizer= goes with a model object; a saved model uses its own tokenizer")
    return [Checkpoint.open(model, tokenizer) for model in models]


def take_hooks(keywords: dict[str, Any]) -> Values:
    """Take those keywords out of a call's that go to the trainer."""
    return {name: keywords.pop(name) for name in _TRAINER_HOOKS if name in keywords}


def as_options(keywords: Mapping[str, object]) -> dict[str, Any]:
    """Return a call's keywords as a command's options, in which `train_dataset` and its like stand as `train_file`."""
    options = {name: value for name, value in keywords.items() if value is not None or name == "save_total_limit"}
    for name, keyword in _DATASET_KEYWORDS.items():
        if name in options and keyword in options:
            raise UsageError(f"give {name} or {keyword}, not both")
        if keyword in options:
            options[name] = _in_memory(keyword, options.pop(keyword))
        elif not all(isinstance(path, str | os.PathLike | InMemory) for path in listed(options.get(name, []))):
            raise UsageError(f"{name} takes paths; give data in memory as {keyword}")
    if "tokenizer" in options and not isinstance(options.get("model_name_or_path"), PreTrainedModel):
        if "tokenizer_name" in options:
            raise UsageError("give tokenizer or tokenizer_name, not both")
        options["tokenizer_name"] = options.pop("tokenizer")
    tokenizer = options.pop("tokenizer", options.get("tokenizer_name"))
    for name in options.keys() & set(_MODEL_OPTIONS):
        if isinstance(options[name], str | os.PathLike):  # opened later, with the run's options for the Hub
            options[name] = os.path.expanduser(cast(str, options[name]))
        else:
            options[name] = Checkpoint.open(options[name], tokenizer)
    return options


@contextmanager
def restoring_process_state() -> Iterator[None]:
    """Undo what Trainer, accelerate and oneDNN change in globals and environment variables. It decorates a command."""
    environment, threads, handlers = dict(os.environ), torch.get_num_threads(), list(logging.root.handlers)
    verbosity = transformers.utils.logging.get_verbosity()
    deterministic = torch.are_deterministic_algorithms_enabled()
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        with environment_defaults(ONEDNN_CACHES):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)
        logging.root.handlers[:] = handlers
        transformers.utils.logging.set_verbosity(verbosity)
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])
