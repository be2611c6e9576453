"""Checking a checkpoint before a resume, and deleting old ones."""

from pathlib import Path

import torch
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..config.record import list_checkpoints
from ..errors import UsageError
from ..model.io.loading import weight_shapes
from ..model.io.tensor_names import complete_state_dict
from ..utils.atomic import discard

_NAMES = {"initial_lr": "learning_rate", "weight_decay": "weight_decay", "betas": "adam_betas", "eps": "adam_epsilon"}


class OnResume(TrainerCallback):
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        state.compute_steps(args, state.max_steps)  # Trainer would keep the checkpoint's logging and saving intervals
        if state.global_step >= state.max_steps:
            control.should_training_stop = True


def check_weights(checkpoint: Path, model: nn.Module) -> None:
    """Refuse a checkpoint that lacks one of the model's tensors, unless it holds only an adapter."""
    if any(checkpoint.rglob("adapter_config.json")):
        return
    complete_state_dict(model, stored := weight_shapes(checkpoint))
    for name, parameter in model.named_parameters():
        if tuple(stored.get(name, [-1])) != parameter.shape:
            found = f"has shape {tuple(stored[name])}" if name in stored else "is missing"
            raise UsageError(
                f"{checkpoint / 'model.safetensors'}: {name} {found}; the model needs {tuple(parameter.shape)}"
            )


def optimizer_settings(optimizer: torch.optim.Optimizer | None) -> dict[str, object]:
    """Return the settings that loading an optimizer's state replaces, whatever the arguments say."""
    groups = [group for group in getattr(optimizer, "param_groups", []) if group["params"]]
    found = {name: groups[0][key] for key, name in _NAMES.items() if groups and key in groups[0]}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in found.items() if not torch.is_tensor(x)}


def delete_old_checkpoints(latest: Path, limit: int | None, best: str | None, kept_step: int | None) -> None:
    """Keep `limit` checkpoints, the latest and the best among them. That of `kept_step` stays and does not count."""
    counted = [path for path in list_checkpoints(latest.parent) if path.name != f"checkpoint-{kept_step}"]
    others = [path for path in counted if path.name not in (latest.name, best and Path(best).name)]
    for path in others[: max(0, len(counted) - limit)] if limit and limit > 0 else ():
        discard(path)
