"""What stands around a whole run: the claim on its folder, and the message for a lack of memory."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from ...errors import UsageError
from .plan import Plan

_LOCK = "_pcgmlm.lock"  # Trainer's pushes leave out what starts with an underscore


@contextmanager
def claimed_folder(plan: Plan) -> Iterator[None]:
    """No second run may write to `output_dir`. The system ends the lock with the process, however that ends."""
    if not (plan.trains and plan.checked.should_save) or plan.options.get("dry_run"):
        yield
        return
    output = Path(plan.checked.output_dir)
    made, lock = not output.exists(), FileLock(output / _LOCK, timeout=0)
    output.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"another run is writing to {output}; wait for it, or choose another --output_dir") from None
    try:
        if not plan.run.overwrite_output_dir:
            plan.past.refuse_to_replace(output)  # another may have ended since the plan was made
        yield
    finally:
        lock.release()
        with suppress(OSError):
            (output / _LOCK).unlink(missing_ok=True)
            if made:
                output.rmdir()  # if nothing was written


@contextmanager
def within_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        words = ("allocate memory", "not enough memory", "out of memory", "bad_alloc", "No executable batch size")
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)):
            raise
        args, smaller = plan.checked, "--size" if plan.options.get("size") else "the model"
        raise UsageError(
            f"the {args.device.type} ran out of memory, on batches of {args.train_batch_size:,} rows "
            f"({args.eval_batch_size:,} in evaluation) of up to {plan.options['max_seq_length']:,} tokens. Lower "
            "--per_device_train_batch_size and raise --gradient_accumulation_steps to match; or lower "
            f"--per_device_eval_batch_size, --max_seq_length or {smaller}; or pass --gradient_checkpointing"
        ) from error
