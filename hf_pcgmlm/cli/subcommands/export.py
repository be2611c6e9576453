from typing import Any

from ...utils.display import printable
from ..parser import Parser


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A masked LM, an encoder or a classifier.")
    parser.add_argument("directory", help="Where to write it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a model that is there.")


def run(options: dict[str, Any]) -> dict[str, Any]:
    from ...commands.export import export

    return {"architecture": export(**options), "directory": options["directory"]}


def lines(result: dict[str, Any]) -> list[str]:
    return [f"Wrote a stock {result['architecture']} to {printable(result['directory'])}"]
