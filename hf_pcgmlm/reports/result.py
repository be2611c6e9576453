"""What `pretrain`, `finetune` and `distill` return, and how a notebook shows it."""

import base64
import html
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer

from ..options.base import Values
from ..tasks.base import Tokenized
from ..utils.display import duration, number, printable
from .plots import loss_curve


class RunResult(dict[str, Any]):
    """What `--json` prints: the summary of the data, the `plan`, the `output_dir`, and each metric under its name.

    A result can be given to any function that takes a model, and a notebook shows it with its loss curve.

    Attributes:
        model: the trained model, in eval mode. It is None after a dry run.
        tokenizer: its tokenizer.
        history: the losses and metrics that were logged, as in `TrainerState.log_history`.
    """

    model: PreTrainedModel | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    history: list[dict[str, float]] = []
    scored_sequences: Tokenized = ()  # for `compare`: the tokenized test set of `finetune`, or its validation set
    outcomes: np.ndarray | None = None  # the task's outcomes on those sequences
    _saved: tuple[Path, object] | None = None

    def with_model(self, model: PreTrainedModel, trainer: Trainer) -> Self:
        self.model = model.eval()
        self.model.zero_grad(set_to_none=True)
        self.tokenizer, self.history = trainer.processing_class, trainer.state.log_history
        if "output_dir" in self:
            folder = Path(self["output_dir"]).absolute()
            self.model.name_or_path, self._saved = str(folder), (folder, _weights_stamp(folder))
        return self

    def saved_folder(self) -> str | None:
        """Where the run saved its model, unless that has since been deleted or replaced."""
        if self._saved is None or _weights_stamp(self._saved[0]) != self._saved[1]:
            return None
        return self["output_dir"] if Path(self["output_dir"]).absolute() == self._saved[0] else str(self._saved[0])

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle holds the figures and the folder's name, and not the weights."""
        return RunResult, (dict(self),), {"history": self.history, "_saved": self._saved}

    def _repr_html_(self) -> str:
        return result_html(self, self.history)


def _weights_stamp(folder: Path) -> object:
    return [(path.name, os.stat(path).st_mtime_ns) for path in sorted(folder.glob("*.safetensors"))]


_METRICS = {
    "eval_loss": "validation loss",
    "eval_blank_loss": "loss on [MASK] tokens",
    "eval_unigram_loss": "unigram baseline",
    "eval_entity_f1": "entity F1",
    "eval_accuracy": "accuracy",
    "eval_macro_f1": "macro F1",
    "eval_micro_f1": "micro F1",
    "eval_pearson": "Pearson correlation",
}


def _text(value: object) -> str:
    return html.escape(printable(number(value)))


def result_html(result: Values, history: Sequence[Mapping[str, float]]) -> str:
    facts = {"saved in": result.get("output_dir"), **{name: result["plan"][name] for name in ("parameters", "steps")}}
    if "train_runtime" in result:
        facts["training time"] = duration(result["train_runtime"])
    facts |= {label: result.get(name) for name, label in _METRICS.items()}
    rows = (f"<tr><th>{name}</th><td>{_text(value)}</td></tr>" for name, value in facts.items() if value is not None)
    warnings = (
        f"<p>Warning: {_text(text)}</p>" for text in [*result["warnings"], *result.get("learning_warnings", [])]
    )
    page = f"<table>{''.join(rows)}</table>{''.join(warnings)}"
    if not history:
        return page
    curve = base64.b64encode(loss_curve(history, {}).encode()).decode()  # Jupyter strips inline SVG when it reopens
    return f'{page}<img alt="Loss against training steps" src="data:image/svg+xml;base64,{curve}">'
