import sys
from typing import Any

from ..data.reading.options import ReadOptions
from ..display import describe, printable
from .flags import Parser
from .output import texts_and_files


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files whose documents are scored one by one.")
    parser.add_argument("--within_word", "--within-word", action="store_true", help="Hide the rest of a word too.")
    parser.add_argument("--batch_size", "--batch-size", type=int, default=32, help="Masked copies at a time.")
    parser.add_settings(ReadOptions)


def run(options: dict[str, Any]) -> dict[str, Any]:
    texts = texts_and_files(options.pop("text"))
    from ..jobs.scoring import score_texts

    scores, skipped = score_texts(texts=texts, **options)
    for file, counts in skipped.items():
        print(printable(f"{file}: skipped {describe(counts)}"), file=sys.stderr)
    return {"scores": scores}


def lines(result: dict[str, Any]) -> list[str]:
    return [f"{item['score']:.6f}\t{printable(item['text'])}" for item in result["scores"]]
