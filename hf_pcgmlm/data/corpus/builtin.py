"""The corpus of a run without arguments: the language reference that ships with CPython."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from pydoc_data.topics import topics

from ..reading.records import Record

_RULES = re.compile(r"[-=*~^+|_]{3,}")  # underlines and table borders


class BuiltinPart:
    format = "text"

    def __str__(self) -> str:
        return "pydoc_data.topics"

    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(topics.items())).encode()).hexdigest()

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        seen = set()
        paragraphs = (p for _, topic in sorted(topics.items()) for p in re.split(r"\n\s*\n", topic))
        for number, paragraph in enumerate(paragraphs, 1):
            text = " ".join(_RULES.sub(" ", paragraph).split())
            if text and text in seen:
                skipped["repeated"] += 1
            else:
                seen.add(text)
                yield Record(number, {"text": text}, source=f"{self}, paragraph")
