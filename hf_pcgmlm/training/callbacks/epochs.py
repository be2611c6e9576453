"""Tells the sampler and the collator the epoch, also after a resume."""

from collections.abc import Sized

from transformers import DataCollator, TrainerCallback, TrainerState

from ..loader import BatchSampler


class SetEpoch(TrainerCallback):
    sampler: BatchSampler | None = None  # None where a subclass builds the data loader
    collator: DataCollator | None = None
    next_epoch = 0

    def on_train_begin(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        if self.sampler is None:
            self.next_epoch = int(state.epoch or 0)
        elif isinstance(self.sampler.dataset, Sized):
            self.next_epoch = state.global_step // self.sampler.steps_per_epoch()
        else:
            self.next_epoch = 0

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        if self.sampler is not None:
            self.sampler.epoch = self.next_epoch
        if set_epoch := getattr(self.collator, "set_epoch", None):
            set_epoch(self.next_epoch)
        self.next_epoch += 1
