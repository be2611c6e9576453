"""What the trainers read from `TrainingArguments`, and which settings they refuse."""

import logging
import os
import sys
from typing import Self

import torch
from transformers import TrainingArguments
from transformers.utils import is_in_notebook

from ..errors import UsageError, as_usage_error
from ..options.base import Values
from ..options.training import DEFAULT_OPTIMIZER, LOWER_IS_BETTER, MUON, trainer_option_names
from .objectives import Objective

HALF_WEIGHTS = "float16 weights cannot be trained: Adam's sums underflow in them. Keep them float32, and pass --fp16"
logger = logging.getLogger(__name__)


class OneGpuArguments(TrainingArguments):
    """Arguments for one GPU. Without a launcher, `Trainer` would use all through `DataParallel`, which is slow."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


def idle_gpus() -> int:
    return 0 if "LOCAL_RANK" in os.environ else max(0, torch.cuda.device_count() - 1)


class Secret(str):
    """A Hub token that is pickled as None, because `Trainer` saves and uploads a pickle of its arguments."""

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object = None) -> Self:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        return "'<hidden>'"


def sampling_strategy(args: TrainingArguments) -> str:
    older = "group_by_length" if getattr(args, "group_by_length", False) else "random"
    return getattr(args, "train_sampling_strategy", older)


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def set_direction_of_best_metric(args: TrainingArguments, eval_dataset: object) -> None:
    """Correct `greater_is_better` for this package's metrics. `TrainingArguments` sets it for all but a loss."""
    name = (args.metric_for_best_model or "").removeprefix("eval_")
    prefixes = ["", *(f"{key}_" for key in eval_dataset)] if isinstance(eval_dataset, dict) else [""]
    if any(name.removeprefix(prefix) in LOWER_IS_BETTER[1:] for prefix in prefixes):
        args.greater_is_better = False
    elif args.greater_is_better and name.endswith(LOWER_IS_BETTER[1:]) and "neg" not in name:
        logger.warning("A higher %s counts as better; if it is not, set greater_is_better=False.", name)


def refuse_unsupported(args: TrainingArguments, objective: Objective, custom_loss: bool = False) -> None:
    parallelism, strategy = args.parallelism_config, sampling_strategy(args)
    refusals = {
        "several GPUs in one process; use `accelerate launch`, or set CUDA_VISIBLE_DEVICES": args.n_gpu > 1,
        "split_batches or dispatch_batches, since it shards the batches itself": (
            args.accelerator_config.split_batches or args.accelerator_config.dispatch_batches
        ),
        "dataloader_in_order=False": not getattr(args, "dataloader_in_order", True),
        "tensor, context or sequence parallelism": getattr(parallelism, "non_data_parallel_size", 1) > 1,
        f"train_sampling_strategy={strategy!r}": strategy not in ("random", "sequential", "group_by_length"),
        f"label smoothing or compute_loss_func with the objective {objective.name}": (
            objective.owns_loss and (args.label_smoothing_factor or custom_loss)
        ),
    }
    for setting, is_set in refusals.items():
        if is_set:
            raise UsageError(f"PCGMLMTrainer does not support {setting}")


def training_arguments(values: Values) -> TrainingArguments:
    """Build the arguments. The defaults of `disable_tqdm` and `use_cpu` depend on the machine, so no run saves them."""
    keywords: dict[str, object] = {} if sys.stderr.isatty() or is_in_notebook() else {"disable_tqdm": True}
    if not torch.accelerator.is_available():
        keywords["use_cpu"] = True  # without it, launched processes would each train alone
    keywords |= {name: values[name] for name in trainer_option_names() if values.get(name) is not None}
    if keywords["optim"] == MUON:  # Trainer does not know it, and is given the optimizer itself
        keywords["optim"] = DEFAULT_OPTIMIZER
    with as_usage_error("TrainingArguments", ValueError, ImportError, OSError):
        return (OneGpuArguments if idle_gpus() else TrainingArguments)(**keywords)
