import sys
from collections.abc import Iterator
from typing import Any

from ..data.reading.documents import Tally, check_not_empty, describe, located_documents
from ..data.reading.options import ReadOptions
from ..data.reading.sources import file_parts
from ..display import printable
from ..training.inference import TextTooLong, pseudo_log_likelihood
from ..training.models import open_masked_lm
from ..training.settings import build
from .flags import Parser
from .output import names_files


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files whose documents are scored one by one.")
    parser.add_argument("--within_word", "--within-word", action="store_true", help="Hide the rest of a word too.")
    parser.add_argument("--batch_size", "--batch-size", type=int, default=32, help="Masked copies at a time.")
    parser.add_settings(ReadOptions)


def _texts(arguments: list[str], read: ReadOptions) -> Iterator[tuple[str, Any]]:
    for argument in arguments:
        if not names_files(argument):
            yield "the text", argument
            continue
        parts, tally = file_parts(argument, read), Tally()
        yield from (
            (part.where(record), text) for part, record, text in located_documents(parts, read.text_column, tally)
        )
        check_not_empty(parts, tally)
        if +tally.skipped:
            print(printable(f"{argument}: skipped {describe(tally.skipped)}"), file=sys.stderr)


def run(options: dict[str, Any]) -> dict[str, Any]:
    places, texts = zip(*_texts(options["text"], build(options, ReadOptions)), strict=True)
    model, tokenizer = open_masked_lm(options["model"])
    try:
        scores = pseudo_log_likelihood(
            model, tokenizer, texts, options["within_word"], batch_size=options["batch_size"]
        )
    except TextTooLong as error:
        raise ValueError(f"{places[error.index]} {error.problem}") from error
    return {"scores": [{"text": text, "score": score} for text, score in zip(texts, scores, strict=True)]}


def lines(result: dict[str, Any]) -> list[str]:
    return [f"{item['score']:.6f}\t{printable(item['text'])}" for item in result["scores"]]
