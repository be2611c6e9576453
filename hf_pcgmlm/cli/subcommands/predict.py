from collections.abc import Iterator

from ...config.options import PREDICT_OPTIONS, Values
from ...utils.display import json_text
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A classifier's directory, or its name on the Hub.")
    parser.add_argument("files", nargs="+", help="Files, folders or globs. Lines are texts; see --file_format.")
    parser.add_options(*PREDICT_OPTIONS)


def run(options: Options) -> Values:
    from ...commands.predict import stream_predictions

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
