"""One label for each text."""

from .base import Task

TASK = Task()
