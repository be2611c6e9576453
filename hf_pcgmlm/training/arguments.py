"""What `PCGMLMTrainer` reads from its arguments, and what it refuses."""

from typing import Any

from ..errors import UsageError
from ..objectives.base import Objective


def sampling_strategy(args: Any) -> str:
    older = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    return getattr(args, "train_sampling_strategy", older)


def data_seed(args: Any) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def refuse_unsupported(args: Any, objective: Objective, custom_loss: bool = False) -> None:
    parallelism = getattr(args, "parallelism_config", None)
    refusals = {
        "several GPUs in one process; use `accelerate launch`, or set CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "split_batches or dispatch_batches, since it deals the batches itself": (
            args.accelerator_config.split_batches or args.accelerator_config.dispatch_batches
        ),
        "dataloader_in_order=False": not getattr(args, "dataloader_in_order", True),
        "tensor, context or sequence parallelism": getattr(parallelism, "non_data_parallel_size", 1) > 1,
        f"train_sampling_strategy={sampling_strategy(args)!r}": (
            sampling_strategy(args) not in ("random", "sequential", "group_by_length")
        ),
        f"label smoothing or compute_loss_func with the objective {objective.name}": (
            objective.owns_loss and (args.label_smoothing_factor or custom_loss)
        ),
    }
    for what, asked in refusals.items():
        if asked:
            raise UsageError(f"PCGMLMTrainer does not support {what}")
