"""Keeping pretrained weights as they are while new ones catch up."""

from transformers import PreTrainedModel, TrainerCallback, TrainerState


class FreezeEncoder(TrainerCallback):
    """For the first `steps` steps only the head is updated, and with `trains_embeddings` the token embeddings too.

    The gradients are computed and then dropped. Changing `requires_grad` on the way would break DDP and compilation.
    """

    def __init__(self, model: PreTrainedModel, steps: int, trains_embeddings: bool) -> None:
        self.model, self.steps, self.trains_embeddings = model, steps, trains_embeddings

    def on_pre_optimizer_step(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step < self.steps:
            embeddings = self.model.get_input_embeddings().weight
            for parameter in self.model.base_model.parameters():
                if not (self.trains_embeddings and parameter is embeddings):
                    parameter.grad = None
