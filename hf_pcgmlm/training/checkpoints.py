"""A trainer's checkpoints: checking one before a resume, deleting old ones, and pushing one to the Hub.

A push is a list of the files that a save wrote, never a folder that may hold others.
"""

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path

import torch
from huggingface_hub import CommitOperationAdd, create_commit, run_as_future
from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import UsageError
from ..model.base import complete_state_dict
from ..model.checkpoint import weight_shapes
from ..options.record import list_checkpoints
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


TRAINING_ARGUMENTS = "training_args.bin"  # a pickle that Trainer saves beside every model


def files_in(folder: Path) -> dict[str, Path]:
    """Return every file under a folder that was just written, by its name in a repository."""
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def push_files(files: Mapping[str, Path], repo_id: str, args: TrainingArguments, message: str) -> None:
    """Upload these files in one commit, so that no revision holds a part of a model."""
    operations = [CommitOperationAdd(name, path) for name, path in files.items()]
    create_commit(repo_id, operations, commit_message=message, token=args.hub_token, revision=args.hub_revision)


def copy_files(source: Path, names: Collection[str], target: Path) -> None:
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def push_checkpoint(
    checkpoint: Path, write_model: Callable[[Path], None], repo_id: str, args: TrainingArguments
) -> Future[None]:
    """Start to upload the model that `write_model` writes, and the checkpoint too if `hub_strategy` asks for it.

    Both are copied first, because training goes on and may delete the checkpoint during the upload.
    """
    snapshot = tempfile.TemporaryDirectory(prefix="pcgmlm-push-")
    folder = Path(snapshot.name)
    write_model(folder)
    if args.hub_strategy == "checkpoint":
        shutil.copytree(checkpoint, folder / "last-checkpoint")
    elif args.hub_strategy == "all_checkpoints":
        shutil.copytree(checkpoint, folder / checkpoint.name)

    def upload() -> None:
        with snapshot:
            if files := files_in(folder):  # a sharded checkpoint holds no whole model
                push_files(files, repo_id, args, f"Training in progress, {checkpoint.name}")

    return run_as_future(upload)
