"""The fine-tuning tasks, one in each module."""

from collections.abc import Sequence

from transformers import PreTrainedConfig

from pcgmlm_runtime.settings import Settings, task_of

from ..readers.labelled.examples import Example
from .base import Task
from .sequence_classification import MultiLabelClassification, Regression, SingleLabelClassification
from .token_classification import TokenClassification

_TASKS = (TokenClassification(), MultiLabelClassification(), Regression(), SingleLabelClassification())


def task_named(name: str) -> Task:
    return next(task for task in _TASKS if task.name == name)


def find_task(examples: Sequence[Example]) -> Task:
    """The first task that matches the examples. The most general task comes last."""
    return next(task for task in _TASKS if task.matches_examples(examples))


def saved_task(config: PreTrainedConfig) -> Task | None:
    """The task that a model was trained for, or None if the model is not a classifier."""
    return task_named(Settings.of(config).task).for_model(config) if task_of(config) else None
