"""The rows of a table that sum up others, such as a spreadsheet's "Total". Arithmetic finds them in any language."""

import math
from collections.abc import Sequence

from .cells import as_number

_LEAST_SUMMED, _LEAST_AVERAGED = 3, 10  # rows. Fewer add up to the next one by chance
_MOST_WORDS = 3  # in the text of a row with a mean, which an ordinary row's value could equal by chance
_CLOSING_ROWS = 3  # a table may end in a sum, a mean and so on


def _is_rounded(label: str, value: float, terms: int = 1) -> bool:
    """Return whether a label is this value, up to the rounding of that many terms to the label's own decimals."""
    decimals = len(label.replace(",", ".").partition(".")[2])
    return math.isclose(as_number(label) or 0.0, value, rel_tol=1e-9, abs_tol=0.5 * math.sqrt(terms) * 10**-decimals)


class _Run:
    """The numbers of some rows in a row."""

    def __init__(self) -> None:
        self.terms, self.total, self.largest = 0, 0.0, 0.0

    def add(self, number: float) -> None:
        self.terms += number != 0
        self.total += number
        self.largest = max(self.largest, abs(number))

    def sums_to(self, label: str, largest_of_all: float) -> bool:
        """A sum must stand out from the ordinary rows, or small numbers such as ratings would match by chance."""
        stands_out = abs(self.total) > max(self.largest, largest_of_all) and self.terms >= _LEAST_SUMMED
        return stands_out and _is_rounded(label, self.total, self.terms if "." in label or "," in label else 1)


def summary_rows(rows: Sequence[tuple[object, object]]) -> set[int]:
    """Return the positions of the (text, label) rows that hold a total or a subtotal, or a closing mean."""
    numbered = [(at, str(label), x) for at, (_, label) in enumerate(rows) if (x := as_number(label)) is not None]
    if 2 * len(numbered) <= len(rows):
        return set()
    found, whole, since_subtotal, with_sums = set[int](), _Run(), _Run(), _Run()
    sizes = sorted(abs(number) for *_, number in numbered)
    usual = sizes[int(0.75 * len(sizes))]
    at, label, _ = numbered[0]
    rest = _Run()
    for *_, number in numbered[1:]:
        rest.add(number)
    if rest.sums_to(label, usual):  # it stands above the rows that it sums
        return {at}
    for place, (at, label, number) in enumerate(numbered):
        is_closing, count = place >= len(numbered) - _CLOSING_ROWS, place - len(found)
        is_named = len(str(rows[at][0]).split()) <= _MOST_WORDS
        is_total = is_closing and (whole.sums_to(label, usual) or with_sums.sums_to(label, usual))
        with_sums.add(number)  # a careless formula adds up the subtotals too
        if is_total or (is_named and since_subtotal.sums_to(label, usual)):
            found.add(at)
            since_subtotal = _Run()
        elif is_closing and is_named and count >= _LEAST_AVERAGED and _is_mean(label, whole.total / count):
            found.add(at)
        else:
            whole.add(number)
            since_subtotal.add(number)
    is_lone_subtotal = len(found) == 1 and min(found) < len(rows) - _CLOSING_ROWS
    return set() if is_lone_subtotal else found


def _is_mean(label: str, mean: float) -> bool:
    """A mean must have three digits or more, with a fraction, since an ordinary row may well equal a rounder one."""
    has_fraction = not (as_number(label) or 0.0).is_integer()
    return has_fraction and sum(map(str.isdigit, label.lstrip("-0.,"))) >= 3 and _is_rounded(label, mean)
