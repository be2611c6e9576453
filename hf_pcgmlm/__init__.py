"""Exact, fast masked-LM pretraining for the Hugging Face Trainer. Importing it registers its Auto classes.

`__init__.pyi` lists the public names. Each is imported when it is first used, since Trainer alone takes seconds.
"""

import importlib
import sys
from pathlib import Path

import lazy_loader

__version__ = "0.2.0"
MASKED_LM_METRIC = str(Path(__file__).parent / "objectives" / "metric.py")  # for `evaluate.load`

__getattr__, __dir__, _lazy_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = ["MASKED_LM_METRIC", *_lazy_names]


def _is_the_command() -> bool:
    """Is this process `pcgmlm` or `python -m hf_pcgmlm`? That registers later, so that `--help` needs no torch."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module
        return sys.orig_argv[-len(sys.argv)] == __name__
    return any(Path(script).name in ("pcgmlm", "pcgmlm.exe") for script in sys.argv[:1])


if not _is_the_command():
    importlib.import_module(".model.architectures", __name__)
