"""The README.md of a run: what was trained, on what, how well, and how to do it again."""

import json
import math
import platform
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from .. import __version__
from ..data.reading.documents import names_of
from ..data.reading.sources import Part
from ..display import code_block, markdown_text, number, printable
from ..model.architectures import architecture_named
from ..model.loading import read_json
from .curve import loss_curve
from .summary import before_and_after

CURVE = "loss.svg"
_TIMINGS = ("runtime", "per_second", "preparation_time", "epoch")
_AUTO_CLASSES = {
    "fill-mask": "AutoModelForMaskedLM",
    "feature-extraction": "AutoModel",
    "text-generation": "AutoModelForSeq2SeqLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
}


def command_line(words: Sequence[str], options: dict[str, Any], processes: int) -> str:
    """The command that repeats a run with these options."""
    parts = list(words)
    for name, value in options.items():
        if value is not None:
            values = value if isinstance(value, list | tuple) else [value]
            parts += [
                f"--{name}",
                *(json.dumps(v) if isinstance(v, bool | dict) else str(getattr(v, "value", v)) for v in values),
            ]
    start = "pcgmlm" if processes == 1 else f"accelerate launch --num_processes {processes} -m hf_pcgmlm"
    return f"{start} {printable(shlex.join(parts))}"


def data_sources(parts: Sequence[Part], held_parts: Sequence[Part], has_held_rows: bool) -> dict[str, str]:
    held = names_of(held_parts) if held_parts else f"part of {names_of(parts)}"
    return {"source": names_of(parts), "held out": held if has_held_rows else "nothing"}


def results_only(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not name.endswith(_TIMINGS)}


def _table(rows: dict[str, Any]) -> str:
    cells = (f"| {markdown_text(name)} | {markdown_text(number(value))} |" for name, value in rows.items())
    return "\n".join(["| | |", "|---|---|", *cells])


def _hub_name(source: str | None) -> str | None:
    return source if source and re.fullmatch(r"[\w.-]+(/[\w.-]+)?", source) and not Path(source).exists() else None


@dataclass
class Card:
    name: str
    task: str  # a Hub pipeline tag
    model: Any
    base_model: str | None
    dataset: str | None  # its name on the Hub
    data: dict[str, Any]  # starts with `data_sources`
    sections: dict[str, dict[str, Any]]
    metrics: dict[str, Any]
    command: str
    warnings: Sequence[str] = ()
    by_file: dict[str, Any] | None = None  # each held-out file's metrics `before` and `after`

    def _metadata(self) -> str:
        dataset, measured_on = _hub_name(self.dataset), printable(self.data["held out"])
        results = [
            EvalResult(self.task, dataset or "custom", measured_on, name.removeprefix("eval_"), value)
            for name, value in results_only(self.metrics).items()
            if isinstance(value, float) and math.isfinite(value)
        ]
        return ModelCardData(
            model_name=printable(self.name),
            library_name="transformers",
            pipeline_tag=self.task,
            tags=["hf-pcgmlm"],
            base_model=_hub_name(self.base_model),
            datasets=[dataset] if dataset else None,
            eval_results=results or None,
        ).to_yaml()

    def write(self, folder: Path, history: Sequence[dict[str, Any]]) -> None:
        kind, auto = read_json(folder / "config.json")["model_type"], _AUTO_CLASSES[self.task]
        ours = architecture_named(kind)
        origin = f"from {markdown_text(self.base_model)}" if self.base_model else "from scratch"
        registers = ours.import_line if ours and kind != ours.stock_type else ""
        usage = (
            f"{registers}from transformers import {auto}, AutoTokenizer\n\n"
            f'tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")\n'
            f'model = {auto}.from_pretrained("path/to/this/folder")'
        )
        libraries = ("transformers", "torch", "tokenizers", "datasets", "accelerate")
        versions = {
            "hf-pcgmlm": __version__,
            **{name: version(name) for name in libraries},
            "Python": platform.python_version(),
        }
        results = results_only(self.metrics)
        blocks = [
            f"---\n{self._metadata()}\n---",
            f"# {markdown_text(self.name)}",
            f"A {kind} model of {self.model.num_parameters():,} parameters, trained {origin} with hf-pcgmlm. "
            "It reflects its training data, errors and biases included, and was measured only as shown here.",
            *(f"> **Warning.** {warning}" for warning in self.warnings),
            code_block(usage, "python"),
            "## Held-out results",
            _table(results) if results else "Nothing was evaluated.",
            *([_table(before_and_after(self.by_file))] if self.by_file else []),
            f"![Loss against training steps]({CURVE})",
            *(f"## {title}\n\n{_table(rows)}" for title, rows in {"Data": self.data, **self.sections}.items()),
            f"## Reproduce\n\n{code_block(self.command, 'sh')}",
            _table(versions),
        ]
        (folder / "README.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
        (folder / CURVE).write_text(loss_curve(history, self.by_file or {}), encoding="utf-8")
