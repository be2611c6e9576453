from collections.abc import Iterator
from typing import Any

from ..display import describe
from ..jobs.settings import EVAL_SETTINGS
from .flags import Parser
from .output import metric_lines


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_settings(*EVAL_SETTINGS)


def run(options: dict[str, Any]) -> dict[str, Any]:
    from ..jobs.evaluation import evaluate_mlm

    return evaluate_mlm(**options)


def lines(result: dict[str, Any]) -> Iterator[str]:
    yield from metric_lines(result)
    rows = f"{result['rows']:,} rows of {result['row_length']:,} tokens"
    yield f"From {result['documents']:,} documents in {rows}; skipped {describe(result['skipped'])}"
    if found := result.get("comparison"):
        yield f"On the same blanks: {found['model']:.3f} {found['unit']}, against the baseline's {found['baseline']:.3f}"
        yield f"The difference is {found['difference']:+.3f}; with 95% confidence, {found['low']:+.3f} to {found['high']:+.3f}"
    yield from (f"warning: {warning}" for warning in result["warnings"])
