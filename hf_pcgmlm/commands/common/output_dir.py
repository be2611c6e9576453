"""The output folder of a run: no model in it is lost, and no second run writes to it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import TrainingArguments

from ...config.record import list_checkpoints
from ...config.resolve import RunConfig
from ...errors import UsageError, as_usage_error
from ...utils.atomic import holds_model

_LOCK = "_pcgmlm.lock"


def resumes_in_place(config: RunConfig) -> bool:
    """Is the resumed checkpoint in the run's own output folder?"""
    return (
        config.checkpoint is not None
        and config.checkpoint.resolve().parent == Path(config.trainer.output_dir).resolve()
    )


def _refuse_to_replace(config: RunConfig) -> None:
    output = Path(config.trainer.output_dir)
    if config.run.overwrite_output_dir or resumes_in_place(config):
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
def lock_output_dir(config: RunConfig, args: TrainingArguments) -> Iterator[None]:
    """The system releases the lock with the process, however that ends."""
    writes = config.saves_model and not config.run.dry_run
    if writes:
        _refuse_to_replace(config)
    if not (writes and args.should_save):
        yield
        return
    output = Path(config.trainer.output_dir)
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
        _refuse_to_replace(config)  # another run may have ended just before the lock was taken
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (output / _LOCK).unlink(missing_ok=True)
            if is_new:
                output.rmdir()  # succeeds only if nothing was written
