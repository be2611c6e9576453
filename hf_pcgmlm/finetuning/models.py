"""Classifiers in torch: building one, opening one, and getting its logits from the runtime's `Predictor`."""

import copy
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from datasets.fingerprint import Hasher
from torch import Tensor
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers import PreTrainedTokenizerBase as Tokenizer

from pcgmlm_runtime import Predictor
from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.embedding import EmbedderModules
from pcgmlm_runtime.encoding import EncodedWords
from pcgmlm_runtime.files import read_json
from pcgmlm_runtime.loading import Model
from pcgmlm_runtime.settings import TAGGING

from .. import __version__
from ..data.chunks import from_dicts
from ..data.tokenizing.encoder import TextEncoder
from ..errors import UsageError
from ..model.architectures import dropout_values
from ..model.backends import OnnxModel, TorchBackend, load_for_inference
from ..model.checkpoint import ADAPTER, Checkpoint
from ..readers.labelled.examples import Example, naming_lines
from ..tasks import saved_task
from ..tasks.base import Task, Tokenized
from ..utils.paths import file_digest
from .data import ClassifierData

_KEY_FORMAT = 2  # part of every key, so that what was stored in another format is not found
NO_TOKEN = -np.inf
_SCORED_AT_ONCE = 1024  # sequences


def build_classifier(
    checkpoint: Checkpoint, config: PreTrainedConfig, data: ClassifierData, dropout: float | None
) -> PreTrainedModel:
    """Load the model. A head that the checkpoint has is kept if the task can use it, and replaced if not."""
    config.update(dropout_values(config, dropout))
    model = checkpoint.load(data.task.model_class, config, new_head=True)
    if not data.keeps_head and not any(name.startswith("classifier.") for name in model.fresh_tensors):
        for name, parameter in model.named_parameters():
            if name.startswith("classifier."):
                parameter.data.normal_(0, 0.02 if parameter.ndim > 1 else 0)
    return model


def load_classifier(checkpoint: Checkpoint) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Task]:
    """Return a classifier or a tagger for inference, with its tokenizer and its task."""
    checkpoint.description.require(Kind.CLASSIFIER, Kind.TAGGER, wanted="a classifier")
    task = saved_task(checkpoint.config)
    assert task is not None
    return load_for_inference(checkpoint, task.model_class), checkpoint.tokenizer, task


def model_digest(checkpoint: Checkpoint) -> str:
    """Return a hash of all that decides a model's outputs, or the commit of a model on the Hub.

    That is its config, weights and tokenizer; an embedder's modules and prompts; and an adapter's base model.
    """
    if (model := checkpoint.held) is not None:
        return Hasher.hash(
            (model.config.to_json_string(), model.state_dict(), TextEncoder(checkpoint.tokenizer).digest())
        )
    if not checkpoint.is_folder:
        return checkpoint.folder.name
    folder = Path(checkpoint.name)
    files = sorted((path.relative_to(folder).as_posix(), file_digest(path)) for path in checkpoint.model_files())
    if (folder / ADAPTER).is_file():
        base = read_json(folder / ADAPTER).get("base_model_name_or_path")
        if base and Path(base).resolve() != folder.resolve():
            files.append(("base model", model_digest(Checkpoint(base))))
    return hashlib.sha256(repr(files).encode()).hexdigest()[:24]


def content_key(content: object) -> str:
    """A name for some settings under the installed versions. What JSON cannot hold is hashed by its pickle."""
    versions = [_KEY_FORMAT, __version__, torch.__version__, transformers.__version__]
    text = json.dumps([versions, content], sort_keys=True, default=Hasher.hash)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def predictor_of(model: Any, tokenizer: Tokenizer, task: Task, **options: Any) -> Predictor:
    """Return a `Predictor` for a classifier in memory, which must be in eval mode when that is called."""
    config = copy.copy(model.config)  # until the model is saved, this names the class that it started from
    config.architectures, config.problem_type = [task.model_class.__name__], task.name
    backend = model.backend if isinstance(model, OnnxModel) else TorchBackend(model, tokenizer)
    return Predictor(Model(config, TextEncoder(tokenizer), backend), **options)


def embedder_predictor(checkpoint: Checkpoint) -> Predictor:
    """Return a `Predictor` for a sentence embedder, on torch."""
    modules = EmbedderModules.read(checkpoint.name, checkpoint.config, checkpoint.file)
    encoder = checkpoint.load(AutoModel, new_head=True)  # its pooler may be missing, and is not used
    encoder.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    backend = TorchBackend(encoder, checkpoint.tokenizer)
    return Predictor(Model(checkpoint.config, TextEncoder(checkpoint.tokenizer), backend, modules))


def sequence_logits(predictor: Predictor, data: Tokenized) -> Iterator[Tensor]:
    """Yield the (labels,) or (tokens, labels) logits of each sequence that is tokenized already."""
    for start in range(0, len(data), _SCORED_AT_ONCE):
        sequences = from_dicts(list(data[start : start + _SCORED_AT_ONCE]))
        logits = torch.from_numpy(predictor.logits(sequences))
        yield from logits.split(sequences.lengths.tolist()) if predictor.settings.task == TAGGING else logits


def example_logits(predictor: Predictor, examples: Sequence[Example], counts: Counter[str]) -> Iterator[Tensor]:
    """Yield each text's (labels,) logits, or a tagger's (words, labels). A word without a token gets `NO_TOKEN`."""
    with naming_lines(examples):
        for _, encoded in predictor.encode([example.as_input() for example in examples], counts):
            if isinstance(encoded, EncodedWords):
                found = predictor.word_logits(encoded)
                width = found.shape[1] or len(predictor.settings.labels)
                logits = np.full((len(encoded.spans), width), NO_TOKEN, np.float32)
                logits[encoded.first_tokens >= 0] = found.reshape(-1, width)
                yield from torch.from_numpy(logits).split(np.diff(encoded.word_offsets).tolist())
            else:
                yield from torch.from_numpy(predictor.logits(encoded))


def outcomes_of(
    task: Task, examples: Sequence[Example], logits: Iterable[Tensor], names: list[str], skipped: Counter[str]
) -> np.ndarray:
    """Compare `example_logits` with the examples' labels. `names` are the model's labels, and then any others."""
    ids, kept, gold = {name: i for i, name in enumerate(names)}, [], list[dict]()
    for example, found in zip(examples, logits, strict=True):
        labels = task.target(example, ids)
        if task.is_tagger:
            has_token = found[:, 0] != NO_TOKEN
            skipped["words without any token"] += int((~has_token).sum())
            found, labels = found[has_token], list(compress(labels, has_token.tolist()))
        if len(found):
            kept.append(found)
            gold.append({"labels": labels})
    if not kept:
        raise UsageError(f"{examples[0].where}: the model's tokenizer gives no token for any word of the data")
    return task.outcomes(kept, gold, names)
