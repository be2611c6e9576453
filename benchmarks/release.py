"""Pretraining runs with today's code or an earlier commit's, each in a process that stays alive between runs.

As a script, this is that process: it reads a run's options from each line, and writes its result.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
RELEASE = "fd1f40c"  # version 0.3.0
# What `--budget 10m` and `--budget 30m` choose on two cores, in both versions.
PRESET = {"model_type": "modernbert", "size": "tiny", "num_layers": 4, "vocab_size": 8000, "learning_rate": 6e-3}
PRESET |= {"optim": "muon", "weight_decay": 0.1, "warmup_steps": 0.03, "decay_share": 0.6, "dropout": 0.0}
PRESET |= {"mlm_probability": 0.3, "eval_mlm_probability": 0.15, "per_device_train_batch_size": 32}
PRESET |= {"eval_strategy": "no", "save_strategy": "no", "overwrite_output_dir": True, "use_cpu": True}


@contextmanager
def pretrainer(commit: str | None, threads: int) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yield a function that runs `pretrain` with `PRESET` and more options. None stands for the working tree."""
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = subprocess.check_output(["git", "archive", commit, "hf_pcgmlm"], cwd=ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        environment = {**os.environ, "PYTHONPATH": folder if commit else str(ROOT), "OMP_NUM_THREADS": str(threads)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__], env=environment, **pipes) as process:

            def run(**options: object) -> dict[str, Any]:
                print(json.dumps(PRESET | {"output_dir": f"{folder}/model"} | options, default=str), file=process.stdin)
                process.stdin.flush()
                return json.loads(process.stdout.readline())

            yield run


if __name__ == "__main__":
    import hf_pcgmlm

    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            result = hf_pcgmlm.pretrain(**json.loads(line))
        print(json.dumps(result, default=str), flush=True)
