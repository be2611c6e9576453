"""What pretraining and fine-tuning share: the arguments, the output directory and the final save."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import upload_folder
from transformers import TrainingArguments

from ..atomic import discard, model_directory
from ..display import json_text
from .cards import Card
from .checkpoints import adopt_intervals, find_checkpoint, list_checkpoints
from .progress import shorten_logs
from .settings import check_at_least


def training_arguments(given: dict[str, Any], defaults: dict[str, Any]) -> TrainingArguments:
    defaults = {"report_to": "none", "save_total_limit": 2, **defaults}
    if not torch.accelerator.is_available():
        defaults["use_cpu"] = True  # without it, launched processes would each train alone
    if "output_dir" in given:
        given = {**given, "output_dir": os.fspath(given["output_dir"])}
    if given.get("do_predict"):
        raise ValueError("do_predict does not apply: there is no test set to predict")
    args = TrainingArguments(**{**defaults, **given})
    check_at_least(args, per_device_train_batch_size=1, per_device_eval_batch_size=1, gradient_accumulation_steps=1)
    if args.max_steps == 0 or args.num_train_epochs <= 0:
        raise ValueError("max_steps and num_train_epochs must be above 0; pass --do_train false to train nothing")
    return args


def resume_point(args: TrainingArguments, overwrite: bool, trains: bool = True) -> Path | None:
    """The checkpoint to go on from. Refuses a run that would replace another unasked."""
    output, wanted = Path(args.output_dir), args.resume_from_checkpoint
    wanted = {"true": True, "false": None}.get(str(wanted).lower(), wanted)
    if output.exists() and not output.is_dir():
        raise ValueError(f"output_dir {output} is a file")
    checkpoint = find_checkpoint(output, wanted) if wanted else None
    if not trains or overwrite or (checkpoint and checkpoint.resolve().parent == output.resolve()):
        return checkpoint
    if (output / "config.json").exists():
        raise ValueError(f"{output} already holds a model; choose another --output_dir, or pass --overwrite_output_dir")
    if list_checkpoints(output):
        raise ValueError(
            f"{output} holds the checkpoints of an unfinished run; "
            "go on with --resume_from_checkpoint true, or start over with --overwrite_output_dir"
        )
    if (output / "README.md").exists():
        raise ValueError(f"the model card would replace {output / 'README.md'}; choose another --output_dir")
    return checkpoint


def run_training(trainer: Any, checkpoint: Path | None) -> dict[str, float]:
    output = Path(trainer.args.output_dir)
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save and not (checkpoint and checkpoint.resolve().parent == output.resolve()):
        for old in list_checkpoints(output):  # a later resume must not pick up the run that this one replaces
            discard(old)
    if checkpoint:
        adopt_intervals(trainer.args, checkpoint)
    shorten_logs(trainer)
    return trainer.train(str(checkpoint) if checkpoint else None).metrics


def save_run(trainer: Any, card: Card, train_metrics: dict[str, float]) -> None:
    """The model, its tokenizer, its results and its card, all at once. Every rank calls this."""
    args = trainer.args
    push, args.push_to_hub = args.push_to_hub, False
    if args.should_save:
        with model_directory(args.output_dir) as staged:
            trainer.save_model(str(staged))
            (staged / "training_args.bin").unlink(missing_ok=True)  # a pickle; the card has the command
            (staged / "eval_results.json").write_text(json_text(card.metrics))
            (staged / "train_results.json").write_text(json_text(train_metrics))
            (staged / "trainer_state.json").write_text(json_text(dataclasses.asdict(trainer.state)))
            card.write(staged, trainer.state.log_history)
        Path(args.output_dir, "training_args.bin").unlink(missing_ok=True)  # a push during training leaves one
        if push:
            skipped = ["checkpoint-*", ".*"]
            where = {"repo_id": trainer.hub_model_id, "revision": args.hub_revision, "token": args.hub_token}
            upload_folder(folder_path=args.output_dir, ignore_patterns=skipped, **where)
    else:
        trainer.save_model()  # sharded weights are gathered by all ranks together
    trainer.accelerator.wait_for_everyone()
