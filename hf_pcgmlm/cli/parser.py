"""The argument parser: flags from the option dataclasses and from a YAML or JSON file. It imports nothing slow."""

import argparse
import json
import shutil
import textwrap
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml

from pcgmlm_runtime.files import check_source

from ..errors import UsageError, as_usage_error
from ..options.base import suggestion
from ..options.training import LIST_VALUED, trainer_option_names
from ..utils.paths import STANDARD_INPUT, as_list, looks_like_path, matches

Given = dict[str, Any]
_FILE_OPTIONS = ("train_file", "validation_file", "test_file", "unlabelled_file", "files")
_MODEL_OPTIONS = ("model", "tokenizer", "model_name_or_path", "tokenizer_name", "baseline", "teacher", "student")
_MAX_OPTIONS_FILE_BYTES = 1 << 24


def _boolean(word: str) -> bool:
    if word.lower() not in ("yes", "true", "t", "y", "1", "no", "false", "f", "n", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {word!r}")
    return word.lower()[0] in "yt1"


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


class _TrainerWords(list[str]):
    """A flag of `TrainingArguments` as it was typed. transformers converts its value, once the rest is checked."""


class _KeepWords(argparse.Action):
    def __call__(
        self, parser: object, namespace: object, values: str | Sequence[str] | None, flag: str | None = None
    ) -> None:
        words = [f"{flag}={values}"] if isinstance(values, str) else [str(flag), *(values or ())]
        setattr(namespace, self.dest, _TrainerWords(words))


def _trainer_parser(prog: str) -> argparse.ArgumentParser:
    from transformers import HfArgumentParser, TrainingArguments

    parser = HfArgumentParser(TrainingArguments, prog=prog, usage=argparse.SUPPRESS, add_help=False)
    parser.error = Parser(prog=prog).error
    return parser


class Parser(argparse.ArgumentParser):
    """It returns only the options that were given, so that the library alone holds the defaults."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self._trainer_flags: set[str] = set()
        self.short_help: tuple[Mapping[str, str | None], Sequence[str]] | None = None

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def _required(self) -> list[str]:
        return [action.dest for action in self._get_positional_actions() if action.required]

    def add_options(self, *groups: type, only: Collection[str] = ()) -> None:
        self.usage = " ".join(["%(prog)s", *map(str.upper, self._required()), "[options]"])
        for group in groups:
            for field in fields(group):
                is_declared = f"--{field.name}" in self._option_string_actions
                if is_declared or not field.metadata.get("help") or (only and field.name not in only):
                    continue
                text, hint = field.metadata["help"], (typing.get_args(field.type) or [field.type])[0]
                if field.default not in (None, False):
                    text += f" By default {json.dumps(field.default).strip(chr(34))}."
                form: Given = {"type": hint, "metavar": "X"}
                if hint is bool:  # alone, it means true
                    form = {"type": _boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
                elif typing.get_origin(hint) is list:
                    form = {"type": typing.get_args(hint)[0], "action": "extend", "nargs": "+", "metavar": "X"}
                common: Given = {"dest": field.name, "default": argparse.SUPPRESS}
                self.add_argument(*_spellings(field.name), help=text.replace("%", "%%"), **common, **form)
                if field.default is True:
                    self.add_argument(*_spellings(f"no_{field.name}"), action="store_false", **common)

    def add_trainer_flags(self, names: Iterable[str] | None = None) -> None:
        """A flag that is declared already stays as it is."""
        for name in set(names or trainer_option_names(exact=False)) - {action.dest for action in self._actions}:
            common: Given = {
                "dest": name,
                "action": _KeepWords,
                "default": argparse.SUPPRESS,
                "help": argparse.SUPPRESS,
            }
            self.add_argument(*_spellings(name), nargs="+" if name in LIST_VALUED else "?", **common)
            self.add_argument(*_spellings(f"no_{name}"), nargs=0, **common)
            self._trainer_flags.add(name)

    def add_options_file(self) -> None:
        self.add_argument("settings_file", nargs="?", help="A YAML or JSON file of these options. Flags override it.")

    def shorten_help(self, flags: Mapping[str, str | None], examples: Sequence[str]) -> None:
        """Make `--help` show just these flags. None stands for a flag's usual help text."""
        self.short_help = flags, examples
        self.add_argument("--help-all", "--help_all", action="help", help="List every flag.")

    def format_help(self) -> str:
        if not self._trainer_flags:
            return super().format_help()
        return f"{super().format_help()}\nTrainingArguments {_trainer_parser(self.prog).format_help()}"

    def _format_short_help(self, flags: Mapping[str, str | None], examples: Sequence[str]) -> str:
        width = min(120, max(60, shutil.get_terminal_size((120, 0)).columns))
        lines = [self.format_usage(), f"{self.description}\n"]
        for name, text in flags.items():
            text = text or str(self._option_string_actions[f"--{name}"].help).replace("%%", "%")
            lines += textwrap.wrap(text, width, initial_indent=f"  --{name:<29}", subsequent_indent=" " * 33)
        more = "\n--help-all lists every flag, those of transformers' TrainingArguments too."
        return "\n".join([*lines, "\nexamples:", *(f"  {self.prog} {example}" for example in examples), more])

    def _parse(self, argv: Sequence[str], where: str = "") -> Given:
        parsed, unknown = self.parse_known_args(argv)
        if unknown and self._trainer_flags:  # the installed transformers may have flags that are not listed
            self.add_trainer_flags(trainer_option_names())
            parsed, unknown = self.parse_known_args(argv)
        if unknown:
            name = next((word.partition("=")[0] for word in unknown if word.startswith("--")), unknown[0])
            known = sorted({action.dest for action in self._get_optional_actions()})
            self.error(f"{where}unknown argument {name}{suggestion(name, known, '--{}')}")
        return vars(parsed)

    def parse(self, argv: Sequence[str]) -> Given:
        """The options that were given, by name. Pass them through `convert_trainer_flags` before they are used."""
        if self.short_help and {"-h", "--help"} & set(argv):
            print(self._format_short_help(*self.short_help))
            self.exit()
        given = self._parse(argv)
        if (path := given.pop("settings_file", None)) is None:
            return given
        stored = self._parse([*(given[name] for name in self._required()), *_flags_in(Path(path))], f"{path}: ")
        del stored["settings_file"]
        return {**stored, **given}

    def convert_trainer_flags(self, options: Given) -> Given:
        """Have transformers give the flags of `TrainingArguments` their types. This is slow, as it imports torch."""
        typed = {name: words for name, words in options.items() if isinstance(words, _TrainerWords)}
        if typed.get("optim", [""])[0].endswith("=muon"):  # not among transformers' choices
            options = {**options, "optim": "muon"}
            del typed["optim"]
        if not typed:
            return options
        parsed = _trainer_parser(self.prog).parse_args([word for words in typed.values() for word in words])
        return options | {name: getattr(parsed, name) for name in typed}


def _flags_in(path: Path) -> list[str]:
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise UsageError(f"{path} is not a YAML or JSON file of options; to train on it, write --train_file {path}")
    with as_usage_error(f"{path} cannot be read", yaml.YAMLError, ValueError, RecursionError, OSError):
        if path.stat().st_size > _MAX_OPTIONS_FILE_BYTES:
            raise UsageError(f"{path} is too large for a file of options; to train on it, write --train_file {path}")
        with path.open("rb") as file:  # given a stream, YAML's errors do not quote the line, which may hold a token
            options = (json.load if path.suffix.lower() == ".json" else yaml.safe_load)(file)
    if not isinstance(options, dict):
        raise UsageError(f"{path} must map option names to values")
    flags = []
    for name, value in options.items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads a bare `no` as false
            value = "no"
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


def texts_and_files(arguments: list[str]) -> list[str | Path]:
    """As the library takes them: a file as a `Path`."""
    for name in as_list([argument for argument in arguments if looks_like_path(argument)]):
        matches(name)
    return [Path(argument) if looks_like_path(argument) else argument for argument in arguments]


def check_paths(options: Given) -> None:
    for name in as_list([name for option in _FILE_OPTIONS for name in options.get(option, ())]):
        if options.get("files") != [STANDARD_INPUT]:
            matches(name)
    if isinstance(options.get("text"), list):
        texts_and_files(options["text"])
    for source in filter(None, map(options.get, _MODEL_OPTIONS)):
        check_source(source)
