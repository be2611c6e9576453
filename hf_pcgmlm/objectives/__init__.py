"""What a model is pretrained to do. Each objective is the `OBJECTIVE` of the module of its name."""

import importlib
from typing import TYPE_CHECKING, Any

from ..config.options import OBJECTIVES

if TYPE_CHECKING:
    from .base import Objective


def objective_named(name: str) -> "Objective":
    return importlib.import_module(f".{name}", __name__).OBJECTIVE  # late, so that `--help` needs no torch


def objective_of(model: Any) -> "Objective":
    return next(found for name in reversed(OBJECTIVES) if (found := objective_named(name)).trains(model))


def saved_objective(config: Any) -> "Objective":
    return next(found for name in reversed(OBJECTIVES) if (found := objective_named(name)).wrote(config))
