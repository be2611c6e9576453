"""Standard input as a part: lines of text or of JSON, which can be read only once."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from ...config.reading import ReadOptions
from ...errors import UsageError
from .json_files import parse_json_lines, starts_json_lines
from .lines import StandardInput, read_lines
from .records import Record


class PipedPart:
    """Without a `file_format`, the lines are JSON if the first is a JSON object. Making one waits for that line."""

    def __init__(self, options: ReadOptions) -> None:
        if options.file_format not in (None, "text", "jsonl") or options.table_flags:
            raise UsageError("standard input takes lines of text or of JSON; save any other format as a file")
        lines = read_lines(StandardInput(), options.encoding)
        first = next(lines, None)
        self._lines = chain([first] if first else [], lines)
        self.format = options.file_format or ("jsonl" if first and starts_json_lines(first[1]) else "text")

    def __str__(self) -> str:
        return str(StandardInput())

    def digest(self) -> str:
        raise UsageError("standard input cannot be read twice; save it as a file")

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        if self.format == "jsonl":
            found = (record for record in parse_json_lines(self._lines, StandardInput()) if record.values)
        else:
            found = (Record(number, {"text": line}) for number, line in self._lines)
        return (record._replace(source=f"{self}, line") for record in found)
