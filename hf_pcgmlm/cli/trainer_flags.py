"""The flags of `TrainingArguments`. Importing it takes seconds, so its names are first read from its source."""

import ast
import importlib.util
from functools import cache
from pathlib import Path


@cache
def trainer_flags() -> dict[str, str]:
    """Each field's name, and its type as written."""
    package = importlib.util.find_spec("transformers")
    assert package is not None and package.origin is not None
    module = ast.parse(Path(package.origin).with_name("training_args.py").read_bytes())
    body = next(
        node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == "TrainingArguments"
    )
    fields = ((ast.unparse(n.target), ast.unparse(n.annotation)) for n in body if isinstance(n, ast.AnnAssign))
    return {name: kind for name, kind in fields if not name.startswith("_")}
