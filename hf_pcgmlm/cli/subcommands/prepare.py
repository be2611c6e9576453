import shlex
from collections.abc import Iterator

from ...config.options import PREPARE_OPTIONS, PRETRAIN_OPTIONS, Values
from ...reports.summary import corpus_lines
from ...utils.display import printable
from ..parser import Options, Parser


def configure(parser: Parser) -> None:
    parser.add_argument("--output_dir", "--output-dir", required=True, help="The folder to write; new or empty.")
    parser.add_argument("--budget", help="Choose the tokenizer that `train --budget` would choose on this machine.")
    parser.add_options(*PRETRAIN_OPTIONS, only=PREPARE_OPTIONS)


def run(options: Options) -> Values:
    from ...commands.prepare import prepare

    return prepare(**options)


def lines(result: Values) -> Iterator[str]:
    yield from map(printable, corpus_lines(result))
    yield printable(f"Train on it with: pcgmlm train --train_file {shlex.quote(result['output_dir'])}")
