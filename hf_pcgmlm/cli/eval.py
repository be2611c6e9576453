from collections.abc import Iterator
from typing import Any

from ..display import describe
from ..jobs.settings import CLASSIFY_SETTINGS, EVAL_SETTINGS
from .flags import Parser
from .output import metric_lines


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_settings(*EVAL_SETTINGS, *CLASSIFY_SETTINGS)


def run(options: dict[str, Any]) -> dict[str, Any]:
    from ..jobs.classifying import evaluate_classifier
    from ..jobs.evaluation import evaluate_mlm
    from ..model.loading import open_config
    from ..tasks import saved_task

    return (evaluate_classifier if saved_task(open_config(options["model"])) else evaluate_mlm)(**options)


def lines(result: dict[str, Any]) -> Iterator[str]:
    yield from metric_lines(result)
    rows = f"{result['rows']:,} rows of {result['row_length']:,} tokens"
    yield f"From {result['documents']:,} documents in {rows}; skipped {describe(result['skipped'])}"
    if found := result.get("comparison"):
        ours, theirs, unit = found["model"], found["baseline"], found["unit"]
        yield f"On the same blanks: {ours:.3f} {unit}, against the baseline's {theirs:.3f}"
        yield "The difference is {difference:+.3f}; with 95% confidence, {low:+.3f} to {high:+.3f}".format(**found)
    yield from (f"warning: {warning}" for warning in result["warnings"])
