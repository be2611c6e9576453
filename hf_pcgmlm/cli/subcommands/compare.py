from collections.abc import Iterator

from ...config.comparison import CompareOptions
from ...config.options import FINETUNE_OPTIONS, Values
from ...reports.comparison import Comparison, terminal_lines
from ..parser import Options, Parser

_FLAGS = {
    "train_file": "Labelled data, as finetune takes it.",
    "validation_file": "The validation set. By default, 5% of the training examples.",
    "test_file": "Report the scores on this set. The validation set then only makes choices.",
    "seeds": None,
    "no_control": "Leave out the control: the first model's architecture and tokenizer, with fresh weights.",
    "learning_rate": None,
    "train_samples": None,
    "num_train_epochs": "By default it follows the data and the model.",
    "metric_for_best_model": "What the models are ranked by. By default entity F1, macro F1 or Pearson's correlation.",
    "output_dir": None,
    "overwrite_output_dir": None,
}
_EXAMPLES = (
    "ckpt google/bert_uncased_L-2_H-128_A-2 --train_file train.conll --validation_file dev.conll",
    "ckpt other --train_file train.csv --test_file test.csv --learning_rate default 1e-4 1e-3",
    "ckpt other --train_file train.csv --train_samples 100 1000 all --max_steps 300",
)


def configure(parser: Parser) -> None:
    parser.add_argument("models", nargs="+", help="Directories, or names on the Hub. Differences are from the first.")
    parser.add_options(CompareOptions, *FINETUNE_OPTIONS)
    parser.add_trainer_flags()
    parser.shorten_help(_FLAGS, _EXAMPLES)


def run(options: Options) -> Values:
    from ...commands.compare.command import compare

    return compare(**options)


def lines(result: Comparison) -> Iterator[str]:
    return terminal_lines(result)
