"""Users' text on its way to a terminal, a Markdown page or JSON, where it must stay text."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """One line, with control characters spelt out so that they cannot steer a terminal."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """A table for the terminal, with its first column to the left and the others to the right."""
    cells = [list(map(printable, line)) for line in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *values in cells:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, values, widths[1:])])


def markdown_text(text: object) -> str:
    """Text for a heading or a table's cell, with all that Markdown or HTML would act on written as an entity."""
    return re.sub(r"[\\`*\[\]<>&|#~$@:!]|\b_|_\b", lambda match: f"&#{ord(match[0])};", printable(text))


def code_block(code: str, language: str) -> str:
    """A fence that is longer than any inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def json_text(value: object, indent: int | None = 2) -> str:
    """Strict JSON: a number that is not finite becomes null, and what JSON lacks, such as a date, text."""
    with suppress(ValueError, TypeError):  # nearly every value needs none of that
        return json.dumps(value, indent=indent, allow_nan=False)

    def finite(item: object) -> object:
        if isinstance(item, dict):
            return {name: finite(inner) for name, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        if isinstance(item, bytes):
            return item.decode(errors="backslashreplace")
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, default=str)


def describe(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()) if count) or "nothing"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def number(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.4f}" if value == 0 or abs(value) >= 0.01 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
