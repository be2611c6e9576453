import os
from pathlib import Path

import pytest
import torch
from helpers import run_python


@pytest.mark.parametrize(("given", "count"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_threads_spin_briefly_unless_the_user_says_otherwise(given, count, tmp_path):
    if "GOMP_SPINCOUNT" in os.environ or not list(Path(torch.__file__).parent.glob("lib/libgomp*")):
        pytest.skip("this torch does not use GNU OpenMP, or its spin count is set")
    with (tmp_path / "err").open("w") as err:
        script = "import os, hf_pcgmlm; print(os.environ.get('GOMP_SPINCOUNT'))"
        out = run_python("-c", script, env={"OMP_DISPLAY_ENV": "verbose", **given}, stderr=err)
    assert f"GOMP_SPINCOUNT = '{count}'" in (tmp_path / "err").read_text() and out == f"{given.get('GOMP_SPINCOUNT')}\n"
