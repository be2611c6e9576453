"""Running checks, each in a process of its own, so that one that dies or hangs is one failed row."""

import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch

Check = Callable[[torch.device, Path], str]  # gets the device and an empty folder, and returns a line or raises
Row = tuple[str, str, str]  # a check's name, `ok`, `FAILED` or `repeated`, and its report


def _work(check: Check, device: torch.device, folder: Path, start_method: str) -> None:
    multiprocessing.set_start_method(start_method, force=True)  # a data loader would inherit this process's
    torch.set_num_threads(2 if device.type == "cuda" else 1)
    with redirect_stdout(sys.stderr):
        try:
            outcome = "ok", check(device, folder)
        except Exception as error:
            traceback.print_exc()
            outcome = "FAILED", " ".join(f"{type(error).__name__}: {error}".split())[:500]
    (folder / "outcome.json").write_text(json.dumps(outcome))


def run_checks(checks: Mapping[str, Check], device: torch.device, at_once: int, seconds: float) -> Iterator[Row]:
    """Yield each check's row when it ends. A check whose process dies gets one more try, and all end in `seconds`."""
    context = multiprocessing.get_context("spawn" if device.type == "cuda" else "forkserver")  # CUDA survives no fork
    context.set_forkserver_preload([f"{__package__}.parts"])
    pending, running, repeated, ends_at = list(checks), {}, set(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root:
        try:
            while (pending or running) and time.monotonic() < ends_at:
                while pending and len(running) < at_once:
                    name, folder = pending.pop(0), Path(tempfile.mkdtemp(dir=root))
                    arguments = checks[name], device, folder, multiprocessing.get_all_start_methods()[0]
                    (process := context.Process(target=_work, args=arguments)).start()
                    print(f"{name}: started as process {process.pid}", file=sys.stderr, flush=True)
                    running[process.sentinel] = name, process, folder / "outcome.json"
                wait(list(running), min(1.0, ends_at - time.monotonic()))  # a child of a dead process may hold this
                for ended in [key for key, (_, process, _) in running.items() if not process.is_alive()]:
                    name, process, outcome = running.pop(ended)
                    if outcome.exists():
                        yield name, *json.loads(outcome.read_text())
                        continue
                    yield name, "FAILED" if name in repeated else "repeated", f"its process died ({process.exitcode})"
                    pending += [name] * (name not in repeated)
                    repeated.add(name)
        finally:
            for _, process, _ in running.values():
                for each in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                    each.kill()
                process.kill()
                process.join()
    for name in [*(name for name, _, _ in running.values()), *pending]:
        yield name, "FAILED", f"not finished in the part's {seconds:.0f} s"
