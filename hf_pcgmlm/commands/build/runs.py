"""What pretraining and fine-tuning share: training by a plan, and the final save."""

import dataclasses
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import upload_folder

from ...config.record import list_checkpoints
from ...config.resume import OF_ONE_CALL, SECRETS
from ...model.bert.config import LOADER_FILE
from ...model.io.loading import weight_shapes
from ...reports.cards import Card, command_line
from ...reports.summary import source_facts
from ...training.callbacks.progress import shorten_logs
from ...utils.atomic import discard, model_directory
from ...utils.display import duration, json_text, printable
from ...utils.paths import without_root
from ..export import make_stock
from .plan import Plan
from .schedule import Schedule


def say(plan: Plan, lines: Iterable[str]) -> None:
    if plan.speaks:
        print(*map(printable, lines), sep="\n", file=sys.stderr)


def outline(plan: Plan, timetable: Schedule, parameters: int, rows: int | None, row_tokens: float) -> dict[str, Any]:
    """A run in a few figures, for the terminal, `--dry_run` and the card. `row_tokens` is the mean of a row."""
    args, weights = plan.checked, plan.options.get("dtype", "float32")
    mixed = "bfloat16" if args.bf16 else "float16" if args.fp16 else None
    steps = timetable.steps if timetable.steps > 0 else None
    in_a_step = rows / -(-rows // plan.rows_a_step) if rows else plan.rows_a_step  # an epoch's last may be short
    return {
        "device": f"{args.world_size} x {args.device.type}",
        "precision": f"{mixed} on {weights} weights" if mixed else weights,
        "parameters": parameters,
        "rows_a_step": plan.rows_a_step,
        "steps": steps,
        "tokens_to_read": steps and round(steps * in_a_step * row_tokens),
        "optimizer": str(getattr(plan.options["optim"], "value", plan.options["optim"])),
        "learning_rate": args.learning_rate,
        "seed": str(args.seed),
    }


def training_section(figures: dict[str, Any], trainer: Any) -> dict[str, Any]:
    """The outline, as it came out: a run may stop early, or find a smaller batch."""
    ran = {**figures, "steps": trainer.state.global_step, "rows_a_step": trainer.rows_per_step()}
    sources = source_facts({**each, "name": without_root(each["name"])} for each in ran.pop("sources", ()))
    del ran["tokens_to_read"]
    ran |= {"tokens_seen": int(trainer.spent["tokens"]), "training_time": duration(trainer.spent["seconds"])}
    return {name.replace("_", " "): value for name, value in ran.items()} | sources


def about(plan: Plan, tokenizer: Any) -> dict[str, Any]:
    cased = tokenizer.tokenize("The A") != tokenizer.tokenize("the a")
    return {"license": plan.run.license, "language": plan.run.language, "cased": cased}


def repeating_command(plan: Plan, *words: str) -> str:
    unsaid = (*SECRETS, *OF_ONE_CALL, "dry_run", "budget")  # a budget has become the other flags
    flags = {name: value for name, value in plan.past.flags.items() if name not in unsaid}
    return command_line([plan.past.command, *words], flags, plan.checked.world_size)


def needs_us(plan: Plan) -> bool:
    """Does the saved model open only where this package is installed?"""
    return Path(plan.checked.output_dir, LOADER_FILE).exists()


def run_training(plan: Plan, timetable: Schedule, trainer: Any) -> dict[str, float]:
    output, checkpoint = Path(trainer.args.output_dir), plan.past.checkpoint
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save and not plan.past.goes_on_in(output):
        for old in list_checkpoints(output):  # a later resume must not pick up the run that this one replaces
            discard(old)
    trainer.plan_record = plan.past.record(timetable.options)
    shorten_logs(trainer)
    metrics = trainer.train(str(checkpoint) if checkpoint else None).metrics
    return {**metrics, "train_tokens_per_second": round(trainer.tokens_read / max(metrics["train_runtime"], 1e-9), 1)}


def save_run(plan: Plan, trainer: Any, card: Card, train_metrics: dict[str, float]) -> None:
    """The model, its tokenizer, its results and its card, all at once. Every rank calls this."""
    args = trainer.args
    if args.should_save:
        with model_directory(args.output_dir) as staged:
            trainer.save_whole(str(staged))
            weight_shapes(staged)  # raises if an engine has kept them to itself
            (staged / "training_args.bin").unlink(missing_ok=True)  # a pickle; the card has the command
            if plan.run.save_as == "stock":
                make_stock(staged)
            (staged / "eval_results.json").write_text(
                json_text({**card.metrics, **({"by_file": card.by_file} if card.by_file else {})})
            )
            (staged / "train_results.json").write_text(json_text(train_metrics))
            (staged / "trainer_state.json").write_text(json_text(dataclasses.asdict(trainer.state)))
            card.write(staged, trainer.state.log_history)
        Path(args.output_dir, "training_args.bin").unlink(missing_ok=True)  # a push during training leaves one
        if plan.run.save_as == "stock":
            Path(args.output_dir, LOADER_FILE).unlink(missing_ok=True)  # of a push, or of the model that was replaced
        if args.push_to_hub:
            where = {"repo_id": trainer.hub_model_id, "revision": args.hub_revision, "token": args.hub_token}
            upload_folder(folder_path=args.output_dir, ignore_patterns=["checkpoint-*", ".*", "_*.lock"], **where)
    else:
        trainer.save_whole(None)  # sharded weights are gathered by all ranks together
    trainer.accelerator.wait_for_everyone()
