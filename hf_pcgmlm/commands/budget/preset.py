"""What `--budget` chooses before the text is prepared: the model, the tokenizer, the batch and the rates."""

import math
import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ...config import budget_presets as ladder
from ...data.corpus.prepare import SAMPLE_CHARS
from ...data.reading.lines import COMPRESSED_ENDINGS
from ...data.tokenizing.kinds import suitable_kind
from ...model.architectures import architecture_named
from ...model.io.loading import load_config
from ...training.arguments import sampling_strategy
from ...training.optimizers import DEFAULT_OPTIMIZER
from ..build.dataset import find_parts
from ..build.plan import is_sharded
from ..build.pretrain_plan import PretrainPlan, plan_pretraining
from .timing import rough_speed

_CHARACTERS_A_SECOND = 2e6  # of preparation, on two cores
_ROWS, _TURNS = "per_device_train_batch_size", "gradient_accumulation_steps"
_MOST_CPU_ROWS = 32  # a CPU is no faster on more, and does not say when its memory is full


def _characters(plan: PretrainPlan) -> float:
    """Counted in a small text. For a large one, a guess from its files' sizes: the tokenizer comes before reading."""
    parts, packed = find_parts(plan)[0], (*COMPRESSED_ENDINGS, ".parquet")
    paths: list[Path | None] = [getattr(part, "path", None) for part in parts]
    guess = sum(os.path.getsize(p) * (3 if p.suffix.lower() in packed else 1) if p else math.inf for p in paths)
    if guess < SAMPLE_CHARS or not (plan.run.train_file or plan.data.dataset_name):
        return sum(map(len, plan.preparation.passages(parts)))
    return guess


def _head(plan: PretrainPlan) -> list[str]:
    passages = plan.preparation.passages(find_parts(plan)[0])
    return [text[:2000] for text in islice(passages, 100) if isinstance(text, str)]


def _batch(plan: PretrainPlan, rows: int) -> dict[str, int]:
    """About `rows` rows of 128 tokens in a step, over all processes."""
    if {_ROWS, _TURNS} & plan.past.flags.keys():
        return {}
    scale = ladder.ROW_TOKENS / plan.length
    each = max(1, round(rows * scale / plan.checked.world_size))
    turns = math.ceil(each / max(1, _MOST_CPU_ROWS * scale)) if plan.checked.device.type == "cpu" else 1
    return {_ROWS: each // turns, **({_TURNS: turns} if turns > 1 else {})}


def _fitted(base: PretrainPlan, flags: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The flags with the largest part of their batch that fits at once, and their speed: 0 if not even a row fits."""
    while not (speed := rough_speed(plan_pretraining({**flags, **base.past.flags}))) and flags.get(_ROWS, 1) > 1:
        flags = {**flags, _ROWS: flags[_ROWS] // 2, _TURNS: 2 * flags.get(_TURNS, 1)}
    return flags, speed


def _cpu_takes_bfloat16(plan: PretrainPlan) -> bool:
    """Where it is native, for our encoders only: on a CPU, stock's attention is slower in it."""
    args, given = plan.checked, plan.past.flags
    if args.device.type != "cpu" or args.fp16 or "dtype" in given:
        return False
    if plan.model.config_name or not plan.objective.fills_masks:
        return False
    ours = architecture_named(given.get("model_type", ladder.RECIPE["model_type"])) is not None
    return ours and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def _for_the_device(plan: PretrainPlan) -> dict[str, Any]:
    args = plan.checked
    if args.device.type != "cuda":
        return {}
    flags: dict[str, Any] = (
        {"bf16": True} if torch.cuda.is_bf16_supported(including_emulation=False) and not args.fp16 else {}
    )
    workers = min(2, (os.cpu_count() or 1) // torch.cuda.device_count() - 1)
    return flags | ({"dataloader_num_workers": workers} if workers > 0 else {})


def _on_rung(
    base: PretrainPlan, rung: ladder.BudgetPreset, characters: float, head: list[str] | None
) -> dict[str, Any]:
    """The flags of a rung, less those that the user's own rule out."""
    given, objective = base.past.flags, base.objective
    flags = {
        **ladder.RECIPE,
        "size": rung.size,
        "num_layers": rung.num_layers,
        "dropout": 0.0,
        **_batch(base, rung.rows),
    }
    flags["vocab_size"] = int(min(rung.vocab_size, max(1000, round(characters / ladder.CHARACTERS_AN_ENTRY, -3))))
    if head is not None:  # the kind of tokenizer is ours to choose
        flags["tokenizer_type"] = suitable_kind(head, given.get("vocab_size", flags["vocab_size"]))
    flags["learning_rate"] = rung.learning_rate
    if _cpu_takes_bfloat16(base):
        flags["bf16"] = True
    ruled_out = {
        "size num_layers dropout model_type learning_rate": base.model.config_name,
        "num_layers": "size" in given,
        "vocab_size": base.model.tokenizer_name,
        "decay_share": {"lr_scheduler_type", "lr_scheduler_kwargs"} & given.keys(),
        "model_type learning_rate mlm_probability": not objective.fills_masks,
        "learning_rate": given.get("model_type", flags["model_type"]) != flags["model_type"] or "optim" in given,
    }
    if is_sharded(base.checked) or base.checked.optim_args:
        flags["optim"] = DEFAULT_OPTIMIZER
    dropped = {name for names, reason in ruled_out.items() if reason for name in names.split()}
    return {name: value for name, value in flags.items() if name not in dropped}


def _choose_model(base: PretrainPlan, common: dict[str, Any], seconds: float, characters: float) -> tuple[Any, float]:
    """The highest rung that has the time and the text for its tokens, and the tokens that it would read."""
    given = base.past.flags
    rungs = [rung for rung in ladder.LADDER if rung.size == given.get("size", rung.size)] or ladder.LADDER[-1:]
    text = ladder.PLAIN_EPOCHS * characters / ladder.CHARACTERS_A_TOKEN
    head = None if base.model.tokenizer_name or "tokenizer_type" in given else _head(base)
    best: tuple[dict[str, Any], float] = {}, math.inf
    for rung in rungs[:1] if "size" in given or base.model.config_name else rungs:
        if best[0] and min(best[1], text) < rung.from_tokens:  # and it is slower than the last
            break
        flags, speed = _fitted(base, common | _on_rung(base, rung, characters, head))
        if (tokens := seconds * speed) < rung.from_tokens and best[0]:
            break
        best = flags, tokens
    return best


def before_the_text(base: PretrainPlan, seconds: float) -> tuple[dict[str, Any], float]:
    """All that must be chosen before the text is prepared, and a first guess of the tokens that there is time for."""
    characters = _characters(base)
    flags = {"save_as": "stock", **_for_the_device(base)}
    if base.objective.takes("eval_mlm_probability"):
        flags["eval_mlm_probability"] = 0.15
    can_stream = not base.data.max_train_samples and sampling_strategy(base.checked) != "group_by_length"
    too_much = max(4 * SAMPLE_CHARS, seconds / 4 * _CHARACTERS_A_SECOND) < characters < math.inf
    if too_much and can_stream and "num_train_epochs" not in base.past.flags:
        flags["streaming"] = True
    seconds -= min(seconds / 2, min(characters, SAMPLE_CHARS if too_much else math.inf) / _CHARACTERS_A_SECOND)
    if not base.model.model_name_or_path:
        return _choose_model(base, flags, seconds, characters)
    tokens = seconds * rough_speed(plan_pretraining({**flags, **base.past.flags}))
    readable = min(tokens, ladder.MOST_EPOCHS_FROM_WEIGHTS * characters / ladder.CHARACTERS_A_TOKEN)
    rows, rate = ladder.adaptation(load_config(base.model.model_name_or_path, base.hub).hidden_size, readable)
    return _fitted(base, {**flags, **_batch(base, rows), "learning_rate": rate})[0], tokens
