"""What makes a command a good Python function: it takes objects for paths, and leaves the process as it found it."""

import functools
import inspect
import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import ParamSpec, TypeVar

import datasets
import numpy as np
import pandas as pd
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from ..errors import UsageError
from ..model.io.loading import has_tokenizer, load_tokenizer, quiet_transformers
from ..utils.paths import InMemory, SavedObject, Source, looks_like_path
from .run.result import RunResult

Data = datasets.Dataset | datasets.DatasetDict | datasets.IterableDataset | pd.DataFrame | Iterable[str | Mapping]
Model = Source | PreTrainedModel | RunResult
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_DATASET_KEYWORDS = {"train_file": "train_dataset", "validation_file": "eval_dataset", "test_file": "test_dataset"}
_SPLITS = {"eval_dataset": ("validation", "valid", "dev"), "test_dataset": ("test",)}


def _names_files(value: object, only_files: bool) -> bool:
    """Where files or data may stand, a list of strings is one of files if each of them looks like a path."""
    if isinstance(value, str | os.PathLike):
        return True
    if not isinstance(value, list | tuple) or not all(isinstance(item, str | os.PathLike) for item in value):
        return False
    texts = [item for item in value if isinstance(item, str) and not looks_like_path(item)]
    if only_files or not texts or (len(texts) < len(value) and not all(isinstance(item, str) for item in value)):
        return True
    if len(texts) < len(value) and all(len(text.split()) == 1 for text in texts):
        path = next(item for item in value if item not in texts)
        raise UsageError(
            f"{path!r} looks like a file and {texts[0]!r} does not; give files as Path, or texts as {{'text': ...}}"
        )
    return False


def _in_memory(name: str, data: object) -> InMemory:
    if isinstance(data, str | bytes | os.PathLike) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise UsageError(f"{name} takes a Dataset, a DataFrame or a list, not a {type(data).__name__}")
    if isinstance(data, Mapping) and not any(hasattr(split, "features") for split in data.values()):
        data = datasets.Dataset.from_dict(dict(data))
    elif isinstance(data, Mapping) and name in _SPLITS and len(data) > 1:
        split = next((split for split in _SPLITS[name] if split in data), None)
        if split is None:
            raise UsageError(f"{name} has no split called {_SPLITS[name][0]}, only {list(data)}; pass one of them")
        data = data[split]
    if isinstance(data, Iterator) or not isinstance(data, Iterable):  # the data is read more than once
        data = list(data)  # type: ignore[call-overload]
    return InMemory.named(name, data)


def _as_folder(value: object, tokenizer: object, stack: ExitStack) -> object:
    """A model, a tokenizer or a config is saved to a temporary folder, so the caller's object is never changed."""
    if isinstance(value, RunResult):
        if folder := value.saved_folder():
            return folder
        if value.model is None:
            raise UsageError("this result is of a dry run, so it has no model")
        return _as_folder(value.model, value.tokenizer, stack)
    if isinstance(value, Mapping) and "output_dir" in value:  # a result that was stored as JSON
        return value["output_dir"]
    if isinstance(value, list | tuple):
        return [_as_folder(each, tokenizer, stack) for each in value]
    if value is None or isinstance(value, str | os.PathLike):
        return value and os.fspath(value)
    if not isinstance(value, PreTrainedModel | PreTrainedTokenizerBase | PreTrainedConfig):
        raise UsageError(
            f"expected a folder, a name on the Hub, a transformers model or a result, got a {type(value).__name__}"
        )
    folder = stack.enter_context(TemporaryDirectory(prefix="pcgmlm-", ignore_cleanup_errors=True))
    with quiet_transformers():
        value.save_pretrained(folder)
    if isinstance(value, PreTrainedModel):
        if tokenizer is None and not (value.name_or_path and has_tokenizer(value.name_or_path)):
            raise UsageError("the model was not loaded from a folder with a tokenizer; pass one as tokenizer=")
        source = _as_folder(tokenizer or value.name_or_path, None, stack)
        load_tokenizer(str(source)).save_pretrained(folder)
    return SavedObject.named(type(value).__name__, folder)


@contextmanager
def _process_state_restored() -> Iterator[None]:
    """Trainer, accelerate and oneDNN are set up through globals and environment variables."""
    environment, threads, handlers = dict(os.environ), torch.get_num_threads(), list(logging.root.handlers)
    verbosity = transformers.utils.logging.get_verbosity()
    deterministic = torch.are_deterministic_algorithms_enabled()
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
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


def library_call(
    data: Sequence[str] = (), models: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Let a command that takes paths take objects too.

    Args:
        data: its arguments that name files. `train_file`, `validation_file` and `test_file` may also be given as
            `train_dataset`, `eval_dataset` and `test_dataset`.
        models: its arguments that name a model. A model object takes its tokenizer from the keyword `tokenizer`.
    """

    def decorate(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        parameters = inspect.signature(command).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

        @functools.wraps(command)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
                return command(*args, **kwargs)  # raises Python's own TypeError
            given = dict(zip(positional, args, strict=False)) | kwargs
            for name in data:
                alias = _DATASET_KEYWORDS.get(name, "")
                if (dataset := given.pop(alias, None)) is not None:
                    if given.get(name) is not None:
                        raise UsageError(f"give {name} or {alias}, not both")
                    given[name] = _in_memory(alias, dataset)
                elif given.get(name) is not None and not _names_files(given[name], only_files=bool(alias)):
                    given[name] = _in_memory(alias or "data", given[name])
            with ExitStack() as stack:
                stack.enter_context(_process_state_restored())
                tokenizer = given.pop("tokenizer", None) if models else None
                takes_it = any(
                    isinstance(each, PreTrainedModel) for name in models for each in _listed(given.get(name))
                )
                if tokenizer is not None and not takes_it:
                    if "model_name_or_path" not in models or given.get("tokenizer_name") is not None:
                        raise UsageError("tokenizer= goes with a model object; a saved model uses its own tokenizer")
                    given["tokenizer_name"] = tokenizer
                if tokenizer is None:
                    tokenizer = given.get("tokenizer_name")
                for name in given.keys() & {*models, "tokenizer_name", "config_name"}:
                    given[name] = _as_folder(given[name], tokenizer, stack)
                return command(**given)  # type: ignore[call-arg, arg-type]

        return call

    return decorate


def _listed(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]
