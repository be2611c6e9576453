"""BERT's objective (Devlin et al., 2019): name the picked tokens."""

from .base import Objective

OBJECTIVE = Objective()
