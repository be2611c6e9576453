"""The control of a comparison: a model's architecture and tokenizer, with weights that have learnt nothing."""

import torch
from transformers import AutoModel, set_seed

from ...model.architectures import architecture_named, fastest_class, init_neighbours
from ...model.io.loading import ModelSource, load_config, load_tokenizer
from ...objectives import saved_objective
from ...utils.paths import InMemory


def untrained_control(source: ModelSource, seed: int) -> InMemory:
    """Build the model that `pcgmlm train --config_name SOURCE --seed SEED` starts from, without any corpus's counts.

    That is `--init neighbours` where the architecture allows it, and `--init normal` elsewhere. The token frequencies
    and the embeddings of `--init vectors` are learnt from a corpus, so they are part of what pretraining earns.
    """
    config = load_config(source)
    if hasattr(config, "init_seed"):
        config.init_seed = None  # a stored one would give every seed the same weights
    objective = saved_objective(config)
    model_class = fastest_class(objective.model_class if objective.fits(config) else AutoModel, config)
    config.dtype = torch.float32
    set_seed(seed)
    model = getattr(model_class, "from_config", model_class)(config)
    architecture = architecture_named(config.model_type)
    if architecture and not architecture.missing_for_init(config):
        init_neighbours(model)
    return InMemory("untrained-control", model, load_tokenizer(source))
