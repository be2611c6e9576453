import io
import sys
from collections.abc import Iterator

from ...config.options import PREDICT_OPTIONS, Values
from ...utils.display import json_text
from ...utils.paths import STANDARD_INPUT, as_list
from ..parser import Options, Parser

NEEDS_TORCH = False  # it is imported only for a model that the runtime cannot run by itself


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A classifier's directory, or its name on the Hub.")
    parser.add_argument(
        "files", nargs="+", help="Files, folders or globs, or - for standard input. Lines are texts; see --file_format."
    )
    parser.add_options(*PREDICT_OPTIONS)


def run(options: Options) -> Values:
    from ...commands.predict_records import stream_predictions

    if as_list(options["files"]) == [STANDARD_INPUT] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # the program at the other end may wait for each answer
    return {"predictions": stream_predictions(**options)}


def lines(result: Values) -> Iterator[str]:
    return (json_text(prediction, indent=None) for prediction in result["predictions"])


def json_lines(result: Values) -> Iterator[str]:
    """One JSON object, written as the predictions come. Nothing is written before the first is known."""
    opening, previous = ['{"predictions": ['], None
    for line in lines(result):
        yield from opening if previous is None else [f"  {previous},"]
        previous = line
    yield from opening if previous is None else [f"  {previous}"]
    yield "]}"
