"""What a cell of labelled data holds: a text, words, a label, a number, or a list that a table wrote as text."""

import ast
import json
import math
import re
import unicodedata
import warnings
from contextlib import suppress

from ...errors import UsageError
from ..columns import values_of
from ..documents import as_text, is_null
from ..lines import Record

_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d[\d.]*+|\.\.\."""
_NUMPY_ARRAY = re.compile(rf"\[\s*+(?:(?:{_ITEM})\s++)++(?:{_ITEM})\s*+\]")  # it has no commas


def field_of(record: Record, column: str) -> object:
    found = values_of(record, column)
    return found[0] if len(found) == 1 else found


def is_empty(value: object) -> bool:
    return is_null(value) or (isinstance(value, str) and not value.strip())


def parsed(value: object) -> object:
    """The list or dict that a cell spells out in JSON, or as Python or NumPy print it. Any other value as it is."""
    if not isinstance(value, str) or (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    if _NUMPY_ARRAY.fullmatch(text):
        text = f"[{', '.join(re.findall(_ITEM, text))}]"
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about backslashes
        if isinstance(found := ast.literal_eval(text), list | dict):
            return found
    return value


def text_or_words(value: object, record: Record) -> str | list[str]:
    if isinstance(value, list):
        return [as_text(word, record) for word in value]
    return "" if is_null(value) else as_text(value, record)


def verbatim_text(value: object, record: Record) -> str:
    """A text as the user has it, with its whitespace and its line ends, so that character offsets index it."""
    text = "" if is_null(value) else as_text(value, record)  # which refuses what is no text, or is too long
    return value if isinstance(value, str) else value.decode() if isinstance(value, bytes) else text


def label_name(value: object, record: Record) -> str:
    if isinstance(value, dict) and "label" in value and value.keys() <= {"label", "score"}:  # as `predict` writes it
        value = value["label"]
    if not isinstance(value, str | bytes | int | float):
        raise UsageError(f"{record.where}: expected a label, found {value!r:.80}; check that cell, or --label_column")
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    return unicodedata.normalize("NFC", as_text(value, record))


def as_probability(value: object) -> float | None:
    number = as_number(str(value))
    return number if number is not None and 0 <= number <= 1 else None


def probabilities_in(value: object, record: Record) -> dict[str, float] | list[float] | None:
    """Return the classes' probabilities, if a cell is an object or a list of them. A list of 0 and 1 is none."""
    found = parsed(value)
    if isinstance(found, dict) and 2 * sum(as_number(str(x)) is not None for x in found.values()) > len(found):
        if wrong := [name for name, x in found.items() if as_probability(x) is None]:
            raise UsageError(f"{record.where}: the probability of {wrong[0]!r} must be 0 to 1, not {found[wrong[0]]!r}")
        return {label_name(name, record): as_probability(x) or 0.0 for name, x in found.items()}
    if not isinstance(found, list) or len(found) < 2:
        return None
    numbers = [x for item in found if (x := as_probability(item)) is not None]
    return numbers if len(numbers) == len(found) and not all(x.is_integer() for x in numbers) else None


def label_or_labels(value: object, record: Record) -> str | list[str]:
    found = parsed(value)
    if isinstance(found, dict):  # Label Studio writes several choices as an object
        found = found.get("choices", value)
    if isinstance(found, list):
        return [label_name(item, record) for item in found]
    return label_name(found, record)


def as_flag(value: object) -> bool | None:
    """Return whether a cell is 1 or true, or None if it is not 0 or false either."""
    word = str(value).strip().lower()
    return word == "true" if word in ("true", "false") else x == 1 if (x := as_number(word)) in (0, 1) else None


def as_number(label: object) -> float | None:
    """A decimal comma is read as a point, unless three digits follow it and it might group thousands."""
    if not isinstance(label, str):
        return None
    whole, comma, fraction = label.partition(",")
    try:
        value = float(f"{whole}.{fraction}" if comma and (len(fraction) != 3 or whole in ("0", "-0")) else label)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def label_spelling(name: str) -> str:
    """Return what labels share that differ only in case, spaces or a final dot."""
    plain = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"(?<=\d)\.0+$|(?<=\w)\.$", "", plain)
