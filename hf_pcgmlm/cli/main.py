"""`pcgmlm COMMAND`. Results go to stdout, all else to stderr; a `UsageError` is one line and exit status 2."""

import argparse
import atexit
import errno
import gc
import importlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .. import __version__
from ..errors import UsageError
from ..options.base import Values, check_choice
from ..utils.display import describe, json_text, printable
from ..utils.paths import STANDARD_INPUT, as_list
from ..utils.process import BRIEF_SPINNING, ONEDNN_CACHES, environment_defaults
from . import flags, output
from .output import next_command
from .parser import Given, Parser, check_paths, texts_and_files


class Command(NamedTuple):
    description: str
    add_flags: Callable[[Parser], None]
    module: str  # in `commands`. It is imported only once the flags are checked, since that takes seconds
    call: Callable[[ModuleType, Given], Values]
    lines: Callable[[Any], Iterable[str]]
    json_lines: Callable[[Values], Iterable[str]] = lambda result: [json_text(result)]
    needs_torch: bool = True


def _public(function: str) -> Callable[[ModuleType, Given], Values]:
    return lambda module, options: getattr(module, function)(**options)


def _fill(module: ModuleType, options: Given) -> Values:
    return {"text": options["text"], "masks": module.fill_with_saved_model(**options)}


def _mask(module: ModuleType, options: Given) -> Values:
    texts, color = texts_and_files(options.pop("text")), options.pop("color")
    check_choice("color", color, ("auto", "always", "never"))
    on_terminal = sys.__stdout__ is not None and sys.__stdout__.isatty() and not os.environ.get("NO_COLOR")
    is_coloured = color == "always" or (color == "auto" and on_terminal)
    return {**module.preview_masks(texts=texts, **options), "color": is_coloured}


def _score(module: ModuleType, options: Given) -> Values:
    if options.pop("pairs"):
        return module.score_pairs(files=list(map(Path, options.pop("text"))), **options)
    texts = texts_and_files(options.pop("text"))
    scores, skipped = module.score_texts(texts=texts, **options)
    for file, counts in skipped.items():
        print(printable(f"{file}: skipped {describe(counts)}"), file=sys.stderr)
    return {"scores": scores}


def _predict(module: ModuleType, options: Given) -> Values:
    if as_list(options["files"]) == [STANDARD_INPUT] and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # the program at the other end may wait for each answer
    return {"predictions": module.stream_predictions(**options)}


def _export(module: ModuleType, options: Given) -> Values:
    result = module.export(**options)
    return {"architecture": result, "directory": options["directory"]} if isinstance(result, str) else result


COMMANDS = {
    "train": Command(
        "pretrain on text; without arguments, a small model on built-in English",
        flags.train,
        "pretrain",
        _public("pretrain"),
        output.train,
    ),
    "prepare": Command(
        "train the tokenizer, tokenize and pack text, for `train` on another machine",
        flags.prepare,
        "prepare",
        _public("prepare"),
        output.prepare,
    ),
    "fill": Command("the likeliest tokens for each mask in a text", flags.fill, "fill", _fill, output.fill),
    "tokenizer": Command(
        "train or inspect a tokenizer on some text",
        flags.tokenizer,
        "tokenizer",
        _public("inspect_tokenizer"),
        output.tokenizer,
    ),
    "mask": Command("show what the collator does to a text or a file", flags.mask, "mask", _mask, output.mask),
    "eval": Command(
        "loss, perplexity and accuracy on fixed masks; or a classifier's scores",
        flags.evaluate,
        "evaluate",
        _public("evaluate_saved_model"),
        output.evaluate,
    ),
    "score": Command(
        "pseudo-log-likelihood of a text, or of each document in a file", flags.score, "fill", _score, output.score
    ),
    "finetune": Command(
        "train a sequence or token classifier", flags.finetune, "finetune", _public("finetune"), output.finetune
    ),
    "distill": Command(
        "teach a small model from a large one, on unlabelled text",
        flags.distill,
        "distill.command",
        _public("distill"),
        output.distill,
    ),
    "compare": Command(
        "fine-tune several models on one task, and say which is better",
        flags.compare,
        "compare.command",
        _public("compare"),
        output.compare,
    ),
    "predict": Command(
        "a model's label, entities or vector for each record of a file",
        flags.predict,
        "predict",
        _predict,
        output.predict,
        output.predict_json,
        needs_torch=False,
    ),
    "export": Command(
        "write a directory that opens without this package, an ONNX model or a wheel",
        flags.export,
        "export.command",
        _export,
        output.export,
    ),
}


# Any write can meet these, and they are never a bug of ours.
_SYSTEM_REFUSALS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENAMETOOLONG)


def command_parser(name: str) -> Parser:
    parser = Parser(prog=f"pcgmlm {name}", description=COMMANDS[name].description)
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    COMMANDS[name].add_flags(parser)
    return parser


@contextmanager
def _without_collecting(is_own_process: bool) -> Iterator[None]:
    """Pause the garbage collector. It would take a fifth of the time that importing torch and transformers takes."""
    if not is_own_process:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(argv: list[str], is_own_process: bool) -> None:
    listing = "commands:\n" + "\n".join(f"  {name:<11}{each.description}" for name, each in COMMANDS.items())
    top = Parser(prog="pcgmlm", epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter)
    top.add_argument("--version", action="version", version=__version__)
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see `pcgmlm COMMAND --help`")
    name = top.parse_args(argv[:1] or ["--help"]).command
    command, parser = COMMANDS[name], command_parser(name)
    options = parser.parse(argv[1:])
    check_paths(options)
    with _without_collecting(is_own_process):
        options = parser.convert_trainer_flags(options)
        module = importlib.import_module(f"..commands.{command.module}", __package__)
    as_json = options.pop("json")
    if "files" in options:
        options["files"] = list(map(Path, options["files"]))  # the library takes strings in a list for texts
    result = _call_with_torch(command, module, options) if command.needs_torch else command.call(module, options)
    _print(command, result, as_json)


def _call_with_torch(command: Command, module: ModuleType, options: Given) -> Values:
    from transformers.utils import logging

    from ..training.devices import destroy_process_group

    logging.disable_progress_bar()  # of loading and writing weights
    with redirect_stdout(sys.stderr):  # Trainer logs with `print`
        result = command.call(module, options)
    destroy_process_group()
    return result


def _print(command: Command, result: Values, as_json: bool) -> None:
    if int(os.environ.get("RANK", 0)) == 0:
        for line in (command.json_lines if as_json else command.lines)(result):  # `predict` computes them as they go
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
            _run(list(sys.argv[1:] if argv is None else argv), is_own_process=argv is None)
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
