"""One run of a comparison: `finetune`, then the saved model's speed and its result on each scored example."""

import math
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch

from ...config.defaults import FINETUNING
from ...config.options import Values
from ...config.record import discard_checkpoints
from ...errors import UsageError
from ...model.io.loading import ModelSource
from ...training.classifier import predictor_of, sequence_logits
from ...utils.display import describe
from ..common.objects import restoring_process_state
from ..common.predictors import items_per_second
from ..common.pretrained import load_classifier
from ..common.result import RunResult
from ..finetune.command import HOOKS, run_finetuning
from .store import RunRecord


def _score(result: RunResult, prefix: str, metric: str) -> float | None:
    """Return the metric on the validation set or the test set, or None if the run had no such set."""
    if not math.isfinite(result.get(f"{prefix}_loss", 0.0)):
        raise UsageError("the fine-tuned model's loss is not finite; lower the learning rate")
    return result.get(f"{prefix}_{metric}")


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu with {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


@restoring_process_state()
def fine_tune_and_measure(source: ModelSource, options: Values, shows_data: bool) -> tuple[RunRecord, np.ndarray]:
    """Return the run's record, and its outcomes on the test set or else the validation set."""
    start, hooks = time.perf_counter(), {name: options[name] for name in HOOKS if name in options}
    result = run_finetuning(source, {name: x for name, x in options.items() if name not in hooks}, hooks, shows_data)
    sequences, examples = result.scored_sequences, result["test_examples"] or result["validation_examples"]
    if result.outcomes is None:
        raise UsageError("there are too few examples to hold any out; give a --validation_file")
    folder, batch_size = (
        Path(result["output_dir"]),
        options.get("per_device_eval_batch_size", FINETUNING["per_device_eval_batch_size"]),
    )
    discard_checkpoints(folder)
    model, tokenizer, task = load_classifier(folder)
    if options.get("use_cpu"):
        model.cpu()
    metric = options.get("metric_for_best_model", task.headline_metric).removeprefix("eval_")
    if metric not in task.metric_names:
        raise UsageError(f"compare ranks by one of {', '.join(task.metric_names)}, and not by {metric}")
    predictor = predictor_of(model, tokenizer, task, batch_size=batch_size)
    speed = items_per_second(lambda some: deque(sequence_logits(predictor, some), maxlen=0), sequences)
    skipped = [f"skipped {describe(result['skipped'])}"] if any(result["skipped"].values()) else []
    record = RunRecord(
        task=task.name,
        metric=metric,
        validation_score=_score(result, "eval", metric),
        test_score=_score(result, "test", metric),
        learning_rate=result["plan"]["learning_rate"],
        train_examples=result["train_examples"],
        steps=result["plan"]["steps"],
        parameters=result["plan"]["parameters"],
        size_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        train_seconds=result["train_runtime"],
        total_seconds=time.perf_counter() - start,
        texts_per_second=speed * examples / len(sequences),
        machine=_hardware(model.device),
        warnings=[*result["warnings"], *skipped],
        learning_warnings=result["learning_warnings"],
    )
    return record, result.outcomes
