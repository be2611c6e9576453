"""Best-fit-decreasing bin packing."""

from bisect import bisect_left, insort
from collections.abc import Sequence


def best_fit(sizes: Sequence[int], room: int) -> list[list[int]]:
    """The indices in each bin. Longest first, each item goes to the fullest bin that has room for it."""
    bins: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free space, bin), sorted
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        at = bisect_left(gaps, (sizes[index], 0))
        free, chosen = gaps.pop(at) if at < len(gaps) else (room, len(bins))
        if chosen == len(bins):
            bins.append([])
        bins[chosen].append(index)
        if free > sizes[index]:
            insort(gaps, (free - sizes[index], chosen))
    return bins
