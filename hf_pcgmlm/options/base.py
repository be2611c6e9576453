"""What all options share. Each field is a keyword of the library call and, if it has a help text, a flag."""

import codecs
import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ..errors import UsageError

Values = Mapping[str, Any]  # options by name


FORMATS = (
    *("text", "csv", "tsv", "json", "jsonl", "parquet", "conll", "fasta", "wikiextractor", "paragraphs"),
    *("document", "fasttext", "brat", "pubtator", "spreadsheet"),
)


def option(default: object, help: str) -> Any:
    """Declare an option that is also a command-line flag."""
    return field(default=default, metadata={"help": help})


def setting(default: object = None) -> Any:
    """Declare an option whose flag is declared elsewhere, as those of `TrainingArguments` are."""
    return field(default=default, metadata={"help": None})


def internal(default: object = None) -> Any:
    """Declare an option that only our own code sets. It has no flag, so no printed command may show it."""
    return field(default=default, metadata={"help": None, "is_internal": True})


def check_choice(name: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_at_least(options: object, **lowest: int) -> None:
    for name, limit in lowest.items():
        if (value := getattr(options, name)) is not None and value < limit:
            raise UsageError(f"{name} must be at least {limit}, got {value}")


def listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def seconds_in(budget: str) -> float:
    if not re.fullmatch(r"(\d+(\.\d+)?[smhd])+", str(budget)) or not re.search("[1-9]", budget):
        raise UsageError(f"budget must be a time with its unit, such as 90s, 10m or 1h30m; got {budget!r}")
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(r"([\d.]+)(.)", budget))


def suggestion(name: str, known: Iterable[str], form: str = "{!r}") -> str:
    """A hint for a misspelt or shortened name. Sharing a word with a known name is not enough."""
    name, names = name.lstrip("-").replace("-", "_"), list(known)
    longer = [other for other in names if other.startswith(name) and len(name) >= 5]
    close = difflib.get_close_matches(name, names, 1, 0.8) or (longer if len(longer) == 1 else [])
    return f"; did you mean {form.format(close[0])}?" if close else ""


def check_dropout(dropout: float | None, name: str = "dropout") -> None:
    if not 0 <= (dropout or 0) < 1:
        raise UsageError(f"{name} must be at least 0 and below 1, got {dropout}")


def check_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"unknown option {name!r}{suggestion(name, known)}")


@dataclass(frozen=True)
class Options:
    """A command's options are one flat dataclass, which inherits the groups that it shares with other commands."""

    def __post_init__(self) -> None:
        """Check the values. Each group checks its own, after calling this method of its parents."""

    @classmethod
    def names(cls) -> list[str]:
        return [each.name for each in fields(cls) if "help" in each.metadata]

    @classmethod
    def internal_names(cls) -> list[str]:
        return [each.name for each in fields(cls) if each.metadata.get("is_internal")]

    @classmethod
    def of(cls, given: Values) -> Self:
        """Build the options from a call's keywords, and refuse an unknown one."""
        check_known(given, cls.names())
        return cls(**given)

    def values_of(self, group: "type[Options]") -> dict[str, Any]:
        return {name: getattr(self, name) for name in group.names()}


@dataclass(frozen=True)
class ReadOptions(Options):
    text_column: str | None = option(
        None, "The column of the text or the token ids; a.b is a nested field. Needed only if several could be it."
    )
    file_format: str | None = option(None, f"One of {', '.join(FORMATS)}. By default, from the file's ending.")
    encoding: str | None = option(None, "Such as cp1252. By default UTF-8, or UTF-16 or UTF-32 where recognised.")
    delimiter: str | None = option(None, "A table's separator, one character or 'tab'. By default it is found.")
    header_line: int | None = option(None, "The line of a table's header; 0 for none, which names columns 1, 2, ...")
    quoting: str | None = option(None, "'csv' or 'none': whether quotation marks in a table enclose cells.")
    sheet: str | None = option(None, "The sheet of a workbook to read. Needed only where several hold data.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.file_format not in (None, *FORMATS):
            raise UsageError(f"file_format must be one of {', '.join(FORMATS)}, got {self.file_format!r}")
        if self.quoting not in (None, "csv", "none"):
            raise UsageError(f"quoting must be 'csv' or 'none', got {self.quoting!r}")
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise UsageError(f"delimiter must be one character or 'tab', got {self.delimiter!r}")
        if self.header_line is not None and self.header_line < 0:
            raise UsageError(f"header_line must be 0 or more, got {self.header_line}")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UsageError(f"unknown encoding {self.encoding!r}; try utf-8, cp1252 or utf-16") from None

    @property
    def table_flags(self) -> list[str]:
        return [name for name in ("delimiter", "header_line", "quoting") if getattr(self, name) is not None]

    @property
    def read(self) -> "ReadOptions":
        """These options alone, out of a command's."""
        return ReadOptions(**self.values_of(ReadOptions))
