"""Writes docs/flags.md from the commands' argument parsers: python docs/write_flags.py"""

import argparse
from pathlib import Path

from hf_pcgmlm.cli.main import COMMANDS, command_parser
from hf_pcgmlm.options.base import ReadOptions

INTRODUCTION = """# Flags

<!-- Written by docs/write_flags.py. To change a description, edit its option and run that script. -->

`--some_flag` may also be written `--some-flag`, and is the keyword `some_flag` in Python. A flag that takes `BOOL`
means true when it stands alone, and is off unless its description says otherwise. Every command takes `--json`, which
prints the result as JSON."""
TRAINER_FLAGS = (
    "It also takes the flags of transformers' `TrainingArguments`, which `--help-all` lists, and those for "
    "[reading files](#reading-files)."
)
READING = ReadOptions.names()


def table(rows: dict[str, str]) -> str:
    lines = (f"| `{name}` | {text} |" for name, text in rows.items())
    return "\n".join(["| argument | meaning and default |", "|---|---|", *lines])


def usage(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else f" {action.metavar or 'X'}"
    words = action.option_strings[0] + value if action.option_strings else action.dest.upper()
    return words + (" ..." if action.nargs == "+" else "")


def descriptions(command: str, reading: bool) -> dict[str, str]:
    """A command's arguments: those for reading files, or all the others."""
    parser, rows = command_parser(command), {}
    short_help = parser.short_help[0] if parser.short_help else {}
    for action in sorted(parser._actions, key=lambda action: action.option_strings):  # positional ones stay first
        if action.dest in ("help", "help_all", "json") or (action.dest in READING) != reading:
            continue
        flag = action.option_strings[0].removeprefix("--") if action.option_strings else ""
        text = (not reading and short_help.get(flag)) or action.help
        if text and text != argparse.SUPPRESS:
            text = text % vars(action) if text == action.help else text
            rows[usage(action)] = text.replace("[MASK]", "`[MASK]`").replace("|", "\\|")
    return rows


def page() -> str:
    blocks = [INTRODUCTION]
    for command in COMMANDS:
        summary = COMMANDS[command].description
        blocks += [f"## {command}", f"{summary[0].upper()}{summary[1:]}.", table(descriptions(command, reading=False))]
        if command_parser(command).short_help:
            blocks.append(TRAINER_FLAGS)
        elif descriptions(command, reading=True):
            blocks.append("It also takes the flags for [reading files](#reading-files).")
    return "\n\n".join([*blocks, "## Reading files", table(descriptions("train", reading=True))]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("flags.md").write_text(page(), encoding="utf-8")
