"""The recipe of `train`: its defaults, with or without a budget, and its checks. Both need to know the model."""

import warnings
from dataclasses import replace

from transformers import PreTrainedConfig, TrainingArguments

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.settings import max_positions

from ...config.defaults import FROM_SCRATCH, PRETRAINING, evaluation_defaults
from ...config.legacy import FORMAT_1_INIT
from ...config.options import ModelOptions, Values, build
from ...config.presets import REPLACED_VOCAB_SIZE, SEQUENCE_LENGTH, adaptation_learning_rate
from ...config.resolve import PretrainConfig, Sources, hub_arguments
from ...config.trainer_options import MUON
from ...data.tokenizing.matching import ignores_case
from ...errors import UsageError
from ...model.architectures import architecture_named
from ...model.io.loading import Hub, check_size, describe_model, has_tokenizer, load_config, load_tokenizer
from ...objectives import objective_named
from ...objectives.base import Objective
from ...training.arguments import HALF_WEIGHTS, refuse_unsupported, sampling_strategy
from ..common.arguments import is_sharded
from ..common.pretrained import check_packing
from .dataset import build_collator, named_tokenizer, placeholder_tokenizer
from .model import build_model_config, model_config_for
from .source_model import rebuilds_model

_CONTEXT_STEP_TOKENS = 4096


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


def _new_model_defaults(sources: Sources, model: ModelOptions, objective: Objective) -> Values:
    chosen, defaults = sources.chosen, {**FROM_SCRATCH, "init": model.init}
    learning_rate = 1e-4 if model.config_name else model.preset.learning_rate(str(model.model_type), str(model.init))
    defaults["learning_rate"] = learning_rate * objective.learning_rate_factor
    if not is_sharded(chosen) and "optim_args" not in chosen:
        defaults["optim"] = MUON
    if not model.config_name:
        defaults |= {"size": (size := model.size or "tiny"), "model_type": model.model_type}
        defaults["max_seq_length"] = objective.sequence_lengths.get(size, SEQUENCE_LENGTH)
    if not model.tokenizer_name:
        defaults |= {"tokenizer_type": model.tokenizer_kind, "vocab_size": model.preset.vocab_size}
    if sources.on_builtin_corpus:  # tuned to learn from context in about two minutes on two cores
        defaults["per_device_train_batch_size"] = 8
        defaults |= {} if model.tokenizer_name else {"vocab_size": 1500}
        defaults |= {} if "num_train_epochs" in chosen else {"max_steps": 2000}
    return defaults


def _defaults(sources: Sources, model: ModelOptions, objective: Objective, hub: Hub) -> Values:
    stored = load_config(model.config_source, hub) if model.config_source else None
    length = min(SEQUENCE_LENGTH, (stored and max_positions(stored)) or SEQUENCE_LENGTH)
    defaults = {**evaluation_defaults(sources.chosen, during_training=True), **PRETRAINING}
    defaults |= {"objective": model.objective, "dtype": model.dtype, "max_seq_length": length}
    if not model.config_name:
        defaults["dropout"] = 0.0
    if objective.fills_masks:
        defaults |= {"mlm_probability": 0.3, "eval_mlm_probability": 0.15}
    if not model.tokenizer_source and not model.trims:
        defaults |= {"do_lower_case": model.lower_case, "strip_accents": False, "word_rule": "letters"}
    if not model.model_name_or_path or not stored:
        return defaults | dict(_new_model_defaults(sources, model, objective))
    defaults["learning_rate"] = adaptation_learning_rate(stored.hidden_size, rebuilds_model(model, hub))
    if model.context_length:
        batch_size = max(1, round(_CONTEXT_STEP_TOKENS / model.context_length))
        defaults |= {"max_seq_length": model.context_length, "per_device_train_batch_size": batch_size}
        defaults["per_device_eval_batch_size"] = batch_size
    return defaults | ({"vocab_size": REPLACED_VOCAB_SIZE} if model.tokenizer_type else {})


def resolve_pretraining(sources: Sources) -> PretrainConfig:
    chosen = sources.chosen
    model, hub = build(chosen, ModelOptions), hub_arguments(chosen)
    objective = objective_named(model.objective)
    if not model.config_source:
        is_bert = objective.fills_masks and (sources.on_builtin_corpus or sources.from_format_1)
        model = replace(model, model_type=model.model_type or ("bert" if is_bert else objective.model_type))
    if not model.model_name_or_path:
        tokenizer = placeholder_tokenizer(objective.sentinels)
        draft = build_model_config(replace(model, tokenizer_name=None), tokenizer, 1, hub)
        asked = model.init or (FORMAT_1_INIT if sources.from_format_1 else None)
        model = replace(model, init=_choose_init(asked, draft))
    elif not model.tokenizer_source:
        if not has_tokenizer(model.model_name_or_path):
            raise UsageError(f"{model.model_name_or_path} holds no tokenizer, so its vocabulary cannot be changed")
        if model.tokenizer_type and model.do_lower_case is None:
            model = replace(model, do_lower_case=ignores_case(load_tokenizer(model.model_name_or_path, hub)))
    return PretrainConfig.resolve(sources.defaulting_to(_defaults(sources, model, objective, hub)))


def check_pretraining(config: PretrainConfig, args: TrainingArguments) -> None:
    """Raise every remaining error that does not depend on the text, before the text is read."""
    objective = objective_named(config.model.objective)
    if pretrained := config.model.model_name_or_path:
        describe_model(pretrained, config.hub).refuse(Kind.SETFIT, because="the trained model would lack that head")
    if config.data.train_weights and sampling_strategy(args) != "random":
        raise UsageError("train_weights draws sequences at random; drop train_sampling_strategy")
    if config.model.freeze_encoder_steps and args.deepspeed_plugin:
        raise UsageError("DeepSpeed updates its own copy of the weights; drop freeze_encoder_steps, or use FSDP")
    if config.data.streaming and sampling_strategy(args) == "group_by_length":
        raise UsageError("a stream cannot be grouped by length")
    if (longer := config.model.context_length) and config.model.model_name_or_path and longer != config.max_seq_length:
        raise UsageError(f"context_length {longer} sets the sequence length, which is {config.max_seq_length} here")
    tokenizer = named_tokenizer(config) or placeholder_tokenizer(objective.sentinels)
    model_config = model_config_for(config, tokenizer)
    check_packing(model_config, config.sequence)
    if not config.run.dry_run:
        refuse_unsupported(args, objective)
        stored = str(model_config.dtype).removeprefix("torch.") if config.model.model_name_or_path else None
        if config.trainer.do_train and (stored if config.model.dtype == "auto" else config.model.dtype) == "float16":
            raise UsageError(HALF_WEIGHTS)
    source = f"the config.json of {config.model.config_source}" if config.model.config_source else "the config"
    check_size(model_config, objective.model_class, source)
    with warnings.catch_warnings(action="ignore"):  # they would be about the placeholder
        build_collator(config, tokenizer)
