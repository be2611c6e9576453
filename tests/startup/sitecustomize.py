"""Python runs this in each process that a test starts, because `conftest.py` puts this folder on the path.

Collecting garbage while torch and transformers are imported, and again at the exit, takes a third of a short process.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
