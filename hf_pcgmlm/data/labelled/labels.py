"""What a column's labels are: classes, numbers, or several labels joined in one cell."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from ...errors import UsageError
from .cells import as_number
from .examples import Example

DASH = "-"
_INFERENCE_CLASSES = {"entailment", "neutral", "contradiction"}  # SNLI and MultiNLI write - where annotators differ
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


def has_joined_labels(examples: Sequence[Example]) -> bool:
    """Whether cells such as `billing|app` hold several labels. It is an error if they could be read either way."""
    first_seen = {e.label: e.where for e in reversed(examples) if isinstance(e.label, str)}
    joined = {cell: parts for cell in first_seen if len(parts := split_labels(cell)) > 1}
    if not joined or (found := _joins_labels(joined, first_seen.keys() - joined.keys())) is False:
        return False
    if found:
        return True
    cell = next(example.label for example in examples if isinstance(example.label, str) and example.label in joined)
    is_number = as_number(cell) is not None
    what, other = ("a number", "regression") if is_number else ("one label", "single_label_classification")
    raise UsageError(
        f"{first_seen[cell]}: {cell!r} may be several labels, or {what}; "
        f"pass --problem_type multi_label_classification or --problem_type {other}"
    )


def without_dashes(examples: list[Example], names: Collection[str], skipped: Counter[str]) -> list[Example]:
    """Leave out the examples that are labelled `-`, unless that is one of the classes in `names`."""
    kept = examples if DASH in names else [example for example in examples if example.label != DASH]
    skipped["without a label"] += len(examples) - len(kept)
    if examples and not kept:
        raise UsageError(f"{examples[0].where}: every label is {DASH!r}, which is not one of the classes")
    return kept


def dash_is_a_class(names: Collection[str]) -> bool:
    return DASH in names and set(names) - {DASH} != _INFERENCE_CLASSES


def label_warnings(names: Sequence[str]) -> list[str]:
    """Labels are taken as typed, so `pos` and `Pos.` are two classes; that is seldom meant."""
    spellings = defaultdict(list)
    for name in names:
        spellings[unicodedata.normalize("NFKC", name).casefold().rstrip(".")].append(name)
    alike = [group for group in spellings.values() if len(group) > 1]
    warnings = [f"the labels {group} are spelt nearly alike, and count as different" for group in alike]
    if DASH in names and "+" not in names:
        warnings.append(f"{DASH!r} is a class of its own; where it means that there is no label, empty the cell")
    return warnings
