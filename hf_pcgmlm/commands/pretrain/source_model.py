"""`--model_name_or_path`: the pretrained model, with the vocabulary, the depth and the positions that the run needs."""

import copy
import math
from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.settings import max_positions

from ...config.options import ModelOptions, Values
from ...config.resolve import PretrainConfig
from ...data.tokenizing.matching import is_unrelated, old_pieces, role_ids
from ...errors import UsageError
from ...model.io.loading import Hub, has_tokenizer, load_config, load_model, load_tokenizer
from ...model.io.reshape import reshaped
from ...model.io.resize import extend_embeddings, extend_positions
from ...objectives import objective_named
from .new_tokens import new_words


def changes_vocabulary(options: ModelOptions, tokenizer: PreTrainedTokenizerBase, hub: Hub) -> bool:
    """Does the run's tokenizer give ids other meanings than the pretrained model's own? Adding tokens does not."""
    source = options.model_name_or_path
    if not source or not options.tokenizer_name:
        return bool(source and not options.tokenizer_source)
    if not has_tokenizer(source):
        return False
    own = load_tokenizer(source, hub)
    if own.get_vocab().items() <= tokenizer.get_vocab().items():
        return False
    return not len(own) <= len(tokenizer) <= load_config(source, hub).vocab_size or is_unrelated(own, tokenizer)


def rebuilds_model(options: ModelOptions, hub: Hub) -> bool:
    """Does the pretrained model lose layers, or get a vocabulary that is neither a part of its own nor an extension?"""
    source = options.source
    if options.tokenizer_type or (options.num_layers or math.inf) < load_config(source, hub).num_hidden_layers:
        return True
    new = load_tokenizer(options.tokenizer_name, hub) if options.tokenizer_name else None
    if new is None or not changes_vocabulary(options, new, hub):
        return False
    return not new.get_vocab().keys() <= load_tokenizer(source, hub).get_vocab().keys()


def vocabulary_values(stored: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, trims: bool) -> Values:
    """The fields of a pretrained model's config that follow its tokenizer."""
    ids = {f"{role}_token_id": i for role, i in role_ids(tokenizer).items()}
    values = {name: i for name, i in ids.items() if getattr(stored, name, None) is not None}
    values |= {name.replace("token_id", "index"): ids[name] for name in ids if hasattr(stored, name[:-8] + "index")}
    if max_positions(stored) != getattr(stored, "max_position_embeddings", None):  # they count from the pad token's id
        if stored.model_type == "mpnet" and tokenizer.pad_token_id != 1 and not trims:
            raise UsageError(
                "MPNet takes id 1 for padding, whatever the tokenizer says; trim its vocabulary with --vocab_size "
                "alone, or name a tokenizer whose pad token has that id"
            )
        values["max_position_embeddings"] = (max_positions(stored) or 0) + (tokenizer.pad_token_id or 0) + 1
    if getattr(stored, "tokenizer_class", None) and not trims:  # it would overrule the class of the new tokenizer
        values["tokenizer_class"] = None
    return {**values, "vocab_size": len(tokenizer)}


def depth_values(stored: PreTrainedConfig, layers: int) -> Values:
    """The fields of a pretrained model's config that change when only its first `layers` layers are kept."""
    if layers > (depth := stored.num_hidden_layers):
        raise UsageError(f"num_layers keeps some of the model's {depth} layers, so it cannot be {layers}")
    lists = {name: getattr(stored, name, None) for name in ("layer_types", "attention_window")}
    values = {name: value[:layers] for name, value in lists.items() if isinstance(value, list)}
    return {**values, stored.attribute_map.get("num_hidden_layers", "num_hidden_layers"): layers}


def adopt_settings(tokenizer: PreTrainedTokenizerBase, own: PreTrainedTokenizerBase) -> None:
    """Make a replacement tokenizer give the inputs that the model takes. RoBERTa has no second token type, for one."""
    tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = list(own.model_input_names)


@dataclass(frozen=True)
class SourceModel:
    model: PreTrainedModel
    new_ids: list[int]  # of the tokens that a replaced vocabulary does not share with the old one
    head_fits: bool  # False for a new head, and for one that was trained on other tokens or on a deeper encoder


def load_source_model(
    config: PretrainConfig, model_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> SourceModel:
    """The pretrained model in the shape of `model_config`."""
    options, source = config.model, config.model.source
    objective = objective_named(options.objective)
    stored, as_stored = load_config(source, config.hub), copy.deepcopy(model_config)
    pieces, is_replaced, first_new_id, added = None, False, 0, list[list[int]]()
    if changes_vocabulary(options, tokenizer, config.hub):
        own = load_tokenizer(source, config.hub)
        pieces, is_replaced = old_pieces(own, tokenizer), not tokenizer.get_vocab().keys() <= own.get_vocab().keys()
        as_stored.update({name: getattr(stored, name) for name in vocabulary_values(stored, tokenizer, options.trims)})
        adopt_settings(tokenizer, own)
    elif options.adds_words:
        first_new_id, added = new_words(source, tokenizer, config.hub)
        as_stored.vocab_size = stored.vocab_size if added else as_stored.vocab_size
    if options.num_layers:
        as_stored.update(depth_values(stored, stored.num_hidden_layers))
    extra_positions = max(0, (max_positions(model_config) or 0) - (max_positions(stored) or math.inf))
    if extra_positions:
        as_stored.max_position_embeddings = stored.max_position_embeddings

    dtype = "auto" if options.dtype == "auto" else getattr(torch, options.dtype)
    model = load_model(
        source, objective.model_class, as_stored, new_head=objective.takes_new_head, dtype=dtype, hub=config.hub
    )
    if added:
        extend_embeddings(model, first_new_id, added)
    if extra_positions:
        extend_positions(model, stored.max_position_embeddings + int(extra_positions))
    if pieces or options.num_layers:
        model = reshaped(model, copy.deepcopy(model_config), pieces)
    new_ids = [i for i, ids in enumerate(pieces or ()) if len(ids) != 1]
    is_cut = bool(options.num_layers) and options.num_layers != stored.num_hidden_layers
    return SourceModel(model, new_ids, head_fits=not (is_replaced or is_cut or model.fresh_tensors))
