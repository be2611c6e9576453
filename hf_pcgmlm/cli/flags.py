"""Flags from settings dataclasses, and from a YAML or JSON file of them."""

import argparse
import difflib
import json
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from transformers import HfArgumentParser
from transformers.hf_argparser import string_to_bool

from ..model.loading import MAX_CONFIG_BYTES

_SETTINGS_ENDINGS = (".yaml", ".yml", ".json")


class Parser(argparse.ArgumentParser):
    """Reports only the settings that were given, so that the library alone holds the defaults."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)
        self.known: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see `{self.prog} --help`)")

    def add_settings(self, *kinds: Any) -> None:
        self.usage = "%(prog)s " + " ".join(
            [*(a.dest.upper() for a in self._get_positional_actions() if a.required), "[options]"]
        )
        for kind in kinds:
            group = self.add_argument_group(kind.__name__)
            lists = {name for name, hint in typing.get_type_hints(kind).items() if hint == list[str] | None}
            for action in HfArgumentParser(kind, add_help=False)._actions:
                self.known += action.option_strings[:1]
                details = {"dest": action.dest, "help": action.help, "default": argparse.SUPPRESS}
                if action.nargs == 0:  # --no_something
                    group.add_argument(*action.option_strings, action="store_false", **details)
                elif action.type is string_to_bool:  # alone, it means true
                    group.add_argument(
                        *action.option_strings, type=action.type, nargs="?", const=True, metavar="BOOL", **details
                    )
                else:
                    metavar = None if action.choices else "X"
                    details |= {
                        "type": action.type,
                        "choices": action.choices,
                        "const": action.const,
                        "metavar": metavar,
                    }
                    repeat = "extend" if action.dest in lists else "store"
                    group.add_argument(*action.option_strings, action=repeat, nargs=action.nargs, **details)

    def add_settings_file(self) -> None:
        self.add_argument("settings_file", nargs="?", help="A YAML or JSON file of these options. Flags override it.")

    def _parse(self, argv: Sequence[str], where: str = "") -> dict[str, Any]:
        parsed, unknown = self.parse_known_args(argv)
        if unknown:
            name = next((word.partition("=")[0] for word in unknown if word.startswith("--")), unknown[0])
            close = difflib.get_close_matches(name, self.known, 1)
            self.error(f"{where}unknown argument {name}" + (f"; did you mean {close[0]}?" if close else ""))
        return vars(parsed)

    def options(self, argv: Sequence[str]) -> dict[str, Any]:
        given = self._parse(argv)
        if (path := given.pop("settings_file", None)) is None:
            return given
        required = [given[action.dest] for action in self._get_positional_actions() if action.required]
        stored = self._parse([*required, *_flags_in(Path(path))], f"{path}: ")
        del stored["settings_file"]
        return {**stored, **given}


def _flags_in(path: Path) -> list[str]:
    if path.suffix.lower() not in _SETTINGS_ENDINGS:
        raise ValueError(f"{path} is not a YAML or JSON file of options; to train on it, write --train_file {path}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is too large for a file of options; to train on it, write --train_file {path}")
    try:
        with path.open("rb") as file:  # given a stream, YAML's errors do not quote the line, which may hold a token
            settings = (json.load if path.suffix.lower() == ".json" else yaml.safe_load)(file)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must map option names to values")
    flags = []
    for name, value in settings.items():
        if value is False and str(name).endswith("_strategy"):  # YAML reads a bare `no` as false
            value = "no"
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)] if value else []
        elif value is not None:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags
