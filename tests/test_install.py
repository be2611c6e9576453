import re
import shutil

import pytest
from helpers import ROOT, run_python

import hf_pcgmlm


@pytest.mark.slow
def test_it_masks_where_no_compiled_code_can_be_cached(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    for name in ("hf_pcgmlm", "pcgmlm_runtime"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(tmp_path.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    (tmp_path / "cache").touch()
    script = "import hf_pcgmlm as p; print(p.__file__, p.mlm_mask([5], [0], 4, 9, 1, p.PCG32(0))[1])"
    out = run_python("-c", script, cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""})
    assert str(tmp_path) in out and out.endswith("[5]\n") and not list(tmp_path.rglob("*.nbi"))


def test_every_public_name_resolves_and_the_model_owes_nothing_to_transformers_models():
    assert all(getattr(hf_pcgmlm, name) for name in hf_pcgmlm.__all__)
    sources = (ROOT / "hf_pcgmlm").rglob("*.py")
    assert not [path for path in sources if re.search(r"\btransformers\.models", path.read_text())]
