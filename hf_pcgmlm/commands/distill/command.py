"""`pcgmlm distill`: from a teacher and unlabelled text to a small model with its card."""

import time
from contextvars import copy_context
from typing import Any

import torch

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.files import Source, is_onnx_folder

from ...config.defaults import DISTILLING
from ...config.options import DISTILL_OPTIONS, NOT_FOR_DISTILL, Values
from ...config.resolve import DistillConfig, Sources
from ...errors import UsageError
from ...model.io.loading import ModelSource, describe_model
from ...model.ops.choice import seconds_to_prepare
from ...utils.paths import Paths
from ..common.arguments import checked_arguments, is_sharded
from ..common.objects import Data, Model, as_models, as_options, restoring_process_state
from ..common.output_dir import lock_output_dir
from ..common.pretrained import load_classifier
from ..common.result import RunResult
from ..common.train import HOW_TO_CONTINUE, explain_out_of_memory
from .data import find_files
from .embedder import Embedder
from .labeller import Labeller
from .progress import Progress
from .stages import Distillation


@restoring_process_state()
def distill(
    teacher: Model,
    *,
    unlabelled_dataset: Data | None = None,
    unlabelled_file: Paths | None = None,
    budget: str | None = None,
    student: Model | None = None,
    train_file: Paths | None = None,
    validation_file: Paths | None = None,
    output_dir: Source | None = None,
    **options: object,
) -> RunResult:
    """Teach a small model to answer as a large one does, and save it with its card. Runs `pcgmlm distill`.

    The same call continues a run that was interrupted.

    Args:
        teacher: a fine-tuned classifier or tagger, as `predict` takes it, or a sentence embedder's folder or name.
        unlabelled_dataset: text in memory, like that which the model will meet: a `Dataset`, a DataFrame or a list.
        unlabelled_file: files, folders or globs of such text, instead of `unlabelled_dataset`.
        budget: the time for pretraining, labelling and learning together, "30m" by default.
        student: a pretrained model to teach. By default a new one is pretrained on the unlabelled text.
        train_file: labelled examples to learn beside the teacher's. In memory, they are `train_dataset`.
        validation_file: labelled examples to score both models on. `test_file` is used in the same way.
        output_dir: where the student goes, "distilled" by default.
        **options: any other flag of `pcgmlm distill`. Those of `TrainingArguments` apply to learning from the teacher.

    Returns:
        A dict of the student's metrics, its `agreement` with the teacher, and under `teacher` and `student` each one's
        `parameters`, `texts_per_second` and `scores`. It has the attributes `model`, `tokenizer` and `history`.

    Examples:
        >>> small = distill("dslim/bert-base-NER", unlabelled_file="news.txt", budget="1h")
        >>> predict(small, ["Ada Lovelace was born in London."])
    """
    given = {name: value for name, value in locals().items() if name not in ("teacher", "options")} | options
    return run_distillation(teacher, given, time.monotonic())


def _load_teacher(source: ModelSource, config: DistillConfig, device: torch.device) -> Labeller:
    if describe_model(source).kind is Kind.EMBEDDER:
        return Embedder(source, device)
    model, tokenizer, task = load_classifier(source)
    return Labeller(model if is_onnx_folder(source) else model.to(device), tokenizer, task, config.task.truncate)


def _resolve(options: Values) -> DistillConfig:
    sources = Sources.read("distill", options, DISTILL_OPTIONS)
    return DistillConfig.resolve(sources.defaulting_to(DISTILLING))


def run_distillation(teacher: Model, given: dict[str, Any], started: float) -> RunResult:
    """Run `pcgmlm distill`. The budget counts from `started`."""
    (source,), options = as_models([teacher], given), as_options(given)
    if refused := [name for name in NOT_FOR_DISTILL if name in options]:
        raise UsageError(f"distill does not take {refused[0]}: the teacher and the budget settle that")
    config = _resolve({**options, "resume_from_checkpoint": None})
    args = checked_arguments(config)
    if is_sharded(config.values):
        raise UsageError("a student is small, and distill does not shard it; launch without FSDP and DeepSpeed")
    describe_model(source).require(Kind.CLASSIFIER, Kind.TAGGER, Kind.EMBEDDER, wanted="a classifier or an embedder")
    files = find_files(config)
    progress = Progress(source, config, files, started + seconds_to_prepare(args.device), args.should_save)
    if progress.continues:
        overwrites = config.run.overwrite_output_dir or progress.done["overwrites"]
        config = _resolve({**options, "resume_from_checkpoint": "auto", "overwrite_output_dir": overwrites})
    with lock_output_dir(config, args), explain_out_of_memory(config, args):
        run = Distillation(source, _load_teacher(source, config, args.device), config, args, files, progress)
        context = copy_context()
        context.run(HOW_TO_CONTINUE.set, "Run the same command again to continue.")
        return context.run(run.run)
