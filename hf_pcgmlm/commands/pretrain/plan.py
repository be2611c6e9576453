"""Planning a pretraining run: the choices that follow from its text, and from its budget if it has one."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from transformers import TrainingArguments

from ...config import presets
from ...config.options import seconds_in
from ...config.resolve import PretrainConfig
from ...data.reading.sources import Part
from ...data.tokenizing.kinds import suitable_kind
from ...model.ops.choice import seconds_to_prepare
from ...training.distributed import broadcast
from ..budget.choose_model import choose_model, cpu_precision
from ..budget.deadline import Deadline
from ..budget.fit import fit_steps
from ..budget.resume import apply_new_budget
from ..common.arguments import is_sharded
from ..common.length import change_length
from ..finetune.recipe import prefers_bfloat16
from .config import check_pretraining, resolve_pretraining
from .dataset import PretrainingData, corpus_spec, find_parts
from .setup import PretrainingSetup, pretraining_schedule

_CHARACTERS_PER_VOCAB_ENTRY = 200  # an entry needs that much text to be learnt
_SAMPLED_PASSAGES = 100


@dataclass(frozen=True)
class PlannedRun:
    config: PretrainConfig
    setup: PretrainingSetup
    notes: list[str]  # what the user should be told
    deadline: Deadline | None = None  # for a run that corrects its total to keep to a budget


def choose_tokenizer(config: PretrainConfig, parts: Sequence[Part]) -> PretrainConfig:
    """Give a new model's tokenizer the kind that suits the text, and no more entries than the text can teach."""
    if config.model.model_name_or_path or config.model.tokenizer_name or config.sources.prepared:
        return config
    size, characters, sample = config.model.vocab_size or 0, 0, list[str]()
    for passage in replace(corpus_spec(config), interleaves=True).passages(parts):
        sample += [passage[:2000]] if isinstance(passage, str) else []
        if (characters := characters + len(passage)) > size * _CHARACTERS_PER_VOCAB_ENTRY:
            break
    else:
        size = min(size, max(1000, round(characters // _CHARACTERS_PER_VOCAB_ENTRY, -3)))
    sample = sample[:: 1 + len(sample) // _SAMPLED_PASSAGES]
    found = {"vocab_size": size, "tokenizer_type": suitable_kind(sample, config.sources.user.get("vocab_size", size))}
    changed = {name: value for name, value in found.items() if value != config.values[name]}
    return resolve_pretraining(replace(config.sources, choices={**config.sources.choices, **changed}))


def _protect_encoder(config: PretrainConfig, setup: PretrainingSetup) -> PretrainConfig:
    """Freeze a pretrained encoder for the first steps, if its head has yet to catch up with it."""
    steps = min(presets.MOST_FROZEN_STEPS, int(presets.FROZEN_SHARE * setup.schedule(config).steps))
    can_freeze = config.model.model_name_or_path and config.model.objective == "mlm" and not is_sharded(config.values)
    return config.with_choices(freeze_encoder_steps=steps) if can_freeze and not setup.head_fits else config


def _plan_resume(config: PretrainConfig, args: TrainingArguments, data: PretrainingData) -> PlannedRun:
    setup = PretrainingSetup(config, data, args.world_size)
    config, notes = apply_new_budget(config, data.examples, args.world_size)
    config, changes = change_length(setup.schedule(config), config)
    return PlannedRun(config, setup, notes + changes)


def plan_run(config: PretrainConfig, args: TrainingArguments, started: float) -> PlannedRun:
    """Prepare the text, and settle every option. `started` is the time from which a budget counts."""
    check_pretraining(config, args)
    parts, notes, deadline = find_parts(config, args), list[str](), None
    if config.sources.recorded or config.sources.from_format_1:
        return _plan_resume(config, args, PretrainingData(config, args, parts))
    started += seconds_to_prepare(args.device) if config.data.budget else 0
    ends_at, tokens = started + seconds_in(config.data.budget) if config.data.budget else math.inf, 0.0
    if config.data.budget:
        config, tokens = choose_model(config, args, parts[0], broadcast(ends_at - time.monotonic()))
    config = choose_tokenizer(config, parts[0])
    data = PretrainingData(config, args, parts)

    follows_clock = config.data.budget and not {"max_steps", "num_train_epochs"} & config.sources.user.keys()
    if not follows_clock:
        steps = pretraining_schedule(config, data, args.world_size).steps
        tokens = steps * min(config.global_batch_size(args.world_size), data.epoch_size) * data.mean_length
    repeats_text = tokens > presets.MAX_EPOCHS_WITHOUT_DROPOUT * data.epoch_size * data.mean_length
    if config.model.dropout is not None and "dropout" not in config.sources.user:
        # It is a choice even at 0, so that the card's command keeps it when the run's length changes.
        config = config.with_choices(dropout=presets.SMALL_CORPUS_DROPOUT * repeats_text)
        notes += [
            f"the text is small for this run, so the model gets a dropout of {config.model.dropout}"
        ] * repeats_text
    setup = PretrainingSetup(config, data, args.world_size)
    if not config.data.budget and prefers_bfloat16(args, setup.model_config):
        config = config.with_defaults(**cpu_precision(config, args))
    if follows_clock:
        config, deadline = fit_steps(config, args, setup, ends_at, notes)
    return PlannedRun(_protect_encoder(config, setup) if config.trainer.do_train else config, setup, notes, deadline)
