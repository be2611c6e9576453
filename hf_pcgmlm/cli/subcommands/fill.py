from collections.abc import Iterator

from ...config.options import Values
from ...utils.display import printable
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("text", help="A text with one or more [MASK].")
    parser.add_argument("--top_k", "--top-k", type=int, default=5, help="Candidates for each mask. By default 5.")


def run(options: Options) -> Values:
    from ...commands.common.pretrained import load_pretrained
    from ...commands.fill import fill_mask

    model, tokenizer = load_pretrained(options["model"])
    return {"text": options["text"], "masks": fill_mask(model, tokenizer, options["text"], options["top_k"])}


def lines(result: Values) -> Iterator[str]:
    for place, candidates in enumerate(result["masks"], 1):
        yield f"mask {place}"
        yield from (f"  {c['probability']:6.1%}  {printable(c['token'])}" for c in candidates)
