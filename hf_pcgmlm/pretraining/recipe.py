"""The recipe of `train`: its defaults, what it chooses to suit the text, and its checks."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig, TrainingArguments

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.settings import max_positions

from ..data.tokenizing.kinds import suitable_kind
from ..data.tokenizing.matching import ignores_case
from ..errors import UsageError
from ..model.architectures import architecture_named
from ..model.checkpoint import Checkpoint, check_size
from ..options.base import Values
from ..options.defaults import (
    COMMON,
    FROM_SCRATCH,
    FROZEN_SHARE,
    MAX_ADAPTATION_EPOCHS,
    MAX_EPOCHS,
    MAX_EPOCHS_WITHOUT_DROPOUT,
    MOST_FROZEN_STEPS,
    PRETRAINING,
    REPLACED_VOCAB_SIZE,
    SEQUENCE_LENGTH,
    SMALL_CORPUS_DROPOUT,
    adaptation_learning_rate,
    decay_default,
    evaluation_defaults,
)
from ..options.pretraining import PretrainOptions
from ..options.training import MUON
from ..readers.sources import Part
from ..training.arguments import HALF_WEIGHTS, refuse_unsupported, sampling_strategy
from ..training.devices import cpu_can_mix_precision
from ..training.objectives import Objective, objective_named
from ..training.schedule import Schedule
from .config import InitialCheckpoints, build_model_config, check_packing
from .data import PretrainingData, build_collator, corpus_spec, placeholder_tokenizer

_CONTEXT_STEP_TOKENS = 4096
_EPOCHS = 3.0
_CHARACTERS_PER_VOCAB_ENTRY = 200  # an entry needs that much text to be learnt
_SAMPLED_PASSAGES = 100


def _choose_init(asked: str | None, model_config: PreTrainedConfig) -> str:
    """Return the initialization that was asked for, or the best that the model allows."""
    architecture = architecture_named(model_config.model_type)
    missing = architecture.missing_for_init(model_config) if architecture else "a BERT or a ModernBERT"
    takes_vectors = architecture and architecture.takes_vectors
    needs = {"vectors": missing if takes_vectors else "a ModernBERT", "neighbours": missing, "normal": None}
    best = next(init for init, need in needs.items() if not need)
    if asked and needs[asked]:
        raise UsageError(f"init {asked} needs {needs[asked]}; pass --init {best}")
    return asked or best


def _new_model_defaults(options: PretrainOptions, initial: InitialCheckpoints, objective: Objective) -> Values:
    defaults: dict[str, Any] = dict(FROM_SCRATCH)
    if not initial.config:
        is_bert = objective.fills_masks and options.on_builtin_corpus
        defaults["model_type"] = options.model_type or ("bert" if is_bert else objective.model_type)
        defaults["size"] = options.size or "tiny"
        defaults["max_seq_length"] = objective.sequence_lengths.get(defaults["size"], SEQUENCE_LENGTH)
    draft = replace(options, model_type=defaults.get("model_type"), tokenizer_name=None, max_seq_length=2, resume=None)
    config = build_model_config(draft, replace(initial, tokenizer=None), placeholder_tokenizer(objective.sentinels))
    defaults["init"] = _choose_init(options.init, config)
    rate = 1e-4 if initial.config else options.preset.learning_rate(defaults["model_type"], defaults["init"])
    defaults["learning_rate"] = rate * objective.learning_rate_factor
    if not options.is_sharded and options.optim_args is None:
        defaults["optim"] = MUON
    if not initial.tokenizer:
        defaults["tokenizer_type"] = options.tokenizer_kind
        defaults["vocab_size"] = 1500 if options.on_builtin_corpus else options.preset.vocab_size
    if options.on_builtin_corpus:  # tuned to learn from context in about two minutes on two cores
        defaults["per_device_train_batch_size"] = 8
        if options.num_train_epochs is None:
            defaults["max_steps"] = 2000
    return defaults


def _rebuilds_model(options: PretrainOptions, initial: InitialCheckpoints, model: Checkpoint) -> bool:
    """Return whether the model loses layers, or gets a vocabulary that is neither part of its own nor an extension."""
    if options.tokenizer_type or (options.num_layers or math.inf) < model.config.num_hidden_layers:
        return True
    if not initial.tokenizer or not initial.changes_vocabulary(options, initial.tokenizer.tokenizer):
        return False
    return not initial.tokenizer.tokenizer.get_vocab().keys() <= model.tokenizer.get_vocab().keys()


def _adaptation_defaults(options: PretrainOptions, initial: InitialCheckpoints, model: Checkpoint) -> Values:
    if not options.tokenizer_source and not model.has_tokenizer:
        raise UsageError(f"{model} holds no tokenizer, so its vocabulary cannot be changed")
    rate = adaptation_learning_rate(model.config.hidden_size, _rebuilds_model(options, initial, model))
    defaults: dict[str, object] = {"learning_rate": rate}
    if options.context_length:
        batch_size = max(1, round(_CONTEXT_STEP_TOKENS / options.context_length))
        defaults["max_seq_length"] = options.context_length
        defaults["per_device_train_batch_size"] = defaults["per_device_eval_batch_size"] = batch_size
    if options.tokenizer_type:
        defaults |= {"vocab_size": REPLACED_VOCAB_SIZE, "do_lower_case": ignores_case(model.tokenizer)}
    return defaults


def with_defaults(options: PretrainOptions, initial: InitialCheckpoints) -> PretrainOptions:
    """Fill in the defaults that do not depend on the text."""
    objective, stored = objective_named(options.objective), initial.stored_config
    defaults = {**COMMON, **PRETRAINING, **decay_default(options, 0.6)}
    defaults |= evaluation_defaults(options, during_training=True)
    defaults |= {"objective": options.objective, "dtype": options.dtype}
    defaults["max_seq_length"] = min(SEQUENCE_LENGTH, (stored and max_positions(stored)) or SEQUENCE_LENGTH)
    if not initial.config:
        defaults["dropout"] = 0.0
    if objective.fills_masks:
        defaults |= {"mlm_probability": 0.3, "eval_mlm_probability": 0.15}
    if not options.tokenizer_source and not options.trims:
        defaults |= {"do_lower_case": options.lower_case, "strip_accents": False, "word_rule": "letters"}
    if initial.model:
        defaults |= _adaptation_defaults(options, initial, initial.model)
    else:
        defaults |= _new_model_defaults(options, initial, objective)
    return options.fill(defaults)


def tokenizer_choices(options: PretrainOptions, initial: InitialCheckpoints, parts: Sequence[Part]) -> Values:
    """Return the kind of tokenizer that suits a new model's text, with no more entries than the text can teach."""
    if initial.model or initial.tokenizer or options.prepared:
        return {}
    draft = with_defaults(options, initial)
    size, characters, sample = draft.vocab_size or 0, 0, list[str]()
    for passage in replace(corpus_spec(draft), interleaves=True).passages(parts):
        if isinstance(passage, str):
            sample.append(passage[:2000])
        characters += len(passage)
        if characters > size * _CHARACTERS_PER_VOCAB_ENTRY:
            break
    else:
        size = min(size, max(1000, round(characters // _CHARACTERS_PER_VOCAB_ENTRY, -3)))
    final_size = (options.vocab_size or size) if options.was_given("vocab_size") else size
    found = {
        "vocab_size": size,
        "tokenizer_type": suitable_kind(sample[:: 1 + len(sample) // _SAMPLED_PASSAGES], final_size),
    }
    return {name: value for name, value in found.items() if value != getattr(draft, name)}


def epochs_default(options: PretrainOptions, data: PretrainingData, processes: int) -> Values:
    """Return three epochs, or more for a new model on a small text, where nothing else sets the run's length."""
    if options.max_steps or options.fills_budget or data.examples is None:
        return {}
    useful_steps = 0 if options.model_name_or_path else objective_named(options.objective).useful_steps
    per_epoch = math.ceil(data.examples / options.global_batch_size(processes))
    return {"num_train_epochs": min(MAX_EPOCHS, max(_EPOCHS, useful_steps // per_epoch))}


def most_epochs(options: PretrainOptions) -> int:
    return MAX_ADAPTATION_EPOCHS if options.model_name_or_path else MAX_EPOCHS


def dropout_choice(options: PretrainOptions, data: PretrainingData, processes: int, budget_tokens: float) -> Values:
    """Return a dropout for a run that will repeat its text often. `budget_tokens` are those that there is time for.

    It is a choice even at 0, so that the card's command keeps it when the run's length changes.
    """
    if options.dropout is None or options.is_chosen("dropout"):
        return {}
    tokens = budget_tokens
    if not options.fills_budget:
        steps = Schedule.of(options, data.examples, processes).total
        tokens = steps * min(options.global_batch_size(processes), data.epoch_size) * data.mean_length
    repeats_text = tokens > MAX_EPOCHS_WITHOUT_DROPOUT * data.epoch_size * data.mean_length
    return {"dropout": SMALL_CORPUS_DROPOUT if repeats_text else 0.0}


def cpu_precision(options: PretrainOptions, args: TrainingArguments, model_type: str | None) -> Values:
    """Return the option for bfloat16 on a CPU that has it, unless the model or the user's options rule that out."""
    is_free = options.objective == "mlm" and not options.was_given("dtype")
    return {"bf16": True} if is_free and cpu_can_mix_precision(args, model_type) else {}


def freezing_choice(options: PretrainOptions, steps: int) -> Values:
    """Return for how many steps to freeze a pretrained encoder whose head has yet to catch up with it."""
    if options.objective != "mlm" or options.is_sharded or not options.do_train:
        return {}
    return {"freeze_encoder_steps": min(MOST_FROZEN_STEPS, int(FROZEN_SHARE * steps))}


def _check_combinations(options: PretrainOptions, args: TrainingArguments) -> None:
    if options.streaming and not (options.max_steps or options.budget or options.dry_run):
        raise UsageError("a stream has no known length; say how long to train with --max_steps")
    if options.train_weights and sampling_strategy(args) != "random":
        raise UsageError("train_weights draws sequences at random; drop train_sampling_strategy")
    if options.freeze_encoder_steps and args.deepspeed_plugin:
        raise UsageError("DeepSpeed updates its own copy of the weights; drop freeze_encoder_steps, or use FSDP")
    if options.streaming and sampling_strategy(args) == "group_by_length":
        raise UsageError("a stream cannot be grouped by length")
    if (longer := options.context_length) and options.model_name_or_path and longer != options.max_seq_length:
        raise UsageError(f"context_length {longer} sets the sequence length, which is {options.max_seq_length} here")


def check_pretraining(options: PretrainOptions, initial: InitialCheckpoints, args: TrainingArguments) -> None:
    """Raise every remaining error that does not depend on the text, before the text is read."""
    options, objective = with_defaults(options, initial), objective_named(options.objective)
    if initial.model:
        initial.model.description.refuse(Kind.SETFIT, because="the trained model would lack that head")
    _check_combinations(options, args)
    tokenizer = initial.named_tokenizer(options) or placeholder_tokenizer(objective.sentinels)
    config = build_model_config(options, initial, tokenizer)
    check_packing(config, options)
    if not options.dry_run:
        refuse_unsupported(args, objective)
        stored = str(config.dtype).removeprefix("torch.") if initial.model else None
        if options.do_train and (stored if options.dtype == "auto" else options.dtype) == "float16":
            raise UsageError(HALF_WEIGHTS)
    source = f"the config.json of {options.config_source}" if options.config_source else "the config"
    check_size(config, objective.model_class, source)
    with warnings.catch_warnings(action="ignore"):  # they would be about the placeholder
        build_collator(options, tokenizer)
