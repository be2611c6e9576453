"""Where a collator's randomness comes from: one running stream, or a key for each sequence."""

import os
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ...errors import UsageError
from ...pcg32 import PCG32, absorb_each, hash_ints, row_keys, to_word
from .padding import Padded

EVAL_EPOCH = 2**64 - 1
_KEYED, _EPOCH, _SEED, _HAS_PROGRESS, _PROGRESS, _LAUNCHES = range(6)
_WORKER_SLOTS = 256
_seed_at_fork: int | None = None


def _remember_seed() -> None:
    global _seed_at_fork
    _seed_at_fork = torch.initial_seed()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_remember_seed)


def _rank() -> int:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ.get("RANK", 0))


def keys_for(batch: Padded, seed: int, epoch: int) -> np.ndarray:
    """Each sequence's seed in keyed mode."""
    keys = row_keys(to_word(hash_ints(seed, epoch)), batch.columns["input_ids"], batch.real)
    present = [key is not None for key in batch.mask_keys]
    if any(present):
        absorb_each(keys, np.array([(key or 0) % 2**64 for key in batch.mask_keys], np.uint64), np.array(present))
    return keys


class Seeding:
    """A collator's random state. The epoch is kept in shared memory, so that running workers see it change."""

    def __init__(self) -> None:
        self._shared = torch.zeros(_LAUNCHES + _WORKER_SLOTS, dtype=torch.int64, device="cpu").share_memory_()
        self._stream: PCG32 | None = None
        self._stream_owner: tuple[int, int | None, int] | None = None
        self._first_probe: float | None = None
        self._parent = (_rank(), torch.initial_seed())
        self._unpickled_in: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_parent": (_rank(), torch.initial_seed())}
        return {name: value for name, value in state.items() if name not in ("_words", "_own_rank", "_probe")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _unpickled_in=os.getpid())
        self._shared.share_memory_()  # a worker's is shared already; a plain copy gets memory of its own

    @cached_property
    def _words(self) -> np.ndarray:
        return self._shared.numpy().view(np.uint64)

    @cached_property
    def _own_rank(self) -> int:
        return self._main_process()[0]

    @cached_property
    def _probe(self) -> torch.Tensor:
        return torch.empty((), dtype=torch.int64, device="cpu")

    def _main_process(self) -> tuple[int, int]:
        """The rank and torch's seed outside the workers, each of which torch seeds anew."""
        if get_worker_info() is None:
            return _rank(), torch.initial_seed()
        if self._unpickled_in == os.getpid() or _seed_at_fork is None:
            return self._parent
        return _rank(), _seed_at_fork

    def set_epoch(self, epoch: int) -> None:
        if not isinstance(epoch, int | np.integer) or not 0 <= epoch <= EVAL_EPOCH:
            raise UsageError(f"the epoch must be a whole number from 0 to 2**64 - 1, got {epoch!r}")
        words = self._words
        words[_EPOCH], words[_SEED] = epoch, self._main_process()[1]
        words[_KEYED] = 1

    @property
    def epoch(self) -> int | None:
        words = self._words
        return int(words[_EPOCH]) if words[_KEYED] else None

    @property
    def torch_seed(self) -> int:
        """The seed of keyed mode where the collator has none."""
        return int(self._words[_SEED]) if self.epoch is not None else self._main_process()[1]

    def set_progress(self, progress: float) -> None:
        self._words.view(np.float64)[_PROGRESS] = progress
        self._words[_HAS_PROGRESS] = 1

    @property
    def progress(self) -> float | None:
        return float(self._words.view(np.float64)[_PROGRESS]) if self._words[_HAS_PROGRESS] else None

    def stream(self, seed: int | None) -> PCG32:
        """This process's running generator. No two ranks, workers or launches of a worker share one."""
        worker, rank = get_worker_info(), self._own_rank
        probe = None
        if seed is None:
            seed = torch.default_generator.initial_seed()
            # Reseeding torch with the same number can only be detected by its first draw being repeated.
            probe = self._probe.random_().item()
        owner = (rank, None if worker is None else os.getpid(), seed)
        if self._stream is None or owner != self._stream_owner or (probe is not None and probe == self._first_probe):
            if worker is not None:
                slot = _LAUNCHES + worker.id % _WORKER_SLOTS
                self._words[slot] += 1
                launch = int(self._words[slot]) if probe is None else 0  # torch reseeds each launch by itself
                seed = hash_ints(seed, rank, worker.id, launch)
            elif rank:
                seed = hash_ints(seed, rank)
            self._stream, self._stream_owner, self._first_probe = PCG32(seed), owner, probe
        return self._stream
