"""What a model is fine-tuned to do. Each task is the `TASK` of the module of its name."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..data.labelled import Example
    from .base import Task

# Where none is named, the last that claims the examples gets them.
NAMES = ("single_label_classification", "regression", "multi_label_classification", "token_classification")


def task_named(name: str) -> "Task":
    return importlib.import_module(f".{name}", __name__).TASK  # late, so that `--help` needs no torch


def find_task(examples: Sequence["Example"]) -> "Task":
    return next(task for name in reversed(NAMES) if (task := task_named(name)).claims(examples))
