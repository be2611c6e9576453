"""Training by a configuration, and the final save."""

import dataclasses
import filecmp
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from ...config.options import Values
from ...config.record import discard_checkpoints
from ...config.resolve import RunConfig
from ...config.trainer_options import MUON
from ...errors import UsageError, as_usage_error
from ...model.io.loading import load_model, weight_shapes
from ...reports.cards import CARD, CURVE, Card
from ...training.base import BaseTrainer
from ...training.callbacks.progress import shorten_logs
from ...training.hub import TRAINING_ARGUMENTS, files_in, push_files
from ...training.optimizers import muon_for
from ...utils.atomic import model_directory
from ...utils.display import json_text, printable
from ...utils.paths import InMemory
from .arguments import Schedule
from .describe import program
from .length import finishing_total, follow_schedule
from .output_dir import resumes_in_place

_OUT_OF_MEMORY = ("allocate memory", "not enough memory", "out of memory", "bad_alloc", "No executable batch size")
SHORT_FOLDER, PRETRAINED_FOLDER = "short-context", "pretrained"  # in an output folder: the model of an earlier stage
HOW_TO_CONTINUE: ContextVar[str] = ContextVar("how_to_continue", default="")  # where a run is a stage of a command
SomeTrainer = TypeVar("SomeTrainer", bound=BaseTrainer)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY)


@contextmanager
def explain_out_of_memory(config: RunConfig, args: TrainingArguments) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        trainer, model = config.trainer, "--size" if config.values.get("size") else "the model"
        raise UsageError(
            f"the {args.device.type} ran out of memory at a batch size of {trainer.per_device_train_batch_size:,} "
            f"({trainer.per_device_eval_batch_size:,} in evaluation) and a length of {config.max_seq_length:,}. Lower "
            "--per_device_train_batch_size and raise --gradient_accumulation_steps to match; or lower "
            f"--per_device_eval_batch_size, --max_seq_length or {model}; or pass --gradient_checkpointing"
        ) from error


def build_trainer(
    trainer_class: type[SomeTrainer], model: nn.Module, args: TrainingArguments, values: Values, **keywords: object
) -> SomeTrainer:
    """Trainer makes every optimizer but Muon by itself, from `args.optim` and `args.learning_rate`."""
    optimizer = muon_for(model, args) if values["optim"] == MUON else None
    with as_usage_error("report_to", RuntimeError, ValueError):
        for callback in get_reporting_integration_callbacks(args.report_to):
            callback()  # raises if its package is missing
    with as_usage_error("Trainer", ValueError, ImportError, OSError):  # it checks arguments and integrations
        return trainer_class(model=model, args=args, optimizers=(optimizer, None), **keywords)


def _how_to_continue(schedule: Schedule, processes: int, positional: Sequence[object], step: int) -> str:
    if advice := HOW_TO_CONTINUE.get():
        return advice
    config = schedule.config
    finish = min(finishing_total(step), schedule.steps)
    if any(isinstance(value, InMemory) for value in (*config.values.values(), *positional)):
        return f"Repeat the call with resume_from_checkpoint=True to resume; add max_steps={finish} to finish soon."
    words = [config.sources.command, *positional, "--output_dir", config.trainer.output_dir]
    resume = f"{program(processes)} {printable(shlex.join(map(str, words)))} --resume_from_checkpoint true"
    return f"To resume:\n  {resume}\nTo finish soon, with a model and its card:\n  {resume} --max_steps {finish}"


def run_training(schedule: Schedule, trainer: BaseTrainer, *positional: object) -> dict[str, float]:
    """`positional` are the command's arguments before its flags."""
    config = schedule.config
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save and not resumes_in_place(config):
        discard_checkpoints(config.trainer.output_dir)  # a later resume must not find the replaced run
    follow_schedule(schedule, trainer)
    trainer.signals.how_to_continue = partial(_how_to_continue, schedule, trainer.args.world_size, positional)
    shorten_logs(trainer)
    with as_usage_error("an option needs a package that is not installed", ImportError):
        metrics = trainer.train(str(config.checkpoint) if config.checkpoint else None).metrics
    return {**metrics, "train_tokens_per_second": round(trainer.tokens_read / max(metrics["train_runtime"], 1e-9), 1)}


def _is_saved_already(config: RunConfig, staged: Path, output: Path) -> bool:
    """Return whether a finished run was resumed to no effect, so that its card and its results should stay."""
    names = ["config.json", *(path.name for path in staged.glob("*.safetensors"))]
    is_same = filecmp.cmpfiles(staged, output, names, shallow=False)[0] == names and (output / "README.md").exists()
    changes_card = {"license", "language", "test_file"} & config.sources.user.keys()
    return is_same and resumes_in_place(config) and not changes_card


def save_run(
    config: RunConfig,
    trainer: BaseTrainer,
    card: Card,
    train_results: Mapping[str, object],
    eval_results: Mapping[str, object],
    head_class: type[PreTrainedModel] | None = None,
) -> dict[str, object]:
    """Write the model, its tokenizer, its results and its card, all at once. Every process calls this.

    With `head_class`, the model is saved as that class, with the head that its source had. Returns the entries of the
    command's result that describe the saved model.
    """
    args, output, best = trainer.args, Path(trainer.args.output_dir), trainer.state.best_model_checkpoint
    if args.should_save:
        with model_directory(output) as staged:
            trainer.save_whole(str(staged))
            weight_shapes(staged)  # raises if a sharding engine has kept the weights to itself
            (staged / TRAINING_ARGUMENTS).unlink(missing_ok=True)  # the card has the command
            trainer.untrained.write(staged)
            if head_class:
                model = load_model(staged, head_class)
                for path in staged.glob("model*.safetensors*"):
                    path.unlink()
                model.save_pretrained(staged, save_original_format=model.config.model_type != "bert")
            pushed = [*files_in(staged), CARD, CURVE]
            if not _is_saved_already(config, staged, output):
                state = dataclasses.asdict(trainer.state) | {"best_model_checkpoint": best and Path(best).name}
                results = {"eval_results": eval_results, "train_results": train_results, "trainer_state": state}
                for name, content in results.items():
                    (staged / f"{name}.json").write_text(json_text(content))
                card.write(staged, trainer.state.log_history)
        if args.push_to_hub and trainer.is_world_process_zero():
            files = {name: output / name for name in pushed if (output / name).is_file()}
            with as_usage_error(f"the model is saved in {output}, but the push failed", Exception):
                push_files(files, trainer.hub_model_id, args, "End of training")
    else:
        trainer.save_whole(None)  # all processes gather sharded weights together
    trainer.accelerator.wait_for_everyone()
    return {
        "output_dir": args.output_dir,
        "pipeline": card.task,
        "needs_us": card.model.config.model_type == "pcg-bert",
    }
