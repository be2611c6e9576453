"""From raw text to a saved model with its card: what `pcgmlm train` runs."""

import time
from collections import Counter
from typing import Any

from ..reports.summary import corpus_lines, learning_warnings, plan_lines
from .budget.schedule import fit_to_budget
from .build.guards import claimed_folder, within_memory
from .build.plan import idle_gpus
from .build.pretrain_plan import plan_pretraining
from .build.runs import needs_us, repeating_command, run_training, save_run, say
from .build.trainer import Pretraining
from .inference.fill import sample_predictions


def pretrain(**options: Any) -> dict[str, Any]:
    """Run `pcgmlm train`; each flag is a keyword. Returns the data's summary, the metrics and some filled blanks."""
    return run_pretraining(options, time.monotonic())


def run_pretraining(options: dict[str, Any], started: float) -> dict[str, Any]:
    plan = plan_pretraining(options)
    with claimed_folder(plan):
        with within_memory(plan):
            job, notes = (
                fit_to_budget(plan, started) if plan.data.budget and not plan.past.recorded else (Pretraining(plan), [])
            )
        with within_memory(job.plan):
            return _run(job, notes)


def _run(job: Pretraining, notes: list[str]) -> dict[str, Any]:
    plan, summary = job.plan, job.text.summary
    if idle_gpus() and plan.checked.device.type == "cuda":
        notes.append(
            f"this runs on one of {idle_gpus() + 1} GPUs; to use all, start `accelerate launch -m hf_pcgmlm train`"
        )
    result = {**summary, "warnings": summary["warnings"] + notes, "plan": job.outline}
    if plan.data.budget:
        result["command"] = repeating_command(plan)
    if plan.data.dry_run:
        return result
    say(plan, [*corpus_lines(result), *(plan_lines(job.outline, result.get("command")) if plan.trains else ())])
    trainer = job.trainer()
    before = job.by_file(trainer.model)
    train_metrics = run_training(plan, job.schedule, trainer) if plan.trains else {}
    metrics = job.evaluate(trainer) if job.held_rows is not None and plan.evaluates else {}
    if plan.trains:
        result["learning_warnings"] = learning_warnings(metrics, plan.options)
        after = (
            job.by_file(trainer.model)
            if len(before) > 1
            else dict.fromkeys(before, {key.removeprefix("eval_"): value for key, value in metrics.items()})
        )
        result["by_file"] = {
            name: {"before": before[name], "after": {key: after[name][key] for key in before[name]}} for name in before
        }
        save_run(
            plan, trainer, job.card(trainer, metrics, result["learning_warnings"], result["by_file"]), train_metrics
        )
        result |= {
            "output_dir": plan.checked.output_dir,
            "pipeline": plan.objective.pipeline,
            "needs_us": needs_us(plan),
        }
    if plan.data.streaming:
        tallies = [stream.tally for stream in job.text.streams]
        result["streamed"] = {
            "documents": sum(t.documents for t in tallies),
            "skipped": dict(sum((t.skipped for t in tallies), Counter())),
        }
    if metrics and plan.objective.fills_masks:
        result["blanks"] = sample_predictions(trainer.model, job.tokenizer, job.held_rows)
    return {**result, **train_metrics, **metrics}
