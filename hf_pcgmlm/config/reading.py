"""The options that say how to read a file."""

import codecs
from dataclasses import dataclass, field
from typing import Any

from ..errors import UsageError

FORMATS = (
    *("text", "csv", "tsv", "json", "jsonl", "parquet", "conll", "fasta", "wikiextractor", "paragraphs"),
    *("document", "fasttext", "brat", "pubtator", "spreadsheet"),
)


def option(default: object, help: str) -> Any:
    """A setting that is also a command-line flag."""
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True)
class ReadOptions:
    text_column: str | None = option(
        None, "The column that holds the text, or token ids; a.b is a nested field. Found where only one fits."
    )
    file_format: str | None = option(None, f"One of {', '.join(FORMATS)}. By default, from the file's ending.")
    encoding: str | None = option(None, "Such as cp1252. By default UTF-8, or UTF-16 or UTF-32 where recognised.")
    delimiter: str | None = option(None, "A table's separator, one character or 'tab'. By default it is found.")
    header_line: int | None = option(None, "The line of a table's header; 0 for none, which names columns 1, 2, ...")
    quoting: str | None = option(None, "'csv' or 'none': whether quotation marks in a table enclose cells.")
    sheet: str | None = option(None, "The sheet of a workbook to read. Needed only where several hold data.")

    def __post_init__(self) -> None:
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
