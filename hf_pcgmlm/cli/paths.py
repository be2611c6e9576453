"""The paths among a command's arguments, checked before anything slow is imported."""

import glob
import os
from pathlib import Path

from ..utils.paths import as_list, check_source, matches
from .parser import Options

_FILE_OPTIONS = ("train_file", "validation_file", "test_file", "files")
_MODEL_OPTIONS = ("model", "tokenizer", "model_name_or_path", "tokenizer_name", "baseline")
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


def check_paths(options: Options) -> None:
    for name in as_list([name for option in _FILE_OPTIONS for name in options.get(option, ())]):
        matches(name)
    if isinstance(options.get("text"), list):
        texts_and_files(options["text"])
    for source in filter(None, map(options.get, _MODEL_OPTIONS)):
        check_source(source)
