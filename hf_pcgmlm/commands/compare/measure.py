"""One run of a comparison: `finetune`, then the saved model's speed and its result on each scored example."""

import math
import time
from pathlib import Path

import numpy as np
import torch

from ...config.defaults import FINETUNING
from ...config.options import Values
from ...errors import UsageError
from ...model.io.loading import ModelSource
from ...tasks.base import stored_labels
from ...utils.display import describe
from ..common.result import RunResult
from ..evaluate.classifier import load_classifier, predictions_and_labels
from ..finetune.command import finetune
from .store import RunRecord


def _score(result: RunResult, prefix: str, metric: str) -> float | None:
    """None without that set. A constant prediction has no correlation, which counts as 0."""
    if f"{prefix}_loss" not in result:
        return None
    if not math.isfinite(result[f"{prefix}_loss"]):
        raise UsageError("the fine-tuned model's loss is not finite; lower the learning rate")
    return result.get(f"{prefix}_{metric}", 0.0) if metric == "pearson" else result[f"{prefix}_{metric}"]


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu with {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


def fine_tune_and_measure(source: ModelSource, options: Values) -> tuple[RunRecord, np.ndarray]:
    """Returns the run's record, and a line of the task's statistics for each test or else validation example."""
    start = time.perf_counter()
    result = finetune(source, **options)
    sequences, examples = result.scored_sequences, result["test_examples"] or result["validation_examples"]
    if not sequences:
        raise UsageError("there are too few examples to hold any out; give a --validation_file")
    folder, batch_size = (
        Path(result["output_dir"]),
        options.get("per_device_eval_batch_size", FINETUNING["per_device_eval_batch_size"]),
    )
    model, tokenizer, task = load_classifier(folder)
    if options.get("use_cpu"):
        model.cpu()
    predictions_and_labels(model, tokenizer, task, sequences[:batch_size], batch_size)  # a warm-up
    inference_start = time.perf_counter()
    predictions, labels = predictions_and_labels(model, tokenizer, task, sequences, batch_size)
    inference_seconds = time.perf_counter() - inference_start
    statistics = task.statistics(predictions, labels, sequences, stored_labels(model.config)).astype(np.float64)
    skipped = [f"skipped {describe(result['skipped'])}"] if any(result["skipped"].values()) else []
    record = RunRecord(
        task=task.name,
        metric=task.headline_metric,
        validation_score=_score(result, "eval", task.headline_metric),
        test_score=_score(result, "test", task.headline_metric),
        learning_rate=result["plan"]["learning_rate"],
        train_examples=result["train_examples"],
        steps=result["plan"]["steps"],
        parameters=result["plan"]["parameters"],
        size_bytes=sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        train_seconds=result["train_runtime"],
        total_seconds=time.perf_counter() - start,
        texts_per_second=examples / inference_seconds,
        machine=_hardware(model.device),
        warnings=[*result["warnings"], *skipped],
        learning_warnings=result["learning_warnings"],
    )
    return record, np.pad(statistics, ((0, examples - len(statistics)), (0, 0)))  # last sentences may have no token
