"""What the masked-LM and the T5 collator share: where their randomness comes from, and the shape of their batches."""

import copy
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ...errors import UsageError
from ...pcg32 import PCG32, absorb_each, hash_ints, row_keys, to_word
from ..tokenizing.vocabulary import Vocabulary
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


Collator = TypeVar("Collator")


class TrainingPosition(NamedTuple):
    """The point of a run that a batch belongs to."""

    seed: int  # used if the collator has none
    epoch: int
    progress: float = 0.0  # from 0 at the first step to 1 at the last


class SeededCollator:
    """Subclasses are dataclasses with the fields below, and implement `_collate`."""

    recorded: ClassVar[tuple[str, ...]]  # the fields that decide the masks, and that a resume must not change
    tokenizer: PreTrainedTokenizerBase
    pad_to_multiple_of: int | None
    return_tensors: str
    seed: int | None
    static: bool
    _position: TrainingPosition | None = None  # set on the copies that `at_position` makes

    def _set_up(self) -> None:
        self._tensor_type()
        if self.pad_to_multiple_of is not None and self.pad_to_multiple_of < 1:
            raise UsageError(f"pad_to_multiple_of must be at least 1, got {self.pad_to_multiple_of}")
        if self.seed is not None and not isinstance(self.seed, int | np.integer):
            raise UsageError(f"seed must be a whole number or None, got {self.seed!r}")
        self._seeding = Seeding()
        self._tables = [Vocabulary(self.tokenizer)]  # in a list, so that the copies of `at_position` share a refresh

    def set_epoch(self, epoch: int) -> None:
        """Switch to keyed mode: a mask then depends only on the seed, this epoch and the example."""
        self._seeding.set_epoch(epoch)

    def _tensor_type(self, requested: str | None = None) -> str:
        kind = requested or self.return_tensors
        if kind not in ("pt", "np"):
            raise UsageError(f"return_tensors must be 'pt' or 'np', got {kind!r}")
        return kind

    def __call__(self, features: Sequence[Any], return_tensors: str | None = None) -> BatchEncoding:
        return self.torch_call(features) if self._tensor_type(return_tensors) == "pt" else self.numpy_call(features)

    def torch_call(self, examples: Sequence[Any]) -> BatchEncoding:
        return BatchEncoding({name: torch.from_numpy(array) for name, array in self._collate(examples).items()})

    def numpy_call(self, examples: Sequence[Any]) -> BatchEncoding:
        return BatchEncoding(self._collate(examples))

    def _collate(self, examples: Sequence[Any]) -> dict[str, np.ndarray]:
        raise NotImplementedError

    def _vocabulary(self) -> Vocabulary:
        known = self._tables[0]
        if known.tokenizer is not self.tokenizer or known.size != len(self.tokenizer):
            self._tables[0] = Vocabulary(self.tokenizer)
        return self._tables[0]

    def _epoch(self) -> int | None:
        epoch = self._position.epoch if self._position else self._seeding.epoch
        return 0 if self.static and epoch != EVAL_EPOCH else epoch

    def _source(self, batch: Padded) -> PCG32 | np.ndarray:
        epoch = self._epoch()
        if epoch is None:
            return self._seeding.stream(self.seed)
        seed = self.seed
        if seed is None:
            seed = self._position.seed if self._position else self._seeding.torch_seed
        return keys_for(batch, seed, epoch)


def at_position(collator: Collator, position: TrainingPosition) -> Collator:
    """A copy of a seeded collator that ignores later `set_epoch` calls. Any other collator is returned as it is."""
    if not isinstance(collator, SeededCollator):
        return collator
    pinned = copy.copy(collator)
    pinned._position = position
    return pinned


def masking_settings(collator: object, default_seed: int) -> dict[str, Any]:
    """Everything that decides a collator's masks, as JSON values."""
    if not isinstance(collator, SeededCollator):
        return {"collator": type(collator).__name__}
    values = {name: getattr(collator, name) for name in collator.recorded}
    settings = {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}
    vocabulary = collator._vocabulary()
    return {
        **settings,
        "seed": default_seed if collator.seed is None else int(collator.seed),
        "vocab_size": vocabulary.size,
        "mask_token_id": vocabulary.mask_id,
        "special_ids": np.flatnonzero(vocabulary.is_special).tolist(),
    }
