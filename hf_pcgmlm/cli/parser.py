"""Flags from settings dataclasses, and from a YAML or JSON file of them. A slip is found before torch is imported."""

import argparse
import json
import shutil
import textwrap
import typing
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml

from ..config.options import suggestion
from ..errors import UsageError
from ..utils.paths import as_list, check_source, matches
from .output import texts_and_files
from .trainer_flags import trainer_flags

_SETTINGS_ENDINGS = (".yaml", ".yml", ".json")
_MOST_SETTINGS_BYTES = 1 << 24
_FILES = ("train_file", "validation_file", "test_file", "files")
_SOURCES = ("model", "tokenizer", "model_name_or_path", "tokenizer_name", "baseline")


def _truth(word: str) -> bool:
    if word.lower() not in ("yes", "true", "t", "y", "1", "no", "false", "f", "n", "0"):
        raise argparse.ArgumentTypeError(f"expected true or false, got {word!r}")
    return word.lower()[0] in "yt1"


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


class Parser(argparse.ArgumentParser):
    """Reports only the settings that were given, so that the library alone holds the defaults."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self._trainer_group: Any = None
        self._short_help: tuple[Mapping[str, str | None], Sequence[str]] | None = None

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")

    def add_options(self, *kinds: Any) -> None:
        self.usage = "%(prog)s " + " ".join(
            [*(a.dest.upper() for a in self._get_positional_actions() if a.required), "[options]"]
        )
        for kind in kinds:
            group = self.add_argument_group(kind.__name__)
            for field in (field for field in fields(kind) if f"--{field.name}" not in self._option_string_actions):
                text, hint = field.metadata["help"], (typing.get_args(field.type) or [field.type])[0]
                if field.default not in (None, False):
                    text += f" By default {json.dumps(field.default).strip(chr(34))}."
                form: Any = {"type": hint, "metavar": "X"}
                if hint is bool:  # alone, it means true
                    form = {"type": _truth, "nargs": "?", "const": True, "metavar": "BOOL"}
                elif typing.get_origin(hint) is list:
                    form = {"type": typing.get_args(hint)[0], "action": "extend", "nargs": "+", "metavar": "X"}
                common: Any = {"dest": field.name, "default": argparse.SUPPRESS}
                group.add_argument(*_spellings(field.name), help=text.replace("%", "%%"), **common, **form)
                if field.default is True:
                    group.add_argument(*_spellings(f"no_{field.name}"), action="store_false", **common)

    def add_trainer_flags(self) -> None:
        self._trainer_group = self.add_argument_group("TrainingArguments")

    def add_settings_file(self) -> None:
        self.add_argument("settings_file", nargs="?", help="A YAML or JSON file of these options. Flags override it.")

    def shorten_help(self, flags: Mapping[str, str | None], examples: Sequence[str]) -> None:
        """`--help` shows just these flags, with their own help where None is given for it."""
        self._short_help = flags, examples
        self.add_argument("--help-all", "--help_all", action="help", help="List every flag.")

    def _brief(self, flags: Mapping[str, str | None], examples: Sequence[str]) -> str:
        width = min(120, max(60, shutil.get_terminal_size((120, 0)).columns))
        lines = [self.format_usage(), f"{self.description}\n"]
        for name, text in flags.items():
            text = text or str(self._option_string_actions[f"--{name}"].help).replace("%%", "%")
            lines += textwrap.wrap(text, width, initial_indent=f"  --{name:<29}", subsequent_indent=" " * 33)
        more = "\n--help-all lists every flag, those of transformers' TrainingArguments too."
        return "\n".join([*lines, "\nexamples:", *(f"  {self.prog} {example}" for example in examples), more])

    def _declare_trainer_flags(self, exact: bool) -> None:
        """Roughly, which is enough to find a slip; or `exact`ly, as transformers itself does."""
        if self._trainer_group is None:
            return
        if not exact:
            for name, kind in trainer_flags().items():
                form: Any = {"dest": name, "nargs": "+" if kind.startswith(("list[", "str | list[")) else "?"}
                self._trainer_group.add_argument(*_spellings(name), default=argparse.SUPPRESS, **form)
                if kind == "bool":
                    self._trainer_group.add_argument(*_spellings(f"no_{name}"), action="store_false", dest=name)
            return
        from transformers import HfArgumentParser, TrainingArguments

        for action in HfArgumentParser(TrainingArguments, add_help=False)._actions:
            action.default = argparse.SUPPRESS
            if action.dest == "optim":
                action.choices = None  # the plan checks it
            self._trainer_group._add_action(action)

    def _parse(self, argv: Sequence[str], where: str = "") -> dict[str, Any]:
        parsed, unknown = self.parse_known_args(argv)
        if unknown:
            name = next((word.partition("=")[0] for word in unknown if word.startswith("--")), unknown[0])
            known = dict.fromkeys(action.dest for action in self._get_optional_actions())
            self.error(f"{where}unknown argument {name}{suggestion(name, known, '--{}')}")
        return vars(parsed)

    def _read(self, argv: Sequence[str]) -> dict[str, Any]:
        given = self._parse(argv)
        if (path := given.pop("settings_file", None)) is None:
            return given
        required = [given[action.dest] for action in self._get_positional_actions() if action.required]
        stored = self._parse([*required, *_flags_in(Path(path))], f"{path}: ")
        del stored["settings_file"]
        return {**stored, **given}

    def options(self, argv: Sequence[str]) -> dict[str, Any]:
        if self._short_help and {"-h", "--help"} & set(argv):
            print(self._brief(*self._short_help))
            self.exit()
        self._declare_trainer_flags(exact=True)
        return self._read(argv)

    def find_slips(self, argv: Sequence[str]) -> None:
        """Refuse an unknown flag or a missing path, quickly. This uses the parser up."""
        if not {"-h", "--help", "--help-all", "--help_all"} & set(argv):
            self._declare_trainer_flags(exact=False)
            given = self._read(argv)
            for name in as_list([name for option in _FILES for name in given.get(option, ())]):
                matches(name)
            if isinstance(given.get("text"), list):
                texts_and_files(given["text"])
            for source in filter(None, map(given.get, _SOURCES)):
                check_source(source)


def _flags_in(path: Path) -> list[str]:
    if path.suffix.lower() not in _SETTINGS_ENDINGS:
        raise UsageError(f"{path} is not a YAML or JSON file of options; to train on it, write --train_file {path}")
    if path.stat().st_size > _MOST_SETTINGS_BYTES:
        raise UsageError(f"{path} is too large for a file of options; to train on it, write --train_file {path}")
    try:
        with path.open("rb") as file:  # given a stream, YAML's errors do not quote the line, which may hold a token
            settings = (json.load if path.suffix.lower() == ".json" else yaml.safe_load)(file)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path} must map option names to values")
    flags = []
    for name, value in settings.items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads a bare `no` as false
            value = "no"
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
