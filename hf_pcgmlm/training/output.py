"""The output folder of a run: no model in it is lost, no second run writes to it, and the model appears all at once."""

import dataclasses
import filecmp
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import PreTrainedModel, TrainingArguments

from ..errors import UsageError, as_usage_error
from ..model.checkpoint import Checkpoint, weight_shapes
from ..options.record import list_checkpoints
from ..options.training import TrainingOptions
from ..reports.cards import CARD, CURVE, Card
from ..utils.atomic import holds_model, model_directory
from ..utils.display import json_text
from .base import BaseTrainer
from .checkpoints import TRAINING_ARGUMENTS, files_in, push_files

_LOCK = "_pcgmlm.lock"


def resumes_in_place(options: TrainingOptions) -> bool:
    """Return whether the resumed checkpoint is in the run's own output folder."""
    return options.checkpoint is not None and options.checkpoint.resolve().parent == Path(options.output_dir).resolve()


def _refuse_to_replace(options: TrainingOptions) -> None:
    output = Path(options.output_dir)
    if options.overwrite_output_dir or resumes_in_place(options):
        return
    if list_checkpoints(output) and not (output / "README.md").exists():
        raise UsageError(
            f"{output} holds the checkpoints of an unfinished run; "
            "continue it with --resume_from_checkpoint true, or start over with --overwrite_output_dir"
        )
    if holds_model(output):
        raise UsageError(f"{output} already holds a model; choose another --output_dir, or pass --overwrite_output_dir")
    for path in (output / "config.json", output / "README.md"):
        if path.exists():
            raise UsageError(f"the model's {path.name} would replace {path}; choose another --output_dir")


@contextmanager
def lock_output_dir(options: TrainingOptions, args: TrainingArguments) -> Iterator[None]:
    """The system releases the lock with the process, however that ends."""
    writes = options.saves_model and not options.dry_run
    if writes:
        _refuse_to_replace(options)
    if not (writes and args.should_save):
        yield
        return
    output = Path(options.output_dir)
    is_new, lock = not output.exists(), FileLock(output / _LOCK, timeout=0)
    with as_usage_error("output_dir", OSError):
        output.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise UsageError(
                f"another run is writing to {output}; wait for it, or choose another --output_dir"
            ) from None
    try:
        _refuse_to_replace(options)  # another run may have ended just before the lock was taken
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (output / _LOCK).unlink(missing_ok=True)
            if is_new:
                output.rmdir()  # succeeds only if nothing was written


def _is_saved_already(options: TrainingOptions, staged: Path, output: Path) -> bool:
    """Return whether a finished run was resumed to no effect, so that its card and its results should stay."""
    names = ["config.json", *(path.name for path in staged.glob("*.safetensors"))]
    is_same = filecmp.cmpfiles(staged, output, names, shallow=False)[0] == names and (output / "README.md").exists()
    changes_card = options.was_given("license", "language", "test_file")
    return is_same and resumes_in_place(options) and not changes_card


def save_model(
    options: TrainingOptions,
    trainer: BaseTrainer,
    card: Card,
    results: Mapping[str, object],
    head_class: type[PreTrainedModel] | None = None,
) -> None:
    """Write the model, its tokenizer, its card and a JSON file for each of the `results`. Then push, if asked to.

    With `head_class`, the model is saved as that class, with the head that its source had.
    """
    args, output, best = trainer.args, Path(options.output_dir), trainer.state.best_model_checkpoint
    with model_directory(output) as staged:
        trainer.save_whole(str(staged))
        weight_shapes(staged)  # raises if a sharding engine has kept the weights to itself
        (staged / TRAINING_ARGUMENTS).unlink(missing_ok=True)  # the card has the command
        trainer.untrained.write(staged)
        if head_class:
            model = Checkpoint(str(staged)).load(head_class)
            for path in staged.glob("model*.safetensors*"):
                path.unlink()
            model.save_pretrained(staged, save_original_format=model.config.model_type != "bert")
        pushed = [*files_in(staged), CARD, CURVE]
        if not _is_saved_already(options, staged, output):
            state = dataclasses.asdict(trainer.state) | {"best_model_checkpoint": best and Path(best).name}
            for name, content in {**results, "trainer_state": state}.items():
                (staged / f"{name}.json").write_text(json_text(content))
            card.write(staged, trainer.state.log_history)
    if args.push_to_hub and trainer.is_world_process_zero():
        files = {name: output / name for name in pushed if (output / name).is_file()}
        with as_usage_error(f"the model is saved in {output}, but the push failed", Exception):
            push_files(files, trainer.hub_model_id, args, "End of training")
