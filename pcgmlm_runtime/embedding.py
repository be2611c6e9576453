"""What sentence-transformers does around an encoder: a prompt, pooling, dense layers and normalization."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from .arrays import Packed
from .chunks import Backend
from .description import MODULES, FindFile, listed_modules
from .errors import UsageError, as_usage_error
from .files import read_json
from .settings import max_sequence_length

Step = Callable[[np.ndarray], np.ndarray]  # on (texts, width)

_POOLINGS: dict[str, Callable[[np.ndarray, Packed], np.ndarray]] = {
    "cls": lambda states, batch: states[batch.offsets[:-1]],
    "max": lambda states, batch: np.maximum.reduceat(states, batch.offsets[:-1]),
    "mean": lambda states, batch: np.add.reduceat(states, batch.offsets[:-1]) / np.float32(batch.lengths[:, None]),
}
_POOLING_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_max_tokens": "max", "pooling_mode_mean_tokens": "mean"}
_ACTIVATIONS: dict[str, Step] = {"Identity": lambda x: x, "Tanh": np.tanh}


def _unsupported(name: str, what: str) -> UsageError:
    return UsageError(f"the embedder {name} has {what}, which only sentence-transformers runs")


def _normalized(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def _dense(tensors: dict[str, np.ndarray], activation: Step, vectors: np.ndarray) -> np.ndarray:
    return activation(vectors @ tensors["linear.weight"].T + tensors.get("linear.bias", 0))


def _read_dense(name: str, settings: dict[str, Any], weights: Path | None) -> Step:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    activation = _ACTIVATIONS.get(str(settings.get("activation_function", "Tanh")).rpartition(".")[2])
    is_on_pooled = settings.get("module_input_name", "sentence_embedding") == "sentence_embedding"
    if weights is None or activation is None or settings.get("use_residual") or not is_on_pooled:
        raise _unsupported(name, "an unusual dense layer")
    with as_usage_error(f"{weights} cannot be read", SafetensorError, TypeError):
        return partial(_dense, load_file(weights), activation)


def _read_poolings(name: str, settings: dict[str, Any]) -> list[str]:
    """Return the poolings whose results are concatenated. Older folders have a flag for each."""
    chosen = settings.get("pooling_mode")
    if chosen is None:
        flags = [flag for flag, is_on in settings.items() if flag.startswith("pooling_mode_") and is_on]
        chosen = sorted(_POOLING_FLAGS.get(flag, flag) for flag in flags)
    chosen = [chosen] if isinstance(chosen, str) else list(chosen)
    if not chosen or not set(chosen) <= _POOLINGS.keys():
        raise _unsupported(name, f"the pooling {' and '.join(chosen)}")
    if not settings.get("include_prompt", True):
        raise _unsupported(name, "a pooling that leaves out the prompt")
    return chosen


@dataclass(frozen=True)
class EmbedderModules:
    """The modules and the settings in an embedder's folder. A longer text than `max_length` is truncated."""

    poolings: list[str]
    steps: list[Step]
    max_length: int
    lowers_case: bool
    prompts: dict[str, str]
    default_prompt_name: str | None

    @classmethod
    def read(cls, name: str, config: Any, find: FindFile) -> "EmbedderModules":
        def settings_in(file: str | Path) -> dict[str, Any]:
            return read_json(path) if (path := find(Path(file).as_posix())) else {}

        listing = find(MODULES)
        assert listing is not None
        modules = [(kind.rpartition(".")[2], folder) for kind, folder in listed_modules(listing)]
        kinds = [kind for kind, _ in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or not set(kinds[2:]) <= {"Dense", "Normalize"}:
            raise _unsupported(name, f"the modules {', '.join(kinds)}")
        steps: list[Step] = []
        for kind, folder in modules[2:]:
            if kind == "Dense":
                weights = find((folder / "model.safetensors").as_posix())
                steps.append(_read_dense(name, settings_in(folder / "config.json"), weights))
            else:
                steps.append(_normalized)
        encoder, usage = settings_in("sentence_bert_config.json"), settings_in("config_sentence_transformers.json")
        length = encoder.get("max_seq_length") or settings_in("tokenizer_config.json").get("model_max_length")
        return cls(
            _read_poolings(name, settings_in(modules[1][1] / "config.json")),
            steps,
            int(min(length or np.inf, max_sequence_length(config))),
            bool(encoder.get("do_lower_case")),
            usage.get("prompts") or {},
            usage.get("default_prompt_name"),
        )

    def prompt(self, name: str | None) -> str:
        """Return the prompt of this name, or else the default one."""
        if name is not None and name not in self.prompts:
            raise UsageError(f"this embedder has no prompt called {name!r}, only {list(self.prompts)}")
        return self.prompts.get(name or self.default_prompt_name or "") or ""

    def vectors(self, encoder: Backend, batch: Packed) -> np.ndarray:
        """Return each sequence's vector. `encoder` gives each token's last hidden state."""
        states = encoder(batch)
        vectors = np.hstack([_POOLINGS[each](states, batch) for each in self.poolings])
        for step in self.steps:
            vectors = step(vectors)
        return vectors
