"""How close to its budget a run ends when another process takes a core, and whether its final flags repeat it."""

import shlex
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .common import Table, budgeted_run

_BUSY_LOOP = "import sys, time\ntime.sleep(float(sys.argv[1]))\nwhile True: pass"


@contextmanager
def busy_process(after_seconds: float) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", _BUSY_LOOP, str(after_seconds)]) as process:
        try:
            yield
        finally:
            process.kill()


def repeats(command: str, folder: str) -> bool:
    flags = [*shlex.split(command)[1:], "--output_dir", f"{folder}/again"]
    subprocess.run([sys.executable, "-m", "hf_pcgmlm", *flags], check=True, stdout=sys.stderr)
    first, second = (Path(folder, name, "model.safetensors").read_bytes() for name in ("model", "again"))
    return first == second


def run(options: Namespace) -> Table:
    yield ["budget", "took", "miss", "steps", "its flags repeat it"]
    for minutes in options.minutes:
        with tempfile.TemporaryDirectory() as folder:
            with busy_process(after_seconds=minutes * 60 / 4):
                result, seconds = budgeted_run(options.data, minutes, folder)
            yield [
                f"{minutes:g} min",
                f"{seconds:,.0f} s",
                f"{seconds / (60 * minutes) - 1:+.1%}",
                f"{result['plan']['steps']:,}",
                "bit for bit" if repeats(result["command"], folder) else "NO",
            ]
