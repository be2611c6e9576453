import json

from ...config.options import CLASSIFY_OPTIONS, Values
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A classifier's directory, or its name on the Hub.")
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_options(*CLASSIFY_OPTIONS)


def run(options: Options) -> Values:
    from ...commands.inference.predict import predict

    return {"predictions": predict(**options)}


def lines(result: Values) -> list[str]:
    return list(map(json.dumps, result["predictions"]))
