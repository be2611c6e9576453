from collections.abc import Iterator

from ...config.options import CLASSIFY_OPTIONS, EVAL_OPTIONS, Values
from ...utils.display import describe
from ..output import metric_lines
from ..parser import Options, Parser

_UNITS = {"nats a blank": "nats per token", "bits a character": "bits per character"}


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_argument("files", nargs="+", help="Files, folders, globs or save_to_disk directories.")
    parser.add_options(*EVAL_OPTIONS, *CLASSIFY_OPTIONS)


def run(options: Options) -> Values:
    from pcgmlm_runtime.description import Kind

    from ...commands.evaluate.classifier import evaluate_classifier
    from ...commands.evaluate.masked_lm import evaluate_mlm
    from ...model.io.loading import describe_model

    is_language_model = describe_model(options["model"]).kind in (Kind.PRETRAINED, Kind.EMBEDDER, Kind.SPARSE)
    return (evaluate_mlm if is_language_model else evaluate_classifier)(**options)


def lines(result: Values) -> Iterator[str]:
    yield from metric_lines(result)
    rows = f"{result['rows']:,} sequences of up to {result['row_length']:,} tokens"
    yield f"From {result['documents']:,} documents in {rows}; skipped {describe(result['skipped'])}"
    if found := result.get("comparison"):
        ours, theirs, unit = found["model"], found["baseline"], found["unit"]
        yield f"On the same masked positions: {ours:.3f} {_UNITS[unit]}, against the baseline's {theirs:.3f}"
        yield "The difference is {difference:+.3f}; with 95% confidence, {low:+.3f} to {high:+.3f}".format(**found)
    yield from (f"warning: {warning}" for warning in result["warnings"])
