"""`pcgmlm export --format wheel`: a package that holds an exported model and its own copy of the runtime."""

import json
import keyword
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from itertools import starmap
from pathlib import Path

import pcgmlm_runtime

from ...errors import UsageError
from ...reports.cards import CARD

# The oldest release of each that works.
_REQUIREMENTS = {"numpy": "2.0", "regex": "2025.10.22", "tokenizers": "0.22"}
BACKEND_REQUIREMENTS = {"onnx": {"onnxruntime": "1.22"}, "kernels": {"numba": "0.62", "safetensors": "0.4"}}
_TAKEN_NAMES = {"numpy", "numba", "llvmlite", "onnxruntime", "regex", "safetensors", "tokenizers"}
_TAKEN_NAMES |= {"hf_pcgmlm", "pcgmlm_runtime", *sys.stdlib_module_names}
_INIT = '''"""A trained model, with all that it needs to run. `load()` opens it; model/README.md is its card."""

from pathlib import Path
from typing import Any

from .runtime.errors import UsageError
from .runtime.predictor import Predictor

__all__ = ["Predictor", "UsageError", "load"]


def load(**options: Any) -> Predictor:
    """Return the model as a `Predictor`. `options` are those of that class, such as `threads`."""
    return Predictor(Path(__file__).with_name("model"), backend="{backend}", **options)
'''
_PYPROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "{version}"
description = "A text model that was made with hf-pcgmlm"
readme = "{name}/model/{card}"
requires-python = ">=3.11"
dependencies = {requirements}

[tool.setuptools]
packages = ["{name}"]

[tool.setuptools.package-data]
{name} = ["**/*"]
"""


def package_name(given: str | None, model: object) -> str:
    """Return the name to import the package by: the given one, or else that of the model's folder."""
    name = given or re.sub(r"[^a-z0-9]+", "_", Path(str(model)).resolve().name.lower()).strip("_")
    if (
        not re.fullmatch(r"[a-zA-Z](\w*[a-zA-Z0-9])?", name, re.ASCII)
        or keyword.iskeyword(name)
        or name in _TAKEN_NAMES
    ):
        raise UsageError(f"a package cannot be called {name!r}; choose a name such as my_tagger with --name")
    return name


def check_version(version: str) -> None:
    if not re.fullmatch(r"\d+(\.\d+)*", version, re.ASCII):
        raise UsageError(f"package_version must be numbers with dots between them, such as 1.2.0; got {version!r}")


def _requirement(name: str, oldest: str) -> str:
    """Allow no release that may break what the installed one does. A wheel's copy of the runtime is never mended."""
    major, minor = map(int, metadata.version(name).split(".")[:2])
    is_dated = major > 2000
    return f"{name}>={oldest}" + ("" if is_dated else f",<{major + 1}" if major else f",<0.{minor + 1}")


def build_wheel(folder: Path, name: str, version: str, backend: str) -> tuple[str, bytes]:
    """Return the file name and the content of a wheel, which `build` makes with setuptools."""
    if not (folder / "tokenizer.json").is_file():
        raise UsageError("this model's tokenizer is written in Python, so it needs transformers; use --format onnx")
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch)
        runtime, caches = Path(pcgmlm_runtime.__file__).parent, shutil.ignore_patterns("__pycache__")
        shutil.copytree(runtime, project / name / "runtime", ignore=caches)
        shutil.copytree(folder, project / name / "model")
        (project / name / "__init__.py").write_text(_INIT.format(backend=backend))
        requirements = json.dumps(list(starmap(_requirement, (_REQUIREMENTS | BACKEND_REQUIREMENTS[backend]).items())))
        values = {"name": name, "version": version, "card": CARD, "requirements": requirements}
        (project / "pyproject.toml").write_text(_PYPROJECT.format(**values))
        command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", scratch]
        if (built := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise UsageError(f"the wheel could not be built: {(built.stdout + built.stderr).strip()[-500:]}")
        (wheel,) = (project / "dist").glob("*.whl")
        return wheel.name, wheel.read_bytes()
