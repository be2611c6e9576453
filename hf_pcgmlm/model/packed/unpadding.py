"""Layouts from a batch's flags, on the host. `owners` numbers each position's sequence, in row-major order from 0."""

import numpy as np
import torch

from pcgmlm_runtime.arrays import offsets_of, ranges

from ...utils.bin_packing import best_fit
from .layout import Grid, Layout

_BUCKET_COST = 600_000  # the overhead of one more bucket on a CPU, as query x key x width products


def _buckets(lengths: np.ndarray, width: int, split: bool) -> list[np.ndarray]:
    """The non-empty sequences, cut into groups wherever the padding saved outweighs a bucket's overhead."""
    members = np.flatnonzero(lengths)

    def cut(order: np.ndarray) -> list[np.ndarray]:  # longest first
        area = lengths[order] ** 2
        saved = (area[0] - area) * np.arange(len(order), 0, -1)
        best = int(saved.argmax())
        return cut(order[:best]) + cut(order[best:]) if saved[best] * width > _BUCKET_COST else [np.sort(order)]

    return cut(members[np.argsort(-lengths[members], kind="stable")]) if split else [members]


def _grid(counts: np.ndarray, buckets: list[np.ndarray]) -> tuple[Grid, np.ndarray]:
    """A grid with a row for each sequence, and each token's slot."""
    shapes = [(len(rows), max(1, int(counts[rows].max()))) for rows in buckets]
    first_slot, slots = np.zeros_like(counts), 0
    for rows, (count, length) in zip(buckets, shapes, strict=True):
        first_slot[rows] = slots + length * np.arange(count)
        slots += count * length
    slot_of, tokens = ranges(first_slot, counts), np.arange(counts.sum())
    if slots == len(tokens) and (slot_of == tokens).all():
        return Grid(shapes), slot_of
    token_at = np.zeros(slots, np.int64)
    token_at[slot_of] = tokens
    return Grid(shapes, torch.from_numpy(token_at), torch.from_numpy(slot_of)), slot_of


def _has_holes(places: np.ndarray, owner: np.ndarray) -> bool:
    """Take each real token's flat position and sequence."""
    return bool((np.diff(places)[np.diff(owner) == 0] > 1).any())


def packed_layout(
    real: np.ndarray, owners: np.ndarray, wanted: np.ndarray | None, only: bool, width: int, split: bool
) -> Layout:
    """The real tokens and the wanted ones, from (B, T) flags. A wanted padded position is a query, never a key."""
    kept = real if wanted is None else real | wanted
    if not kept.any():
        kept = np.ones_like(real)
    lengths = np.bincount(owners[kept])
    buckets = _buckets(lengths, width, split)
    keys, slot_of = _grid(lengths, buckets)
    sizes = [rows * length for rows, length in keys.shapes]
    readable = np.zeros(sum(sizes), bool)
    readable[slot_of] = real[kept]
    visible = [
        None if part.all() else torch.from_numpy(part.reshape(rows, 1, 1, length))
        for part, (rows, length) in zip(np.split(readable, np.cumsum(sizes[:-1], dtype=int)), keys.shapes, strict=True)
    ]
    layout = Layout((real.shape[0], real.shape[1]), keys, visible)
    if (kept == real).all() and not _has_holes(np.flatnonzero(real), owners[real]):
        layout.offsets = offsets_of(lengths)
    if not kept.all():
        layout.kept = torch.from_numpy(np.flatnonzero(kept))
    if wanted is not None and only:
        layout.wanted = torch.from_numpy(np.flatnonzero(wanted[kept]))
        if wanted.any():
            layout.queries = _grid(np.bincount(owners[wanted], minlength=len(lengths)), buckets)[0]
    return layout


def rounded(count: int, bits: int) -> int:
    """Round up to a number with that many significant bits. With 4 bits, that adds at most an eighth."""
    unit = 1 << max(0, count.bit_length() - bits)
    return -(-count // unit) * unit


def with_fillers(wanted: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Add up to a sixteenth more wanted tokens, so that few counts occur: on a CPU, oneDNN compiles each new shape."""
    count, more = int(wanted.sum()), wanted.copy()
    columns, rows = np.nonzero((real & ~wanted).T)  # the sequences take turns
    fillers = slice(rounded(count, 5) - count)
    more[rows[fillers], columns[fillers]] = True
    return more


def rounded_layout(real: np.ndarray, owners: np.ndarray, wanted: np.ndarray) -> Layout | None:
    """A layout that takes only a few sizes, because each new shape costs an accelerator a plan or a compilation.

    The sequences are fitted into one rectangle. None if a label stands on padding or a sequence has holes.
    """
    places = np.flatnonzero(real)
    owner = owners.ravel()[places]
    if not len(places) or (wanted & ~real).any() or _has_holes(places, owner):
        return None
    lengths = np.unique(owner, return_counts=True)[1]
    longest = int(lengths.max())
    length = rounded(longest, 4) if lengths.min() == longest else max(16, rounded(longest, 1))
    length = -(-length // 8) * 8
    filled = best_fit(lengths.tolist(), length)
    rows, first_slot = rounded(len(filled), 4), np.zeros_like(lengths)
    for row, members in enumerate(filled):
        first_slot[members] = row * length + np.cumsum(lengths[members]) - lengths[members]
    slot_of, kept = ranges(first_slot, lengths), np.zeros(rows * length, np.int64)
    kept[slot_of] = places

    starts = np.unique(np.concatenate([first_slot, first_slot + lengths, length * np.arange(rows + 1)]))
    bounds = np.pad(starts, (0, rounded(len(starts) - 1, 1) + 1 - len(starts)), "edge")  # empty sequences fill it up
    owners = np.searchsorted(starts, np.arange(len(kept)), "right").reshape(rows, length)
    asked = slot_of[wanted.ravel()[places]]
    unit = max(8, len(kept) // 32)
    is_real = np.arange(-(-max(1, len(asked)) // unit) * unit) < len(asked)
    return Layout(
        (real.shape[0], real.shape[1]),
        Grid([(rows, length)]),
        [None],
        torch.from_numpy(kept),
        torch.from_numpy(np.pad(asked, (0, len(is_real) - len(asked)))),
        bounds=torch.from_numpy(bounds.astype(np.int32)),
        owners=None if len(starts) == rows + 1 else torch.from_numpy(owners.astype(np.int32)),
        is_real=torch.from_numpy(is_real),
    )
