"""Fitting texts into rows."""

from bisect import bisect_left, insort
from collections.abc import Sequence


def best_fit(sizes: Sequence[int], room: int) -> list[list[int]]:
    """The indices in each row. Longest first, each goes to the fullest row that has room for it."""
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # what is free in a row, and the row; sorted
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        at = bisect_left(gaps, (sizes[index], 0))
        free, row = gaps.pop(at) if at < len(gaps) else (room, len(rows))
        if row == len(rows):
            rows.append([])
        rows[row].append(index)
        if free > sizes[index]:
            insort(gaps, (free - sizes[index], row))
    return rows
