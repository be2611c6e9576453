"""The working tree and the last release side by side, each in processes of its own."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RELEASE = "318952e"  # version 0.4.0
# What `--budget 10m` and `--budget 30m` choose on two cores, in both versions.
PRESET = {"model_type": "modernbert", "size": "tiny", "num_layers": 4, "vocab_size": 8000, "learning_rate": 6e-3}
PRESET |= {"optim": "muon", "weight_decay": 0.1, "warmup_steps": 0.03, "decay_share": 0.6, "dropout": 0.0}
PRESET |= {"mlm_probability": 0.3, "eval_mlm_probability": 0.15, "per_device_train_batch_size": 32}
PRESET |= {"eval_strategy": "no", "save_strategy": "no", "overwrite_output_dir": True, "use_cpu": True}


@contextmanager
def version(commit: str | None, threads: int) -> Iterator[dict[str, Any]]:
    """Yield the keywords with which `subprocess` runs that commit's code. None stands for the working tree."""
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = subprocess.check_output(["git", "archive", commit, "hf_pcgmlm"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        counts = dict.fromkeys(["OMP_NUM_THREADS", "RAYON_NUM_THREADS"], str(threads))
        env = {**os.environ, **counts, "PYTHONPATH": folder if commit else str(ROOT), "ORT_DISABLE_TELEMETRY": "1"}
        yield {"env": env, "cwd": folder, "text": True}


@contextmanager
def worker(commit: str | None, threads: int) -> Iterator[Callable[..., Any]]:
    """Yield a function that calls one of worker.py's, by its name, in a process that stays alive between calls."""
    command, pipes = (
        [sys.executable, ROOT / "benchmarks" / "worker.py"],
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    with version(commit, threads) as keywords, subprocess.Popen(command, **keywords, **pipes) as process:

        def call(name: str, **options: object) -> Any:
            print(json.dumps([name, options], default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call
