"""A run's result as a notebook shows it: a few figures and the loss curve."""

import base64
import html
from collections.abc import Mapping, Sequence

from ..config.options import Values
from ..utils.display import duration, number, printable
from .plots import loss_curve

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
