from collections.abc import Iterator

from ...config.options import TOKENIZER_OPTIONS, Values
from ...reports.summary import fact_lines
from ...utils.display import describe, printable
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_options(*TOKENIZER_OPTIONS)


def run(options: Options) -> Values:
    from ...commands.tokenizer import inspect_tokenizer

    return inspect_tokenizer(**options)


def lines(result: Values) -> Iterator[str]:
    facts = {
        "documents": f"{result['documents']:,}; skipped {describe(result['skipped'])}",
        "vocabulary": result["vocab_size"],
        "tokens per word": f"{result['tokens_a_word']:.2f}, of {result['characters_a_token']:.2f} characters each",
        "characters lost": f"{result['lost_share']:.2%}",
        "sample": result["sample"]["text"],
        "its tokens": " ".join(result["sample"]["tokens"]),
        **({"saved in": result["output_dir"]} if "output_dir" in result else {}),
    }
    yield from map(printable, fact_lines(facts, result["warnings"]))
