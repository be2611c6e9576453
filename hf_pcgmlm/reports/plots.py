"""The loss curve of a run and the scores of a comparison, as SVG."""

import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..utils.display import printable
from .comparison import Comparison, ModelResult
from .summary import metric_name, validation_name


def _literal(text: str) -> str:
    return printable(text).replace("$", r"\$")  # between two dollar signs, matplotlib would typeset a formula


def _axes(margins: Mapping[str, float] | None = None) -> Axes:
    """Without `margins`, the figure is drawn one more time to find them."""
    axes = Figure(figsize=(6.4, 3.6), layout=None if margins else "constrained").subplots(
        gridspec_kw=dict(margins or {})
    )
    axes.grid(color="#ddd")
    return axes


def _svg(axes: Axes, labels: Sequence[str] = ()) -> str:
    """Draw the figure, with a legend of these labels. Text stays text, so the viewer's fonts cover every script."""
    if labels:
        axes.legend(axes.containers or axes.lines, list(map(_literal, labels)))
    text, settings = io.StringIO(), matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pcgmlm"})
    with settings, warnings.catch_warnings(action="ignore"):  # they are about missing glyphs
        axes.figure.canvas.print_figure(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def loss_curve(history: Sequence[Mapping[str, Any]], by_file: Mapping[str, Any]) -> str:
    """Plot Trainer's `log_history`. Each validation file gets a dashed line from its first loss to its last."""
    axes = _axes({"left": 0.11, "right": 0.97, "bottom": 0.13, "top": 0.95})
    labels, last = [], max((entry["step"] for entry in history), default=0)
    for key, label in (("loss", "training"), ("eval_loss", "validation")):
        if entries := [entry for entry in history if key in entry]:
            axes.plot([entry["step"] for entry in entries], [entry[key] for entry in entries], marker=".")
            labels.append(label)
    for name, each in by_file.items():
        axes.plot([0, last], [each["before"]["loss"], each["after"]["loss"]], linestyle="--")
        labels.append(validation_name(name))
    axes.set(xlabel="step", ylabel="loss")
    return _svg(axes, labels)


def _points(models: Sequence[ModelResult]) -> tuple[list[float], list[list[float]]]:
    """Return the means in points out of 100, and how far their intervals reach below and above them."""
    errors = [[100 * abs(model["interval"][side] - model["mean"]) for model in models] for side in (0, 1)]
    return [100 * model["mean"] for model in models], errors


def comparison_plot(result: Comparison) -> str:
    """Plot each model's score with its interval, against the number of training examples if there are several."""
    axes, sizes = _axes(), result["by_train_samples"]
    axes.set_title(f"{metric_name('eval_' + result['metric'])} on the {result['scored_on']} set, with 95% intervals")
    names = list(dict.fromkeys(model["name"] for size in reversed(sizes) for model in size["models"]))
    if len(sizes) == 1:
        means, errors = _points(result["models"])
        axes.errorbar(means, range(len(names)), xerr=errors, fmt="o", capsize=4)
        axes.set(yticks=range(len(names)), yticklabels=list(map(_literal, names)), ylim=(len(names) - 0.5, -0.5))
        return _svg(axes)
    for name in names:
        found = {size["train_samples"]: model for size in sizes for model in size["models"] if model["name"] == name}
        axes.errorbar(list(found), *_points(list(found.values())), fmt="o-", capsize=4)
    counts = [size["train_samples"] for size in sizes]
    axes.set(xscale="log", xlabel="training examples")
    axes.set_xticks(counts, [f"{count:,}" for count in counts])
    axes.minorticks_off()
    return _svg(axes, names)
