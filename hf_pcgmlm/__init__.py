"""Exact, fast masked-LM pretraining for the Hugging Face Trainer. Importing it registers its Auto classes.

`__init__.pyi` lists the public names. Each is imported when it is first used, since Trainer alone takes seconds.
"""

from pathlib import Path

import lazy_loader

from . import import_hooks

__version__ = "0.3.0"
MASKED_LM_METRIC = str(Path(__file__).parent / "objectives" / "metric.py")  # for `evaluate.load`

__getattr__, __dir__, _lazy_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["MASKED_LM_METRIC", *_lazy_names]

import_hooks.install()
