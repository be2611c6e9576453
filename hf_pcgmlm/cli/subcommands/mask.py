import os
import sys
from collections.abc import Iterator

from ...config.options import PREVIEW_OPTIONS, Values, check_choice
from ...reports.mask_page import SHARE_NAMES, percent
from ...utils.display import describe, printable
from ..parser import Options, Parser
from ..paths import texts_and_files

_COLOURS = {"mask": "1;34", "random": "1;31", "itself": "1;32", "special": "2"}


def configure(parser: Parser) -> None:
    parser.add_argument("tokenizer", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files.")
    parser.add_argument(
        "--color", default="auto", help="always, never, or auto: on a terminal, unless NO_COLOR is set."
    )
    parser.add_options(*PREVIEW_OPTIONS)


def run(options: Options) -> Values:
    texts, color = texts_and_files(options.pop("text")), options.pop("color")
    check_choice("color", color, ("auto", "always", "never"))
    from ...commands.mask import preview_masks

    on_terminal = sys.__stdout__ is not None and sys.__stdout__.isatty() and not os.environ.get("NO_COLOR")
    return {**preview_masks(texts=texts, **options), "color": color == "always" or (color == "auto" and on_terminal)}


def lines(result: Values) -> Iterator[str]:
    def paint(text: str, fate: str) -> str:
        return f"\033[{_COLOURS[fate]}m{text}\033[0m" if result["color"] and fate in _COLOURS else text

    for row in result["rows"]:
        cells = (c["token"] if c["fate"] in ("plain", "special") else f"{{{c['shown']} > {c['token']}}}" for c in row)
        yield " ".join(paint(printable(text), cell["fate"]) for text, cell in zip(cells, row, strict=True))
        yield ""
    listed = f"{len(result['rows']):,} of {result['row_count']:,} sequences listed"
    yield f"A selected token is written {{shown > label}}. {listed}; skipped {describe(result['skipped'])}."
    yield f"{'':<22}{'measured':>9}{'expected':>10}"
    for what, share in result["shares"].items():
        figures = (
            f"{percent(share['measured']):>9}{percent(share['expected']):>10}   {share['count']:,} of {share['of']:,}"
        )
        yield paint(f"{SHARE_NAMES[what]:<22}", what) + figures
