"""A run in a few figures, and the command that repeats it: for the terminal, `--dry_run` and the model card."""

import json
import math
import shlex
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import NotRequired, TypedDict

from transformers import PreTrainedTokenizerBase, TrainingArguments

from ..data.tokenizing.matching import ignores_case
from ..model.checkpoint import Checkpoint
from ..options.base import listed
from ..options.record import PER_CALL, SECRETS, is_object
from ..options.training import TrainingOptions
from ..reports.summary import source_facts
from ..utils.atomic import STAGING_PREFIX
from ..utils.display import duration, printable
from ..utils.paths import from_here, without_root
from .base import BaseTrainer


class Plan(TypedDict):
    device: str
    precision: str
    parameters: int
    rows_a_step: int  # the global batch size
    steps: int | None
    tokens_to_read: int | None
    optimizer: str
    learning_rate: float
    seed: str
    sources: NotRequired[list[dict[str, object]]]


def plan_of(
    options: TrainingOptions,
    steps: int,
    args: TrainingArguments,
    parameters: int,
    examples: int | None,
    mean_length: float,
) -> Plan:
    precision = getattr(options, "dtype", "float32")
    if options.bf16 or options.fp16:
        precision = f"{'bfloat16' if options.bf16 else 'float16'} on {precision} weights"
    batch_size = options.global_batch_size(args.world_size)
    mean_batch = examples / math.ceil(examples / batch_size) if examples else batch_size  # the last one may be short
    return {
        "device": f"{args.world_size} x {args.device.type}",
        "precision": precision,
        "parameters": parameters,
        "rows_a_step": batch_size,
        "steps": steps or None,
        "tokens_to_read": round(steps * mean_batch * mean_length) if steps else None,
        "optimizer": str(getattr(options.optim, "value", options.optim)),
        "learning_rate": options.learning_rate,
        "seed": str(options.seed),
    }


def training_facts(plan: Plan, trainer: BaseTrainer) -> dict[str, object]:
    """Return the plan as it came out, for the card: a run may stop early, or find a smaller batch size."""
    sources = plan.get("sources", [])
    names = [source["name"] for source in sources]
    return {
        **{name: value for name, value in plan.items() if name in ("device", "precision", "parameters", "optimizer")},
        "batch size": trainer.global_batch_size(),
        "steps": trainer.state.global_step,
        "learning rate": plan["learning_rate"],
        "seed": plan["seed"],
        "tokens seen": int(trainer.spent["tokens"]),
        "training time": duration(trainer.spent["seconds"]),
        **source_facts({**source, "name": without_root(source["name"], names)} for source in sources),
    }


def source_section(source: Checkpoint) -> dict[str, str]:
    """Return the card's table about a model that the run started from."""
    return {"name": without_root(source), "licence": source.license() or "not found in its model card"}


def card_metadata(options: TrainingOptions, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    return {"license": options.license, "language": options.language, "cased": not ignores_case(tokenizer)}


def _program(processes: int) -> str:
    return "pcgmlm" if processes == 1 else f"accelerate launch --num_processes {processes} -m hf_pcgmlm"


def _as_word(value: object) -> object:
    if isinstance(value, bool | dict):
        return json.dumps(value)
    return value.value if isinstance(value, Enum) else value


def command_line(options: TrainingOptions, processes: int, positional: Sequence[object], for_card: bool) -> str:
    """Return the command that repeats a run. On a card, it names no folder outside the working directory."""
    left_out = [*SECRETS, *PER_CALL, *options.internal_names()]
    if options.command != "distill":  # the budget has become the other flags
        left_out.append("budget")
    if prepared := getattr(options, "prepared", None):  # it brings its own options
        left_out += prepared.manifest.settled
    words: list[object] = [options.command, *positional]
    for name, value in options.flags().items():
        if value is not None and name not in left_out:
            is_staged = name == "output_dir" and STAGING_PREFIX in str(value)
            words += [f"--{name}", *map(_as_word, listed(Path(value).name if is_staged else value))]
    texts = [without_root(word, words) if for_card else from_here(word) for word in words]
    return f"{_program(processes)} {printable(shlex.join(texts))}"


def how_to_continue(options: TrainingOptions, processes: int, positional: Sequence[object], finish: int) -> str:
    """Return what to say after Ctrl-C. `finish` is a total that would end the run soon."""
    if options.how_to_continue:
        return options.how_to_continue
    if any(map(is_object, (*options.as_dict().values(), *positional))):
        return f"Repeat the call with resume_from_checkpoint=True to resume; add max_steps={finish} to finish soon."
    words = [options.command, *positional, "--output_dir", options.output_dir]
    resume = f"{_program(processes)} {printable(shlex.join(map(str, words)))} --resume_from_checkpoint true"
    return f"To resume:\n  {resume}\nTo finish soon, with a model and its card:\n  {resume} --max_steps {finish}"
