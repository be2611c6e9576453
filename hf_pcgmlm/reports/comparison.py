"""The result of a comparison, and its forms: a sentence, a table for the terminal, a Markdown page and a plot."""

import html
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

from ..utils.display import aligned, duration, markdown_text, printable
from .curve import axis_ticks

PLOT_FILE = "comparison.svg"
_METRIC_NAMES = {"entity_f1": "entity F1", "micro_f1": "micro F1", "pearson": "Pearson's r"}
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
_WIDTH, _LEFT, _RIGHT, _TOP = 640, 60, 610, 44


class Estimate(TypedDict):
    mean: float
    interval: list[float]  # low and high, with 95% confidence


class LearningRateTrial(TypedDict):
    learning_rate: float
    validation_mean: float | None


class ModelResult(Estimate):
    name: str
    control: bool
    scores: list[float]  # for each seed
    difference: Estimate | None  # this model less the first, which has None
    learning_rate: float
    learning_rates_tried: list[LearningRateTrial]
    parameters: int
    size_bytes: int
    train_seconds: float
    texts_per_second: float


class SampleSizeResult(TypedDict):
    train_samples: int
    models: list[ModelResult]


class Failure(TypedDict):
    name: str
    run: str  # its seed and settings, in words
    error: str


class BestModel(TypedDict):
    name: str
    seed: int
    learning_rate: float
    directory: str


class Comparison(TypedDict):
    problem_type: str
    metric: str
    scored_on: str  # test or validation
    examples: int  # in that set
    seeds: list[int]
    models: list[ModelResult]  # with the most training examples
    by_train_samples: list[SampleSizeResult]  # from the fewest to the most
    failures: list[Failure]
    notes: list[str]
    conclusion: str
    best: BestModel
    output_dir: str


def _metric_name(result: Comparison) -> str:
    return _METRIC_NAMES.get(result["metric"], result["metric"])


def conclusion(models: Sequence[ModelResult]) -> str:
    """One sentence on how the first model differs from each other. A difference counts if its interval excludes 0."""
    first, clauses, undecided = models[0]["name"], [], []
    for model in models:
        if (difference := model["difference"]) is None:
            continue
        name = f"the {model['name']}" if model["control"] else model["name"]
        low, high = difference["interval"]
        if low <= 0 <= high:
            undecided.append(name)
        else:
            clauses.append(f"{100 * abs(difference['mean']):.1f} points {'worse' if low > 0 else 'better'} than {name}")
    if not clauses and not undecided:
        return f"There is no other model to compare {first} with."
    decided = f"{first} is {' and '.join(clauses)}"
    if not undecided:
        return f"{decided}."
    start = f"{decided}; between it" if clauses else f"Between {first}"
    return f"{start} and {' or '.join(undecided)} there is no difference that this data can show."


def _points(estimate: Estimate, sign: str = "") -> str:
    mean, low, high = (f"{100 * value:{sign}.1f}" for value in (estimate["mean"], *estimate["interval"]))
    return f"{mean} ({low} to {high})"


def _cells(result: Comparison, models: Sequence[ModelResult]) -> list[list[str]]:
    header = ["model", f"{_metric_name(result)} (95%)", "difference (95%)", "learning rate", "parameters", "size"]
    lines = [[*header, "fine-tuning", "texts/s"]]
    for model in models:
        parameters = model["parameters"]
        lines.append(
            [
                model["name"],
                _points(model),
                _points(model["difference"], "+") if model["difference"] else "",
                f"{model['learning_rate']:g}",
                f"{parameters / 1e6:,.1f}M" if parameters >= 1e5 else f"{parameters:,}",
                f"{model['size_bytes'] / 1e6:,.1f} MB",
                duration(model["train_seconds"]),
                f"{model['texts_per_second']:,.0f}",
            ]
        )
    return lines


def _summary(result: Comparison) -> str:
    seeds = f"the mean of {len(result['seeds'])} seeds" if result["seeds"][1:] else "one seed"
    scored = f"{result['examples']:,} {result['scored_on']} examples"
    return f"Scores are {_metric_name(result)} in points out of 100, on {scored}: {seeds}."


def _remarks(result: Comparison) -> list[str]:
    failures = [f"{each['name']} failed ({each['run']}): {each['error']}" for each in result["failures"]]
    return [*failures, *result["notes"]]


def _best(result: Comparison, directory: str) -> str:
    return f"The best fine-tuned model, {result['best']['name']} with seed {result['best']['seed']}, is in {directory}"


def terminal_lines(result: Comparison) -> Iterator[str]:
    yield _summary(result)
    for size in result["by_train_samples"]:
        yield f"\nWith {size['train_samples']:,} training examples:"
        yield from aligned(_cells(result, size["models"]))
    yield ""
    yield from map(printable, _remarks(result))
    yield printable(_best(result, result["best"]["directory"]))
    yield printable(result["conclusion"])


def _markdown_table(table: Sequence[Sequence[str]]) -> str:
    header, *lines = ("| " + " | ".join(map(markdown_text, line)) + " |" for line in table)
    return "\n".join([header, "|---" * len(table[0]) + "|", *lines])


def markdown(result: Comparison) -> str:
    parts = ["# Comparison", _summary(result) + " Each difference is from the first model of its table."]
    for size in result["by_train_samples"]:
        parts += [f"## {size['train_samples']:,} training examples", _markdown_table(_cells(result, size["models"]))]
        runs = [["model", *(f"seed {seed}" for seed in result["seeds"]), "validation score by learning rate"]]
        for model in size["models"]:
            tried = [each for each in model["learning_rates_tried"] if each["validation_mean"] is not None]
            rates = (f"{100 * (each['validation_mean'] or 0):.1f} at {each['learning_rate']:g}" for each in tried)
            runs.append([model["name"], *(f"{100 * score:.1f}" for score in model["scores"]), ", ".join(rates)])
        parts.append(_markdown_table(runs))
    parts += [f"![The scores, with their 95% intervals]({PLOT_FILE})", "## Conclusion"]
    sentences = [*_remarks(result), _best(result, "the folder best."), result["conclusion"]]
    return "\n\n".join([*parts, *map(markdown_text, sentences)]) + "\n"


def _text(x: float, y: float, text: str, anchor: str = "start", colour: str = "black") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{html.escape(printable(text))}</text>'


def _line(x0: float, y0: float, x1: float, y1: float, colour: str = "#ddd") -> str:
    return f'<path d="M{x0:.1f} {y0:.1f}L{x1:.1f} {y1:.1f}" stroke="{colour}"/>'


def _dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{colour}"/>'


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (value - low) / (high - low) * (end - start)


def _interval_plot(result: Comparison, colours: dict[str, str], ticks: list[float]) -> tuple[list[str], int]:
    """A horizontal interval for each model. Returns the drawing and its height."""
    x, bottom = _scale(ticks[0] / 100, ticks[-1] / 100, _LEFT, _RIGHT), _TOP + 44 * len(result["models"])
    parts = []
    for tick in ticks:
        parts += [
            _line(x(tick / 100), _TOP, x(tick / 100), bottom),
            _text(x(tick / 100), bottom + 20, f"{tick:g}", "middle"),
        ]
    for index, model in enumerate(result["models"]):
        y, colour, (low, high) = _TOP + 44 * index + 30, colours[model["name"]], model["interval"]
        parts += [_text(_LEFT + 4, y - 12, model["name"], colour=colour), _line(x(low), y, x(high), y, colour)]
        parts.append(_dot(x(model["mean"]), y, colour))
    return parts, bottom + 36


def _learning_curves(result: Comparison, colours: dict[str, str], ticks: list[float]) -> tuple[list[str], int]:
    """Each model's score against the number of training examples, on a log scale, above a legend."""
    sizes, bottom = result["by_train_samples"], 290
    x = _scale(math.log(sizes[0]["train_samples"]), math.log(sizes[-1]["train_samples"]), _LEFT + 30, _RIGHT - 30)
    y = _scale(ticks[0] / 100, ticks[-1] / 100, bottom, _TOP)
    parts = [_text((_LEFT + _RIGHT) / 2, bottom + 40, "training examples", "middle")]
    for tick in ticks:
        parts += [
            _line(_LEFT, y(tick / 100), _RIGHT, y(tick / 100)),
            _text(_LEFT - 8, y(tick / 100) + 4, f"{tick:g}", "end"),
        ]
    for size in sizes:
        parts.append(_text(x(math.log(size["train_samples"])), bottom + 20, f"{size['train_samples']:,}", "middle"))
    for index, (name, colour) in enumerate(colours.items()):
        shift = 5 * (index - (len(colours) - 1) / 2)  # so that the intervals do not hide each other
        points = [
            (x(math.log(size["train_samples"])) + shift, model)
            for size in sizes
            for model in size["models"]
            if model["name"] == name
        ]
        curve = " ".join(f"{across:.1f},{y(model['mean']):.1f}" for across, model in points)
        parts.append(f'<polyline points="{curve}" fill="none" stroke="{colour}" stroke-width="2"/>')
        for across, model in points:
            low, high = model["interval"]
            parts += [_line(across, y(low), across, y(high), colour), _dot(across, y(model["mean"]), colour)]
        parts.append(_text(_LEFT, bottom + 66 + 18 * index, name, colour=colour))
    return parts, bottom + 66 + 18 * len(colours)


def plot(result: Comparison) -> str:
    """An SVG of the scores and their intervals: learning curves where there are several sample sizes."""
    models = [model for size in reversed(result["by_train_samples"]) for model in size["models"]]
    is_control = {model["name"]: model["control"] for model in models}
    colours = {name: "#666" if is_control[name] else _COLOURS[i % len(_COLOURS)] for i, name in enumerate(is_control)}
    bounds = [100 * bound for model in models for bound in model["interval"]]
    draw = _learning_curves if len(result["by_train_samples"]) > 1 else _interval_plot
    parts, height = draw(result, colours, axis_ticks(min(bounds), max(bounds)))
    title = _text(_LEFT, 24, f"{_metric_name(result)} on the {result['scored_on']} set, with 95% intervals")
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>', title, *parts]
    return f'<svg {frame} font-family="sans-serif" font-size="13">\n' + "\n".join(parts) + "\n</svg>\n"
