from ...config.defaults import FEW_EXAMPLES
from ...config.options import FINETUNE_OPTIONS, Values
from ...reports.summary import chosen_step, labelled_lines, plan_lines
from ...utils.display import printable
from ..output import closing_lines, metric_lines, option_lines
from ..parser import Options, Parser

_FLAGS = {
    "train_file": "Labelled CSV, JSON, Parquet, CoNLL or fastText files, or an annotation tool's export.",
    "validation_file": "The validation set. By default, 5% of the training examples.",
    "test_file": None,
    "text_column": "The column that holds the text. Found where only one fits.",
    "text_pair_column": None,
    "label_column": None,
    "problem_type": None,
    "max_seq_length": None,
    "truncate": None,
    "output_dir": "Where the model, its tokenizer and its card go. By default finetuned.",
    "num_train_epochs": "By default it follows the data and the model. The best step is saved.",
    "per_device_train_batch_size": "Examples per step. By default 32, or fewer of long texts.",
    "learning_rate": "By default it follows the model's width, depth and origin.",
    "dropout": None,
    "dry_run": "Show what was understood of the data, and stop.",
    "seed": "By default 42.",
    "resume_from_checkpoint": "true continues the run in output_dir, and needs no other flag.",
}
_EXAMPLES = (
    "ckpt --train_file reviews.csv",
    "ckpt --train_file train.conllu --validation_file dev.conllu",
    "ckpt --train_file pairs.jsonl --text_column premise --text_pair_column hypothesis",
)


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_options_file()
    parser.add_options(*FINETUNE_OPTIONS)
    parser.add_trainer_flags()
    parser.shorten_help(_FLAGS, _EXAMPLES)


def run(options: Options) -> Values:
    from ...commands.finetune.command import finetune

    return finetune(**options)


def lines(result: Values) -> list[str]:
    if "options" in result:  # a dry run
        facts = [*labelled_lines(result), *plan_lines(result["plan"])]
        return [*option_lines(result), *map(printable, facts)]
    warnings = [printable(f"warning: {warning}") for warning in result.get("learning_warnings", [])]
    chosen = [f"The saved model is from {chosen_step(result)}"] if "chosen_step" in result else []
    if 0 < result["validation_examples"] < FEW_EXAMPLES and not result["test_examples"]:
        chosen.append("So few examples give only a rough score; a larger --validation_file gives a better one")
    return [*metric_lines(result), *warnings, *chosen, *closing_lines(result)]
