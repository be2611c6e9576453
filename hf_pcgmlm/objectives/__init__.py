"""The pretraining objectives. Each is the `OBJECTIVE` of the module of its name."""

from transformers import PreTrainedConfig, PreTrainedModel

from . import electra, mlm, t5
from .base import Objective

_OBJECTIVES = (t5.OBJECTIVE, electra.OBJECTIVE, mlm.OBJECTIVE)


def objective_named(name: str) -> Objective:
    return {objective.name: objective for objective in _OBJECTIVES}[name]


def objective_of(model: PreTrainedModel) -> Objective:
    return next((objective for objective in _OBJECTIVES if objective.trains(model)), mlm.OBJECTIVE)


def saved_objective(config: PreTrainedConfig) -> Objective:
    return next((objective for objective in _OBJECTIVES if objective.wrote(config)), mlm.OBJECTIVE)
