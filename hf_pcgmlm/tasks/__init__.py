"""What a model is fine-tuned to do. Each task is the `TASK` of the module of its name."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..config.options import TASKS

if TYPE_CHECKING:
    from ..data.labelled import Example
    from .base import Task


def task_named(name: str) -> "Task":
    return importlib.import_module(f".{name}", __name__).TASK  # late, so that `--help` needs no torch


def find_task(examples: Sequence["Example"]) -> "Task":
    return next(task for name in reversed(TASKS) if (task := task_named(name)).claims(examples))


def saved_task(config: Any) -> "Task | None":
    """None for a model that is not a classifier."""
    return next((task for name in reversed(TASKS) if (task := task_named(name)).wrote(config)), None)
