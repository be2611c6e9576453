"""Resolving the configuration of `train`, whose defaults and checks need to know the model."""

import warnings
from dataclasses import replace

from transformers import PreTrainedConfig, TrainingArguments

from ...config.defaults import pretraining_defaults
from ...config.legacy import FORMAT_1_INIT
from ...config.options import ModelOptions, build
from ...config.resolve import PretrainConfig, Sources, hub_arguments
from ...data.tokenizing.matching import ignores_case
from ...errors import UsageError
from ...model.architectures import architecture_named
from ...model.io.loading import check_size, has_tokenizer, load_config, load_tokenizer, max_positions
from ...objectives import objective_named
from ...training.arguments import refuse_unsupported, sampling_strategy
from ...training.base import HALF_WEIGHTS
from .dataset import build_collator, named_tokenizer, placeholder_tokenizer
from .model import build_model_config, model_config_for
from .pretrained import check_packing


def _choose_init(asked: str | None, model_config: PreTrainedConfig) -> str:
    """The initialization that was asked for, or the best that the model allows."""
    architecture = architecture_named(model_config.model_type)
    missing = architecture.missing_for_init(model_config) if architecture else "a BERT or a ModernBERT"
    takes_vectors = architecture and architecture.takes_vectors
    needs = {"vectors": missing if takes_vectors else "a ModernBERT", "neighbours": missing, "normal": None}
    best = next(init for init, need in needs.items() if not need)
    if asked and needs[asked]:
        raise UsageError(f"init {asked} needs {needs[asked]}; pass --init {best}")
    return asked or best


def resolve_pretraining(sources: Sources) -> PretrainConfig:
    chosen = sources.chosen
    model, hub = build(chosen, ModelOptions), hub_arguments(chosen)
    objective = objective_named(model.objective)
    limit = max_positions(load_config(model.config_source, hub)) if model.config_source else None
    if not model.config_source:
        model = replace(model, model_type=model.model_type or objective.model_type)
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
    defaults = pretraining_defaults(chosen, model, objective, limit, sources.on_builtin_corpus)
    return PretrainConfig.resolve(replace(sources, defaults=defaults))


def check_pretraining(config: PretrainConfig, args: TrainingArguments) -> None:
    """Raise every remaining error that does not depend on the text, before the text is read."""
    objective = objective_named(config.model.objective)
    if config.data.train_weights and sampling_strategy(args) != "random":
        raise UsageError("train_weights draws sequences at random; drop train_sampling_strategy")
    if config.model.freeze_encoder_steps and args.deepspeed_plugin:
        raise UsageError("DeepSpeed updates its own copy of the weights; drop freeze_encoder_steps, or use FSDP")
    if config.data.streaming and sampling_strategy(args) == "group_by_length":
        raise UsageError("a stream cannot be grouped by length")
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
