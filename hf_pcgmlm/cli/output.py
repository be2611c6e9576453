"""Pieces of output, and of input, that several commands share."""

import glob
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..utils.display import duration, number, printable
from ..utils.paths import as_list, matches

_FILE_ENDINGS = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".conll", ".conllu", ".gz", ".zst", ".zip")


def _names_files(argument: str) -> bool:
    """Is this TEXT argument a path? One that only looks like a path counts, so that a typo is not taken for text."""
    if os.path.exists(argument):
        return True
    if not argument or any(map(str.isspace, argument)):
        return False
    is_glob = glob.has_magic(argument) and os.sep in argument
    return is_glob or argument.startswith(("./", "../", "/", "~/")) or Path(argument).suffix.lower() in _FILE_ENDINGS


def texts_and_files(arguments: list[str]) -> list[str | Path]:
    """As the library takes them: a file as a `Path`."""
    for name in as_list([argument for argument in arguments if _names_files(argument)]):
        matches(name)
    return [Path(argument) if _names_files(argument) else argument for argument in arguments]


def metric_lines(result: dict[str, Any], leave_out: tuple[str, ...] = ()) -> Iterator[str]:
    shown = [name for name in result if name.startswith("eval_") or (name.startswith("test_") and name != "test_file")]
    for name in sorted(shown, key=lambda name: (name[0], "_entity_" not in name)):
        if name not in leave_out and not name.endswith(("runtime", "per_second", "_time")):
            yield f"{name.removeprefix('eval_').replace('_', ' '):<24}{number(result[name])}"
    if table := result.get("by_label"):
        yield f"{'':<24}{'precision':>10}{'recall':>10}{'f1':>10}{'support':>10}"
        yield from (
            f"{printable(name):<24}" + "".join(f"{number(x):>10}" for x in row.values()) for name, row in table.items()
        )


def closing_lines(result: dict[str, Any]) -> list[str]:
    if "output_dir" not in result:
        return []
    without_us = "; it opens with this package, and after --save_as stock or `pcgmlm export` without"
    return [
        f"Trained for {duration(result['train_runtime'])}, at {result['train_tokens_per_second']:,.0f} tokens a second",
        f"Saved the model, its tokenizer and its card in {printable(result['output_dir'])}"
        + without_us * result["needs_us"],
    ]


def next_command(folder: str, pipeline: str) -> str:
    words = {
        "fill-mask": ["fill", folder, "This is a [MASK] of text."],
        "feature-extraction": ["finetune", folder, "--train_file", "LABELLED_FILE"],
        "text-generation": ["eval", folder, "TEXT_FILE"],
    }.get(pipeline, ["predict", folder, "TEXT_FILE"])
    return printable(f"pcgmlm {shlex.join(words)}")
