"""Which positions of a batch the encoder works on, and how they line up for attention.

The encoder holds its tokens as one (N, D) matrix without padding. Attention alone needs rectangles, so rows of like
length are gathered into buckets for it. All indices are worked out once a forward pass, on the host.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_BUCKET_COST = 600_000  # the overhead of one more bucket on a CPU, as query x key x width products


@dataclass
class Grid:
    """Packed tokens laid out as one rectangle for each bucket."""

    shapes: list[tuple[int, int]]  # rows and length of each bucket
    token_at: Tensor | None = None  # for each slot; None where tokens and slots coincide
    slot_of: Tensor | None = None  # for each token

    def spread(self, x: Tensor) -> list[Tensor]:
        """(N, D) -> (rows, length, D) for each bucket. Spare slots repeat some token."""
        x = x if self.token_at is None else x.index_select(0, self.token_at)
        parts = x.split([rows * length for rows, length in self.shapes]) if len(self.shapes) > 1 else [x]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def collect(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `spread`."""
        x = torch.cat([part.flatten(0, 1) for part in parts]) if len(parts) > 1 else parts[0].flatten(0, 1)
        return x if self.slot_of is None else x.index_select(0, self.slot_of)


@dataclass
class Layout:
    shape: tuple[int, int]  # B, T
    keys: Grid
    visible: list[Tensor | None]  # for each bucket, which keys may be read: broadcasts to (rows, heads, queries, keys)
    kept: Tensor | None = None  # the flat positions of the N tokens; None for all
    wanted: Tensor | None = None  # the tokens whose output is needed; None for all
    queries: Grid | None = None  # `wanted` as a grid, where the last layer may skip the others
    _windows: dict[tuple[int, bool], list[Tensor | None]] = field(default_factory=dict)  # layers share them

    def pack(self, x: Tensor) -> Tensor:
        """(B, T, ...) -> (N, ...)"""
        x = x.flatten(0, 1)
        return x if self.kept is None else x.index_select(0, self.kept)

    def only_wanted(self, x: Tensor) -> Tensor:
        return x if self.wanted is None else x.index_select(0, self.wanted)

    def readable(self, window: int | None, pruned: bool, device: torch.device) -> list[Tensor | None]:
        """`visible`, less the keys that stand more than `window` columns from the query."""
        if window is None or window >= self.shape[1] - 1:
            return self.visible
        if (window, pruned) not in self._windows:
            columns = self.pack(torch.arange(self.shape[1], device=device).expand(self.shape))
            keys = self.keys.spread(columns)
            queries = self.queries.spread(self.only_wanted(columns)) if pruned and self.queries else keys
            near = (
                (q[:, None, :, None] - k[:, None, None, :]).abs() <= window for q, k in zip(queries, keys, strict=True)
            )
            self._windows[window, pruned] = list(map(_narrowed, self.visible, near))
        return self._windows[window, pruned]

    def unpack(self, x: Tensor) -> Tensor:
        """(N, D) -> (B, T, D), zero where there is padding."""
        if self.kept is not None:
            x = x.new_zeros(self.shape[0] * self.shape[1], x.shape[-1]).index_copy(0, self.kept, x)
        return x.unflatten(0, self.shape)


def _narrowed(visible: Tensor | None, near: Tensor) -> Tensor:
    if visible is None or not visible.is_floating_point():
        return near if visible is None else visible & near
    return visible.masked_fill(~near, torch.finfo(visible.dtype).min / 2)


def dense_layout(shape: tuple[int, int], mask: Tensor | None, wanted: Tensor | None = None) -> Layout:
    """Every position, padding too. `mask` is (B, T), (B, T, T), or (B, heads or 1, T, T) as stock takes it."""
    if mask is not None:
        additive = mask.ndim == 4 and mask.is_floating_point()
        mask = mask if additive else mask != 0
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    return Layout(shape, Grid([shape]), [mask], wanted=None if wanted is None else wanted.flatten().nonzero()[:, 0])


def _buckets(lengths: np.ndarray, width: int, split: bool) -> list[np.ndarray]:
    """The non-empty rows, cut into groups wherever the padding saved outweighs a bucket's overhead."""
    rows = np.flatnonzero(lengths)

    def cut(order: np.ndarray) -> list[np.ndarray]:  # longest first
        area = lengths[order] ** 2
        saved = (area[0] - area) * np.arange(len(order), 0, -1)
        best = int(saved.argmax())
        return cut(order[:best]) + cut(order[best:]) if saved[best] * width > _BUCKET_COST else [np.sort(order)]

    return cut(rows[np.argsort(-lengths[rows], kind="stable")]) if split else [rows]


def _grid(counts: np.ndarray, buckets: list[np.ndarray], device: torch.device) -> tuple[Grid, np.ndarray]:
    """A grid for tokens packed row by row, `counts` of them in each row; and each token's slot."""
    shapes = [(len(rows), max(1, int(counts[rows].max()))) for rows in buckets]
    first_slot, slots = np.zeros_like(counts), 0
    for rows, (count, length) in zip(buckets, shapes, strict=True):
        first_slot[rows] = slots + length * np.arange(count)
        slots += count * length
    tokens = np.arange(counts.sum())
    slot_of = tokens + np.repeat(first_slot - (np.cumsum(counts) - counts), counts)
    if slots == len(tokens) and (slot_of == tokens).all():
        return Grid(shapes), slot_of
    token_at = np.zeros(slots, np.int64)
    token_at[slot_of] = tokens
    return Grid(shapes, _send(token_at, device), _send(slot_of, device)), slot_of


def _send(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def packed_layout(real: np.ndarray, wanted: np.ndarray | None, only: bool, width: int, device: torch.device) -> Layout:
    """The real tokens and the wanted ones, from (B, T) flags. A wanted padded position reads, and is never read."""
    kept = real if wanted is None else real | wanted
    if not kept.any():
        kept = np.ones_like(real)
    lengths = kept.sum(1)
    buckets = _buckets(lengths, width, split=device.type == "cpu")
    keys, slot_of = _grid(lengths, buckets, device)
    sizes = [rows * length for rows, length in keys.shapes]
    readable = np.zeros(sum(sizes), bool)
    readable[slot_of] = real[kept]
    visible = [
        None if part.all() else _send(part.reshape(rows, 1, 1, length), device)
        for part, (rows, length) in zip(np.split(readable, np.cumsum(sizes[:-1], dtype=int)), keys.shapes, strict=True)
    ]
    layout = Layout((real.shape[0], real.shape[1]), keys, visible)
    if not kept.all():
        layout.kept = _send(np.flatnonzero(kept), device)
    if wanted is not None and only:
        layout.wanted = _send(np.flatnonzero(wanted[kept]), device)
        if wanted.any():
            layout.queries = _grid(wanted.sum(1), buckets, device)[0]
    return layout
