import os
import signal
import sys
import time
import zipfile

import pytest
import torch
from helpers import ROOT, run_python

from benchmarks.gpu.workers import run_checks


def passes(device, folder):
    return "fine"


def raises(device, folder):
    raise ValueError("wrong")


def dies(device, folder):
    os.kill(os.getpid(), signal.SIGKILL)


def dies_once(device, folder):
    if not (mark := folder.with_name("mark")).exists():
        mark.touch()
        dies(device, folder)
    return "fine"


def hangs(device, folder):
    time.sleep(600)


@pytest.mark.slow
def test_a_check_that_fails_dies_or_hangs_is_one_row():
    cpu = torch.device("cpu")
    rows = list(run_checks({check.__name__: check for check in (dies, raises, dies_once, passes)}, cpu, 1, 300))
    rows += run_checks({"hangs": hangs}, cpu, 1, 1)
    assert [f"{name} {result}" for name, result, _ in rows] == [
        *("dies repeated", "raises FAILED", "dies_once repeated", "passes ok"),
        *("dies FAILED", "dies_once ok", "hangs FAILED"),
    ]
    assert rows[1][2] == "ValueError: wrong" and "-9" in rows[0][2]


def test_missing_packages_are_named_and_taken_from_a_folder_of_wheels(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\ndependencies = ["pytest>=1", "first-one[more]>=2"]')
    for name, needs in {
        "first_one": 'second.one; extra == "more"',
        "second_one": "pytest",
        "unneeded": "pytest",
    }.items():
        with zipfile.ZipFile(tmp_path / f"{name}-2.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-2.0.dist-info/METADATA", f"Name: {name}\nVersion: 2.0\nRequires-Dist: {needs}\n")
    script = f"""
from pathlib import Path
from benchmarks.gpu import packages
packages.ROOT = here = Path({str(tmp_path)!r})
print(packages.missing_packages())
packages.add_wheels(here, here / "unpacked")
import second_one
print(packages.missing_packages())
"""
    assert run_python("-c", script, cwd=ROOT).splitlines() == ["['first-one[more]>=2']", "[]"]
    assert not (tmp_path / "unpacked" / "unneeded.py").exists() and "second_one" not in sys.modules
