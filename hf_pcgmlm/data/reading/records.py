"""What every reader yields."""

from typing import Any, NamedTuple

MAX_DOCUMENT_CHARS = 1 << 26


class Record(NamedTuple):
    """One row of a table, line of a text or sentence of a treebank."""

    number: int  # its line, or its row where the format has no lines
    values: dict[str, Any]
    lines: tuple[int, ...] = ()  # of each word, where each has a line of its own
    source: str = ""  # what `number` counts in, such as "a.csv, line"

    @property
    def where(self) -> str:
        return f"{self.source} {self.number}"

    def without(self, *columns: str | None) -> "Record":
        return self._replace(values={name: value for name, value in self.values.items() if name not in columns})


def plain_name(name: object) -> str:
    """A column's name without regard to case, spaces or underscores."""
    return "".join(str(name).casefold().replace("_", " ").split())
