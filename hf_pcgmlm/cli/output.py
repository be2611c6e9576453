"""Pieces of output, and of input, that several commands share."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..display import number, printable

_FILE_ENDINGS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".conll", ".conllu", ".gz", ".zst", ".zip")


def names_files(argument: str) -> bool:
    """Is this TEXT argument a path? One that only looks like a path counts, so that a typo is not taken for text."""
    if os.path.exists(argument):
        return True
    if not argument or any(map(str.isspace, argument)):
        return False
    is_glob = glob.has_magic(argument) and os.sep in argument
    return is_glob or argument.startswith(("./", "../", "/", "~/")) or Path(argument).suffix.lower() in _FILE_ENDINGS


def metric_lines(result: dict[str, Any], leave_out: tuple[str, ...] = ()) -> Iterator[str]:
    for name, value in result.items():
        if name.startswith("eval_") and name not in leave_out and not name.endswith(("runtime", "per_second", "_time")):
            yield f"{name.removeprefix('eval_').replace('_', ' '):<24}{number(value)}"


def saved_lines(result: dict[str, Any]) -> list[str]:
    return (
        [f"Saved the model, its tokenizer and its card in {printable(result['output_dir'])}"]
        if "output_dir" in result
        else []
    )
