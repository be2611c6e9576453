import time

from ...config.options import DISTILL_OPTIONS, NOT_FOR_DISTILL, Values, field_names
from ...reports.distillation import terminal_lines
from ..output import closing_lines
from ..parser import Options, Parser

_FLAGS = {
    "unlabelled_file": None,
    "unlabelled_column": None,
    "budget": None,
    "train_file": "Labelled examples to learn beside the teacher's, as finetune takes them.",
    "validation_file": "Labelled examples to score both models on. They are never learnt.",
    "test_file": "A second such set.",
    "student": None,
    "size": None,
    "output_dir": "Where the student, its tokenizer and its card go. By default distilled.",
    "seed": "By default 42.",
}
_EXAMPLES = (
    "dslim/bert-base-NER --unlabelled_file news.txt --budget 1h",
    "finetuned --unlabelled_file corpus.jsonl --train_file train.conll --validation_file dev.conll",
)


def configure(parser: Parser) -> None:
    parser.set_defaults(started=time.monotonic())  # the slow imports count against the budget
    parser.add_argument("teacher", help="A fine-tuned model or a sentence embedder: a directory, or a name on the Hub.")
    parser.add_options_file()
    parser.add_options(*DISTILL_OPTIONS, only=set(field_names(*DISTILL_OPTIONS)).difference(NOT_FOR_DISTILL))
    parser.add_trainer_flags()
    parser.shorten_help(_FLAGS, _EXAMPLES)


def run(options: Options) -> Values:
    from ...commands.distill.command import run_distillation

    teacher, started = options.pop("teacher"), options.pop("started")
    return run_distillation(teacher, options, started)


def lines(result: Values) -> list[str]:
    return [*terminal_lines(result), *closing_lines(result)]
