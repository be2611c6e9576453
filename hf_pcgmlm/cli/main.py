"""`pcgmlm COMMAND`. Results go to stdout, all else to stderr; a `UsageError` is one line and exit status 2."""

import argparse
import atexit
import errno
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

from .. import __version__
from ..config.options import Values
from ..errors import UsageError
from ..utils.display import json_text, printable
from ..utils.environment import BRIEF_SPINNING, ONEDNN_CACHES, environment_defaults
from .output import next_command
from .parser import Options, Parser
from .paths import check_paths

COMMANDS = {
    "train": "pretrain on text; without arguments, a small model on built-in English",
    "prepare": "train the tokenizer, tokenize and pack text, for `train` on another machine",
    "fill": "the likeliest tokens for each mask in a text",
    "tokenizer": "train or inspect a tokenizer on some text",
    "mask": "show what the collator does to a text or a file",
    "eval": "loss, perplexity and accuracy on fixed masks; or a classifier's scores",
    "score": "pseudo-log-likelihood of a text, or of each document in a file",
    "finetune": "train a sequence or token classifier",
    "distill": "teach a small model from a large one, on unlabelled text",
    "compare": "fine-tune several models on one task, and say which is better",
    "predict": "a classifier's label or entities for each record of a file",
    "export": "write a directory that opens without this package, an ONNX model or a wheel",
}

# Any write can meet these, and they are never a bug of ours.
_SYSTEM_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENAMETOOLONG)


def command_parser(name: str) -> Parser:
    parser = Parser(prog=f"pcgmlm {name}", description=COMMANDS[name])
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    importlib.import_module(f".subcommands.{name}", __package__).configure(parser)  # its `run` makes the slow imports
    return parser


def _run(argv: list[str]) -> None:
    listing = "commands:\n" + "\n".join(f"  {name:<11}{text}" for name, text in COMMANDS.items())
    top = Parser(prog="pcgmlm", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    top.add_argument("--version", action="version", version=__version__)
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `pcgmlm COMMAND --help`")
    name = top.parse_args(argv[:1] or ["--help"]).command
    parser = command_parser(name)
    options = parser.parse(argv[1:])
    check_paths(options)
    options = parser.convert_trainer_flags(options)
    command, as_json = importlib.import_module(f".subcommands.{name}", __package__), options.pop("json")
    if "files" in options:
        options["files"] = list(map(Path, options["files"]))  # the library takes strings in a list for texts
    result = _run_with_torch(command, options) if getattr(command, "NEEDS_TORCH", True) else command.run(options)
    _print(command, result, as_json)


def _run_with_torch(command: ModuleType, options: Options) -> Values:
    from transformers.utils import logging

    from ..commands.common.objects import as_source
    from ..training.distributed import destroy_process_group

    logging.disable_progress_bar()  # of loading and writing weights
    with redirect_stdout(sys.stderr):  # Trainer logs with `print`
        models = {name: as_source(options[name]) for name in options.keys() & {"model", "model_name_or_path"}}
        result = command.run(options | models)
    destroy_process_group()
    return result


def _print(command: ModuleType, result: Values, as_json: bool) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        json_lines = getattr(command, "json_lines", lambda result: [json_text(result)])
        for line in (json_lines if as_json else command.lines)(result):  # `predict` computes them as they are printed
            print(line)
        sys.stdout.flush()
        if "pipeline" in result:
            print(f"Next, try: {next_command(result['output_dir'], result['pipeline'])}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours: at its exit, save the second that collecting torch's objects takes
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a result is not lost to an ASCII terminal
    try:
        with environment_defaults(BRIEF_SPINNING | ONEDNN_CACHES):
            _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, OSError) as error:
        if os.environ.get("PCGMLM_DEBUG") or not (isinstance(error, UsageError) or error.errno in _SYSTEM_REFUSALS):
            raise
        print(f"pcgmlm: error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
        return 2
    return 0
