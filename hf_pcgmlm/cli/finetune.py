from typing import Any

from transformers import TrainingArguments

from ..training.finetune import FINETUNE_SETTINGS, finetune
from .flags import Parser
from .output import metric_lines, saved_lines


def configure(parser: Parser) -> None:
    parser.add_argument("model", help="A directory, or a name on the Hub.")
    parser.add_settings_file()
    parser.add_settings(*FINETUNE_SETTINGS, TrainingArguments)


def run(options: dict[str, Any]) -> dict[str, Any]:
    return finetune(**options)


def lines(result: dict[str, Any]) -> list[str]:
    return [*metric_lines(result), *saved_lines(result)]
