"""What importing the package and masking a first batch add to a script that has imported `Trainer`."""

import subprocess
import sys
from argparse import Namespace
from statistics import median

from .common import BERT, Table

SCRIPT = f"""
import time
from transformers import AutoTokenizer
start = time.perf_counter()
from transformers import Trainer
own = time.perf_counter() - start
tok = AutoTokenizer.from_pretrained({BERT!r})
start = time.perf_counter()
from hf_pcgmlm import PCGMLMCollator
PCGMLMCollator(tok)([tok("A first batch.")])
print(own, time.perf_counter() - start)
"""


def run(options: Namespace) -> Table:
    yield ["importing `Trainer`, s", "our import and first batch, s"]
    outputs = [subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() for _ in range(4)]
    yield [
        f"{median(map(float, column)):.2f}" for column in zip(*outputs[1:], strict=True)
    ]  # the first run may compile
