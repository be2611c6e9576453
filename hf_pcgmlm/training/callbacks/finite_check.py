"""Stops a run whose loss or gradient is not finite, before anything of it is saved."""

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ...errors import UsageError
from ..distributed import max_over_ranks

_NEVER = 2**62


class FiniteCheck(TrainerCallback):
    """Notes the first bad step on the device, and reads that only when the run logs, evaluates, saves or ends."""

    def __init__(self, scaled: bool) -> None:
        self.scaled = scaled  # a gradient scaler overflows on purpose, and skips that step
        self.first: Tensor | None = None

    def note(self, value: Tensor, step: int) -> None:
        value = value.to_local() if hasattr(value, "to_local") else value
        found = torch.where(value.detach().isfinite().all(), _NEVER, step + 1)
        self.first = found if self.first is None else torch.minimum(self.first, found)

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.first = None

    def on_pre_optimizer_step(
        self, _: object, state: TrainerState, *__: object, model: nn.Module, **___: object
    ) -> None:
        grads = [p.grad for p in model.parameters() if p.grad is not None and not p.grad.is_sparse]
        if grads and not self.scaled:
            local = [grad.to_local() if hasattr(grad, "to_local") else grad for grad in grads]
            self.note(torch.nn.utils.get_total_norm(local), state.global_step)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.is_hyper_param_search:  # a trial that diverges must fail alone, by its objective
            return
        due = control.should_log or control.should_evaluate or control.should_save or control.should_training_stop
        if due and (step := -max_over_ranks(-(_NEVER if self.first is None else int(self.first)))) != _NEVER:
            raise UsageError(
                f"the loss or its gradient was not finite at step {step}, so the run stopped. Nothing was saved "
                f"since then, and earlier checkpoints are untouched. Try a learning rate below {args.learning_rate:g}"
                + (", or --bf16 for --fp16" if args.fp16 else "")
            )

    on_epoch_end = on_step_end
