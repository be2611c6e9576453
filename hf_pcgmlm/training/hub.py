"""Pushing to the Hub. A push is a list of the files that a save wrote, never a folder that may hold others."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from pathlib import Path

from huggingface_hub import CommitOperationAdd, create_commit, run_as_future
from transformers import TrainingArguments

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
