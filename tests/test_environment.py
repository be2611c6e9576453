import os
import platform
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


_KEPT_MEGABYTES = """
import psutil
from hf_pcgmlm.utils.process import reusing_memory

def megabytes():
    return psutil.Process().memory_info().rss >> 20

start = megabytes()
with reusing_memory(True):
    block = b"x" * (100 << 20)
    del block
    print(megabytes() - start)
block = b"x" * (100 << 20)
del block
print(megabytes() - start)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is set")
@pytest.mark.parametrize(("given", "kept"), [({}, 100), ({"MALLOC_TRIM_THRESHOLD_": "4096"}, 0)])
def test_freed_memory_is_kept_only_while_training_and_not_if_the_user_has_tuned_the_allocator(given, kept):
    during, after = map(int, run_python("-c", _KEPT_MEGABYTES, env=given).split())
    assert during == pytest.approx(kept, abs=20) and after < 20
