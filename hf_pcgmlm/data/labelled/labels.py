"""What a column's labels are: classes, numbers, or several labels joined in one cell."""

import re
from collections import Counter
from collections.abc import Sequence

from ...errors import UsageError
from .cells import as_number
from .examples import Example

_ROUND_FRACTIONS = {"0", "5", "25", "50", "75"}


def split_labels(cell: str) -> list[str]:
    return [name.strip() for name in re.split("[,;|]", cell) if name.strip()]


def _are_decimals(joined: dict[str, list[str]], alone: set[str]) -> bool:
    """Whether numbers such as `2,5` cannot reasonably be pairs of class ids."""
    pairs = list(joined.values())
    if not all(name.isdecimal() for name in alone if as_number(name) is not None):
        return True
    if any(whole == part or not (whole + part).isdecimal() or re.match(r"0\d", part) for whole, part in pairs):
        return True
    fractions = {fraction for _, fraction in pairs}
    unseen = fractions - alone - {whole for whole, _ in pairs}
    if fractions <= _ROUND_FRACTIONS:
        return unseen == fractions or len(pairs) > 2
    return len(unseen) >= 5 and 2 * len(unseen) > len(fractions)


def _joins_labels(joined: dict[str, list[str]], alone: set[str]) -> bool | None:
    """Whether the cells with a separator hold several labels each. None if they could also be one label."""
    if all(as_number(cell) is not None and len(parts) == 2 for cell, parts in joined.items()):
        return False if _are_decimals(joined, alone) else None
    uses = Counter(name for parts in joined.values() for name in set(parts))
    if 2 * len(alone & uses.keys()) > len(uses):
        return True
    reused = {name for name, count in uses.items() if count > 1 or name in alone}
    if not reused:
        return False
    if any(";" in cell or "|" in cell for cell in joined):
        return None
    # Commas are common in the names of classes, as in "Yes, often" or "Science, Physics".
    places = {(name, place) for parts in joined.values() for place, name in enumerate(parts)}
    is_hierarchy = len(places) == len(uses) and not alone & uses.keys()
    return False if is_hierarchy or all(len(reused.intersection(parts)) < 2 for parts in joined.values()) else None


def has_several_labels(examples: Sequence[Example]) -> bool:
    """Whether lists, or cells such as `billing|app`, hold several labels. What can be read either way is refused."""
    lists = {tuple(example.label) for example in examples if isinstance(example.label, list)}
    if lists and (max(map(len, lists)) > 1 or len(lists - {()}) < 2):
        return True
    cells = {example.label for example in examples if isinstance(example.label, str)}
    joined = {cell: parts for cell in cells if len(parts := split_labels(cell)) > 1}
    found = None if lists else bool(joined) and _joins_labels(joined, cells - joined.keys())
    if found is not None:
        return found
    example = next(e for e in examples if e.label and (isinstance(e.label, list) or e.label in joined))
    is_number = as_number(example.label) is not None
    what, other = ("a number", "regression") if is_number else ("one label", "single_label_classification")
    raise UsageError(
        f"{example.where}: {example.label!r} may be several labels, or {what}; "
        f"pass --problem_type multi_label_classification or --problem_type {other}"
    )
