"""The arguments of a command that is called from Python, which may be objects as well as paths."""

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
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.files import Source

from ...config.options import listed
from ...errors import UsageError
from ...model.io.adapters import is_adapter, merged_adapter
from ...model.io.loading import ModelSource, has_tokenizer, load_tokenizer
from ...utils.environment import ONEDNN_CACHES, environment_defaults
from ...utils.paths import InMemory, Paths
from .result import RunResult

Data: TypeAlias = (
    datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | pd.DataFrame | Iterable[str | Mapping]
)
Model = Source | PreTrainedModel | RunResult

_DATASET_KEYWORDS = {"train_file": "train_dataset", "validation_file": "eval_dataset", "test_file": "test_dataset"}
_DATASET_KEYWORDS["unlabelled_file"] = "unlabelled_dataset"
_SPLITS = {"eval_dataset": ("validation", "valid", "dev"), "test_dataset": ("test",)}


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


def as_source(value: object, tokenizer: object = None) -> ModelSource:
    """Return a model, a tokenizer or a config in the form that the loaders take. They copy an object, not change it."""
    if isinstance(value, RunResult):
        if value.model is None and not value.saved_folder():
            raise UsageError("this result is of a dry run, so it has no model")
        return value.saved_folder() or as_source(value.model, value.tokenizer)
    if isinstance(value, Mapping) and "output_dir" in value:  # a result that was stored as JSON
        return value["output_dir"]
    if isinstance(value, InMemory):
        return value
    if isinstance(value, str | os.PathLike):
        return merged_adapter(name) if is_adapter(name := os.path.expanduser(value)) else name
    if not isinstance(value, PreTrainedModel | PreTrainedTokenizerBase | PreTrainedConfig):
        raise UsageError(
            f"expected a folder, a name on the Hub, a transformers model or a result, got a {type(value).__name__}"
        )
    if not isinstance(value, PreTrainedModel):
        return InMemory(f"<{type(value).__name__}>", value, tokenizer=value)
    if tokenizer is None and not (value.name_or_path and has_tokenizer(value.name_or_path)):
        raise UsageError("the model was not loaded from a folder with a tokenizer; pass one as tokenizer=")
    return InMemory(f"<{type(value).__name__}>", value, load_tokenizer(as_source(tokenizer or value.name_or_path)))


def as_models(models: Sequence[object], options: dict[str, Any]) -> list[ModelSource]:
    """Apply `as_source` to a command's models, and take the keyword `tokenizer` for them out of its options."""
    tokenizer = options.pop("tokenizer", None)
    if tokenizer is not None and not any(isinstance(model, PreTrainedModel) for model in models):
        raise UsageError("tokenizer= goes with a model object; a saved model uses its own tokenizer")
    return [as_source(model, tokenizer) for model in models]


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
    named = options.keys() & {"model_name_or_path", "tokenizer_name", "config_name", "student"}
    return options | {name: as_source(options[name], tokenizer) for name in named}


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
