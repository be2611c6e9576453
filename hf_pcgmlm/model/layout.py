"""Which positions of a batch the encoder works on, and how they line up for attention.

The encoder holds its tokens as one (N, D) matrix without padding. Attention alone needs rectangles. A layout holds the
indices that lead from one to the other, and they are computed on the host.
"""

from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pcgmlm_runtime.arrays import offsets_of, ranges


@dataclass
class Grid:
    """Packed tokens laid out as one rectangle for each bucket."""

    shapes: list[tuple[int, int]]  # the number of sequences and their length, for each bucket
    token_at: Tensor | None = None  # for each slot; None where tokens and slots coincide
    slot_of: Tensor | None = None  # for each token

    def spread(self, x: Tensor) -> list[Tensor]:
        """(N, D) -> (sequences, length, D) for each bucket. Unused slots repeat some token."""
        x = x if self.token_at is None else x.index_select(0, self.token_at)
        parts = x.split([count * length for count, length in self.shapes]) if len(self.shapes) > 1 else [x]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def collect(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `spread`."""
        x = torch.cat([part.flatten(0, 1) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, 1)
        return x if self.slot_of is None else x.index_select(0, self.slot_of)


@dataclass
class Layout:
    shape: tuple[int, int]  # B, T
    keys: Grid
    visible: list[Tensor | None]  # each bucket's mask, which broadcasts to (sequences, heads, queries, keys)
    kept: Tensor | None = None  # the flat positions of the N tokens; None for all
    wanted: Tensor | None = None  # the tokens whose output is needed; None for all
    queries: Grid | None = None  # `wanted` as a grid, where the last layer's attention may skip the others
    # A rounded layout has one bucket, with several sequences to a row, and filler tokens that repeat the first token.
    bounds: Tensor | None = None  # int32: where each sequence or run of filler tokens starts, and then N
    owners: Tensor | None = None  # (rows, length): each token's sequence; None where each row is one whole sequence
    is_real: Tensor | None = None  # for each of `wanted`, False if it is a filler token
    # For the CPU kernels: where each sequence starts, and then N. None unless each is a run of real tokens.
    offsets: np.ndarray | None = None
    _masks: dict[tuple[int | None, bool], list[Tensor | None]] = field(default_factory=dict)  # layers share them

    @property
    def lengths_differ(self) -> bool:
        return self.offsets is not None and bool(np.diff(self.offsets, 2).any())

    def pack(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)"""
        x = x.flatten(0, 1)
        return x if self.kept is None else x.index_select(0, self.kept)

    def only_wanted(self, x: Tensor) -> Tensor:
        return x if self.wanted is None else x.index_select(0, self.wanted)

    def query_tokens(self, x: Tensor, prune: bool) -> Tensor:
        """The tokens that need a query."""
        return self.only_wanted(x) if prune and self.queries is not None else x

    def unpack(self, x: Tensor) -> Tensor:
        """(N, D) -> (B, T, D), zero where there is padding."""
        assert self.bounds is None, "filler tokens have no place in the batch"
        if self.kept is not None:
            x = x.new_zeros(self.shape[0] * self.shape[1], x.shape[-1]).index_copy(0, self.kept, x)
        return x.unflatten(0, self.shape)

    def masks(self, window: int | None, pruned: bool, device: torch.device) -> list[Tensor | None]:
        """`visible`, less the keys of other sequences and those more than `window` positions from the query."""
        if window is not None and window >= (self.shape[1] if self.bounds is None else self.keys.shapes[0][1]) - 1:
            window = None
        if window is None and self.owners is None:
            return self.visible
        if (masks := self._masks.get((window, pruned))) is None:
            masks = self.visible if self.owners is None else [_pairs(self.owners, self.owners) == 0]
            if window is not None:
                columns = self.pack(torch.arange(self.shape[1], device=device).expand(self.shape))
                keys = self.keys.spread(columns)
                queries = self.queries.spread(self.only_wanted(columns)) if pruned and self.queries else keys
                masks = [
                    narrowed(x, _pairs(q, k).abs() <= window) for x, q, k in zip(masks, queries, keys, strict=True)
                ]
            if not torch.compiler.is_compiling():  # which finds the repeats by itself
                self._masks[window, pruned] = masks
        return masks

    def is_banded(self, window: int | None) -> bool:
        """Return whether the sequences are so long that attention should work on blocks of `window` queries."""
        hides_only_keys = all(x is None or (x.dtype == torch.bool and x.shape[1:3] == (1, 1)) for x in self.visible)
        longest = max(length for _, length in self.keys.shapes)
        return bool(window and longest > 4 * window and hides_only_keys and self.owners is None)

    def banded_masks(self, window: int, device: torch.device) -> list[Tensor | None]:
        """Return each bucket's mask for the blocks that `in_blocks` makes."""
        if (masks := self._masks.get((-window, False))) is None:
            numbers = torch.arange(self.shape[1], device=device) + window + 1  # too far from 0, which hides a key
            masks, buckets = [], self.keys.spread(self.pack(numbers.expand(self.shape)))
            for columns, visible in zip(buckets, self.visible, strict=True):
                keys = in_blocks(columns if visible is None else columns * visible[:, 0, 0], window, True)
                masks.append(_pairs(in_blocks(columns, window, False), keys).abs() <= window)
            if not torch.compiler.is_compiling():
                self._masks[-window, False] = masks
        return masks

    def sent(self, device: torch.device) -> "Layout":
        """A copy on the device."""
        parts = (getattr(self, each.name) for each in fields(self) if each.name != "_masks")
        return Layout(*(_send_part(part, device) for part in parts))


def _send_part(part: Any, device: torch.device) -> Any:
    if isinstance(part, Grid):
        return Grid(part.shapes, send(part.token_at, device), send(part.slot_of, device))
    return [send(mask, device) for mask in part] if isinstance(part, list) else send(part, device)


def send(value: Any, device: torch.device) -> Any:
    """Copy a tensor to the device without making the host wait. Any other value is returned as it is."""
    if not isinstance(value, Tensor):
        return value
    if device.type == "cuda" and value.device.type == "cpu":
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device)


def _pairs(queries: Tensor, keys: Tensor) -> Tensor:
    """The differences, as (sequences, 1, queries, keys)."""
    return queries[:, None, :, None] - keys[:, None, None, :]


def in_blocks(x: Tensor, size: int, with_neighbours: bool) -> Tensor:
    """(sequences, T, ...) -> (blocks, size, ...), or with the block before and after each, (blocks, 3 * size, ...)."""
    margin = size if with_neighbours else 0
    blocks = F.pad(x, [0, 0] * (x.ndim - 2) + [margin, margin + -x.shape[1] % size]).unflatten(1, (-1, size))
    return (torch.cat([blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]], 2) if margin else blocks).flatten(0, 1)


def narrowed(visible: Tensor | None, allowed: Tensor) -> Tensor:
    if visible is None or not visible.is_floating_point():
        return allowed if visible is None else visible & allowed
    return visible.masked_fill(~allowed, torch.finfo(visible.dtype).min / 2)


def dense_layout(
    shape: tuple[int, int], mask: Tensor | None, wanted: Tensor | None = None, owners: Tensor | None = None
) -> Layout:
    """Every position, padding too. `mask` is (B, T), (B, T, T), or (B, heads or 1, T, T) as in transformers.

    `owners` numbers the sequence of each position, in a batch of concatenated sequences.
    """
    if mask is not None:
        additive = mask.ndim == 4 and mask.is_floating_point()
        mask = mask if additive else mask != 0
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    if owners is not None:
        mask = narrowed(mask, _pairs(owners, owners) == 0)
    return Layout(shape, Grid([shape]), [mask], wanted=None if wanted is None else wanted.flatten().nonzero()[:, 0])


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
