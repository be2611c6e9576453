"""What the masked-LM and the T5 collator share: stream and keyed mode, and the shape of their output."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ...errors import UsageError
from ...pcg32 import PCG32
from ..tokenizing.vocabulary import Vocabulary
from .padding import Padded
from .seeding import EVAL_EPOCH, Seeding, keys_for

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
