"""A run in a few figures, and the command that repeats it: for the terminal, `--dry_run` and the model card."""

import json
import math
import shlex
from enum import Enum
from pathlib import Path
from typing import NotRequired, TypedDict

from transformers import PreTrainedTokenizerBase, TrainingArguments

from ...config.options import listed
from ...config.resolve import RunConfig
from ...config.resume import PER_CALL, SECRETS
from ...data.tokenizing.matching import ignores_case
from ...reports.summary import source_facts
from ...training.base import BaseTrainer
from ...utils.atomic import STAGING_PREFIX
from ...utils.display import duration, printable
from ...utils.paths import from_here, without_root
from .arguments import Schedule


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
    schedule: Schedule, args: TrainingArguments, parameters: int, examples: int | None, mean_length: float
) -> Plan:
    config, trainer = schedule.config, schedule.config.trainer
    weights, mixed = config.values.get("dtype", "float32"), "bfloat16" if trainer.bf16 else "float16" * trainer.fp16
    steps, batch_size = schedule.steps if schedule.steps > 0 else None, config.global_batch_size(args.world_size)
    mean_batch = examples / math.ceil(examples / batch_size) if examples else batch_size  # the last one may be short
    return {
        "device": f"{args.world_size} x {args.device.type}",
        "precision": f"{mixed} on {weights} weights" if mixed else weights,
        "parameters": parameters,
        "rows_a_step": batch_size,
        "steps": steps,
        "tokens_to_read": steps and round(steps * mean_batch * mean_length),
        "optimizer": str(getattr(trainer.optim, "value", trainer.optim)),
        "learning_rate": trainer.learning_rate,
        "seed": str(trainer.seed),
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


def card_metadata(config: RunConfig, tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    return {"license": config.run.license, "language": config.run.language, "cased": not ignores_case(tokenizer)}


def program(processes: int) -> str:
    return "pcgmlm" if processes == 1 else f"accelerate launch --num_processes {processes} -m hf_pcgmlm"


def command_line(config: RunConfig, processes: int, *positional: object, for_card: bool = False) -> str:
    """Return the command that repeats a run. On a card, it names no folder outside the working directory."""
    settled = config.sources.prepared.manifest.settled if config.sources.prepared else {}
    words: list[object] = [config.sources.command, *positional]
    for name, value in config.sources.flags.items():
        # A budget has become the other flags, and a prepared folder brings its own.
        is_replaced = name in settled or (name, config.sources.command) == ("budget", "train")
        if value is not None and name not in (*SECRETS, *PER_CALL) and not is_replaced:
            is_staged = name == "output_dir" and STAGING_PREFIX in str(value)
            words += [f"--{name}", *listed(Path(value).name if is_staged else value)]
    words = [
        json.dumps(word) if isinstance(word, bool | dict) else word.value if isinstance(word, Enum) else word
        for word in words
    ]
    texts = [without_root(word, words) if for_card else from_here(word) for word in words]
    return f"{program(processes)} {printable(shlex.join(texts))}"
