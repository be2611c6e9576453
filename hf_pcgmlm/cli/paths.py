"""The paths among a command's arguments, checked before anything slow is imported."""

from pathlib import Path

from pcgmlm_runtime.files import check_source

from ..utils.paths import STANDARD_INPUT, as_list, looks_like_path, matches
from .parser import Options

_FILE_OPTIONS = ("train_file", "validation_file", "test_file", "unlabelled_file", "files")
_MODEL_OPTIONS = ("model", "tokenizer", "model_name_or_path", "tokenizer_name", "baseline", "teacher", "student")


def texts_and_files(arguments: list[str]) -> list[str | Path]:
    """As the library takes them: a file as a `Path`."""
    for name in as_list([argument for argument in arguments if looks_like_path(argument)]):
        matches(name)
    return [Path(argument) if looks_like_path(argument) else argument for argument in arguments]


def check_paths(options: Options) -> None:
    for name in as_list([name for option in _FILE_OPTIONS for name in options.get(option, ())]):
        if options.get("files") != [STANDARD_INPUT]:
            matches(name)
    if isinstance(options.get("text"), list):
        texts_and_files(options["text"])
    for source in filter(None, map(options.get, _MODEL_OPTIONS)):
        check_source(source)
