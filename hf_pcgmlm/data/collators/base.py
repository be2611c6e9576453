"""What the masked-LM and the T5 collator share: stream and keyed mode, and the shape of their output."""

import copy
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from transformers import BatchEncoding

from ...errors import UsageError
from ...pcg32 import PCG32
from ..tokenizing.vocabulary import Vocabulary
from .padding import Padded
from .seeding import EVAL_EPOCH, Seeding, keys_for


class TrainingPosition(NamedTuple):
    """The point of a run that a batch belongs to."""

    seed: int  # for a collator without one
    epoch: int
    progress: float = 0.0  # from 0 at the first step to 1 at the last


class SeededCollator:
    """Subclasses are dataclasses with the fields below, and implement `_collate`."""

    recorded: ClassVar[tuple[str, ...]]  # the fields that decide the masks, and that a resume must not change
    tokenizer: Any
    pad_to_multiple_of: int | None
    return_tensors: str
    seed: int | None
    static: bool

    def _start(self) -> None:
        if self.return_tensors not in ("pt", "np"):
            raise UsageError(f"return_tensors must be 'pt' or 'np', got {self.return_tensors!r}")
        if self.pad_to_multiple_of is not None and self.pad_to_multiple_of < 1:
            raise UsageError(f"pad_to_multiple_of must be at least 1, got {self.pad_to_multiple_of}")
        if self.seed is not None and not isinstance(self.seed, int | np.integer):
            raise UsageError(f"seed must be a whole number or None, got {self.seed!r}")
        self._seeding = Seeding()
        self._moment: TrainingPosition | None = None
        self._tables = [Vocabulary(self.tokenizer)]  # in a list, so that pinned copies share a refresh

    def set_epoch(self, epoch: int) -> None:
        """Switch to keyed mode: a row's mask depends on the seed, this epoch and the row, and on nothing else."""
        self._seeding.set_epoch(epoch)

    def __call__(self, features: Sequence[Any], return_tensors: str | None = None) -> BatchEncoding:
        kind = return_tensors or self.return_tensors
        if kind not in ("pt", "np"):
            raise UsageError(f"return_tensors must be 'pt' or 'np', got {kind!r}")
        return self.torch_call(features) if kind == "pt" else self.numpy_call(features)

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
        epoch = self._moment.epoch if self._moment else self._seeding.epoch
        return 0 if self.static and epoch != EVAL_EPOCH else epoch

    def _source(self, batch: Padded) -> PCG32 | np.ndarray:
        epoch = self._epoch()
        if epoch is None:
            return self._seeding.stream(self.seed)
        seed = self.seed
        if seed is None:
            seed = self._moment.seed if self._moment else self._seeding.torch_seed
        return keys_for(batch, seed, epoch)

    def _pinned(self, moment: TrainingPosition) -> Self:
        twin = copy.copy(self)
        twin._moment = moment
        return twin


def at_position(collator: Any, moment: TrainingPosition) -> Any:
    """A view of our collator that stays at one moment, whatever is set on the original. Others are returned as is."""
    return collator._pinned(moment) if isinstance(collator, SeededCollator) else collator


def masking_settings(collator: Any, default_seed: int) -> dict[str, Any]:
    """All that decides a collator's masks, as JSON values."""
    if not isinstance(collator, SeededCollator):
        return {"collator": type(collator).__name__}
    ours = {name: getattr(collator, name) for name in collator.recorded}
    settings = {name: value.item() if isinstance(value, np.generic) else value for name, value in ours.items()}
    vocabulary = collator._vocabulary()
    return {
        **settings,
        "seed": default_seed if collator.seed is None else int(collator.seed),
        "vocab_size": vocabulary.size,
        "mask_token_id": vocabulary.mask_id,
        "special_ids": np.flatnonzero(vocabulary.is_special).tolist(),
    }
