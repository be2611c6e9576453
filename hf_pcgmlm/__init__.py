"""Exact, fast masked-LM pretraining for the Hugging Face Trainer. Importing it registers its Auto classes.

`__init__.pyi` lists the public names. Each is imported when it is first used, since Trainer alone takes seconds.
"""

import sys
from importlib import import_module
from pathlib import Path

import lazy_loader

from .migrations import MovedModules
from .utils.process import BRIEF_SPINNING, environment_defaults

__version__ = "0.4.0"
MASKED_LM_METRIC = str(Path(__file__).parent / "training" / "metric.py")  # for `evaluate.load`

__getattr__, __dir__, _lazy_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["MASKED_LM_METRIC", *_lazy_names]

sys.meta_path.insert(0, MovedModules())

# The command line answers `--help` and typos without torch. It registers the Auto classes when it first loads a model.
_program = sys.orig_argv[-len(sys.argv)] if sys.argv[0] == "-m" else Path(sys.argv[0]).name
if _program not in ("pcgmlm", "pcgmlm.exe", __name__):
    with environment_defaults(BRIEF_SPINNING):
        import_module(".model.architectures", __name__)
