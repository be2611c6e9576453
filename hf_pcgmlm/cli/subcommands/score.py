import sys
from pathlib import Path

from ...config.options import Values
from ...config.reading import ReadOptions
from ...utils.display import describe, printable
from ..parser import Options, Parser
from ..paths import texts_and_files


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files whose documents are scored one by one.")
    parser.add_argument("--within_word", "--within-word", action="store_true", help="Hide the rest of a word too.")
    parser.add_argument(
        "--batch_size", "--batch-size", type=int, default=32, help="Masked copies per batch. By default 32."
    )
    parser.add_argument("--pairs", action="store_true", help="The files hold sentence_good and sentence_bad.")
    parser.add_options(ReadOptions)


def run(options: Options) -> Values:
    from ...commands.score import score_pairs, score_texts

    if options.pop("pairs"):
        return score_pairs(files=list(map(Path, options.pop("text"))), **options)
    texts = texts_and_files(options.pop("text"))
    scores, skipped = score_texts(texts=texts, **options)
    for file, counts in skipped.items():
        print(printable(f"{file}: skipped {describe(counts)}"), file=sys.stderr)
    return {"scores": scores}


def lines(result: Values) -> list[str]:
    if "pairs" in result:
        rows = [*result["groups"].items(), (f"all; skipped {describe(result['skipped'])}", result)]
        return [f"{row['accuracy']:6.1%} of {row['pairs']:>6,}  {printable(name)}" for name, row in rows]
    return [f"{item['score']:.6f}\t{printable(item['text'])}" for item in result["scores"]]
