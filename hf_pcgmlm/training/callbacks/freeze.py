"""Keeping pretrained weights as they are while new ones catch up."""

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback, TrainerState


class FreezeEncoder(TrainerCallback):
    """For the first `steps` steps only the head is updated, and with `trains_embeddings` the token embeddings too.

    Over as many steps again, the encoder's updates grow to their full size. At full size from the start, they would
    undo much of what it knows, as training without a warm-up does.

    The updates are made and then scaled back. Changing `requires_grad` on the way would break DDP and compilation.
    """

    def __init__(self, model: PreTrainedModel, steps: int, trains_embeddings: bool) -> None:
        self.model, self.steps, self.trains_embeddings = model, steps, trains_embeddings
        self._before: list[tuple[Tensor, Tensor]] = []

    def on_pre_optimizer_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step < 2 * self.steps:
            trained = self.model.get_input_embeddings().weight if self.trains_embeddings else None
            frozen = (parameter for parameter in self.model.base_model.parameters() if parameter is not trained)
            self._before = [(parameter, parameter.detach().clone()) for parameter in frozen]

    @torch.no_grad()
    def on_optimizer_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        share = max(0, state.global_step + 1 - self.steps) / self.steps
        while self._before:
            parameter, before = self._before.pop()
            parameter.copy_(before.lerp_(parameter, share))
