"""The simulator cannot be removed from a process, so each device runs `on_device.py` in one of its own."""

from pathlib import Path

import pytest
from helpers import ROOT, started

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", ["a100", *(pytest.param(name, marks=pytest.mark.extended) for name in ("t4", "two", "mps"))]
)
def test_the_commands_run_on_a_simulated_device(device, tmp_path):
    arguments = [HERE / "on_device.py", "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"]
    with started(HERE / "simulated_device.py", device, "pytest", *arguments, cwd=ROOT) as process:
        out, err = process.communicate(timeout=400)
    assert process.returncode == 0 and " passed" in out, out[-8000:] + err[-2000:]
