"""The rules of docs/architecture.md."""

import ast
import re
import sys

from helpers import ROOT

import hf_pcgmlm

PACKAGE = ROOT / "hf_pcgmlm"
SOURCES = sorted(PACKAGE.rglob("*.py"))
LEVELS = ["cli", "commands", "calls", "pretraining finetuning", "training", "reports", "tasks", "data", "readers"]
LEVELS += ["model", "options", "masking", "utils"]


def own_imports(path):
    """Yield each name that a module imports from the package, as the parts of its full name."""
    folder = path.relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = [*folder[: len(folder) - node.level + 1], *filter(None, (node.module or "").split("."))]
            yield from ([*module, each.name] for each in node.names)


def test_imports_run_one_way_down_the_folders():
    depth = {folder: level for level, folders in enumerate(LEVELS) for folder in folders.split()}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(depth) - {"calls"}
    for path in PACKAGE.glob("*/**/*.py"):
        here = path.relative_to(PACKAGE).parts[0]
        for there, *_ in own_imports(path):
            assert there == here or depth.get(there, len(LEVELS)) > depth[here], f"{path} imports {there}"


def test_a_command_imports_nothing_of_another_but_its_public_function():
    borrowed = {
        name[-1]
        for path in (PACKAGE / "commands").rglob("*.py")
        for name in own_imports(path)
        if name[0] == "commands" and name[1] != path.relative_to(PACKAGE).with_suffix("").parts[1]
    }
    assert borrowed and borrowed <= set(hf_pcgmlm.__all__)


def test_the_runtime_imports_nothing_heavy():
    imported = set()
    for path in (ROOT / "pcgmlm_runtime").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {each.name.split(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    light = {"numpy", "tokenizers", "regex", "safetensors", "huggingface_hub", "onnxruntime", "numba", "llvmlite"}
    assert imported - sys.stdlib_module_names <= light


def files_with(pattern):
    return [path.relative_to(PACKAGE).as_posix() for path in SOURCES if re.search(pattern, path.read_text())]


def test_only_the_migrations_know_a_release():
    names_one = r"\b([Rr]elease|[Vv]ersion) 0\.\d|\b[Ff]ormat[ _][1-3]\b|(older|earlier)[ _]release(?!s ignore)"
    assert files_with(names_one + r"|(record|pcgmlm)_format [<>=!]=? \d") == ["migrations.py"]


def test_few_files_ask_who_set_an_option():
    assert 0 < len(files_with(r"\.(was_given|is_chosen|as_given|flags|explain)\(|\.origins\b")) <= 10
