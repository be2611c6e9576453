from ...config.options import Values
from ...utils.display import printable
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A masked LM, an encoder or a classifier.")
    parser.add_argument("directory", help="Where to write it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace a model that is there.")


def run(options: Options) -> Values:
    from ...commands.export import export

    return {"architecture": export(**options), "directory": options["directory"]}


def lines(result: Values) -> list[str]:
    return [f"Wrote a {result['architecture']} that needs only transformers to {printable(result['directory'])}"]
