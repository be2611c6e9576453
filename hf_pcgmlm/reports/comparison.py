"""The result of a comparison, and its forms: a sentence, a table for the terminal, and a Markdown page."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

from ..utils.display import aligned, duration, markdown_text, printable
from .summary import BASELINE, metric_name

PLOT_FILE = "comparison.svg"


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
    baseline: float | None  # the mean score of TF-IDF with logistic regression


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


def _cells(result: Comparison, size: SampleSizeResult) -> list[list[str]]:
    header = [
        "model",
        f"{metric_name('eval_' + result['metric'])} (95%)",
        "difference (95%)",
        "learning rate",
        "parameters",
        "size",
    ]
    lines = [[*header, "fine-tuning", "texts/s"]]
    for model in size["models"]:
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
    if size["baseline"] is not None:
        lines.append([BASELINE, f"{100 * size['baseline']:.1f}", *[""] * (len(lines[0]) - 2)])
    return lines


def _summary(result: Comparison) -> str:
    seeds = f"the mean of {len(result['seeds'])} seeds" if result["seeds"][1:] else "one seed"
    scored = f"{result['examples']:,} {result['scored_on']} examples"
    return f"Scores are {metric_name('eval_' + result['metric'])} in points out of 100, on {scored}: {seeds}."


def _remarks(result: Comparison) -> list[str]:
    failures = [f"{each['name']} failed ({each['run']}): {each['error']}" for each in result["failures"]]
    return [*failures, *result["notes"]]


def _best(result: Comparison, directory: str) -> str:
    return f"The best fine-tuned model, {result['best']['name']} with seed {result['best']['seed']}, is in {directory}"


def terminal_lines(result: Comparison) -> Iterator[str]:
    yield _summary(result)
    for size in result["by_train_samples"]:
        yield f"\nWith {size['train_samples']:,} training examples:"
        yield from aligned(_cells(result, size))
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
        parts += [f"## {size['train_samples']:,} training examples", _markdown_table(_cells(result, size))]
        runs = [["model", *(f"seed {seed}" for seed in result["seeds"]), "validation score by learning rate"]]
        for model in size["models"]:
            tried = [each for each in model["learning_rates_tried"] if each["validation_mean"] is not None]
            rates = (f"{100 * (each['validation_mean'] or 0):.1f} at {each['learning_rate']:g}" for each in tried)
            runs.append([model["name"], *(f"{100 * score:.1f}" for score in model["scores"]), ", ".join(rates)])
        parts.append(_markdown_table(runs))
    parts += [f"![The scores, with their 95% intervals]({PLOT_FILE})", "## Conclusion"]
    sentences = [*_remarks(result), _best(result, "the folder best."), result["conclusion"]]
    return "\n\n".join([*parts, *map(markdown_text, sentences)]) + "\n"
