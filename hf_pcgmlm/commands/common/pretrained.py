"""Loading a saved model for inference, and checking that a model suits a sequence length and an objective."""

import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.files import is_onnx_folder

from ...config.options import SequenceOptions, Values
from ...errors import UsageError
from ...model.architectures import architecture_of
from ...model.bert.checkpoint import upstream_config
from ...model.io.loading import (
    Hub,
    ModelSource,
    check_tokenizer_fits,
    describe_model,
    load_config,
    load_model,
    load_tokenizer,
)
from ...model.io.onnx_runtime import OnnxModel
from ...objectives import saved_objective
from ...objectives.base import Objective
from ...tasks import saved_task
from ...tasks.base import Task

_DROPOUTS = (
    *("hidden_dropout_prob", "attention_probs_dropout_prob"),
    *("dropout", "attention_dropout", "mlp_dropout", "embedding_dropout", "dropout_rate"),
)


def dropout_values(config: PreTrainedConfig, dropout: float | None = None) -> Values:
    """Return the encoder's dropout under each of its names in this config: as it is, or set to `dropout`."""
    names = [name for name in _DROPOUTS if name in config.to_dict()]
    if dropout and not names:
        raise UsageError(f"dropout cannot be set: a {config.model_type} config has none of {', '.join(_DROPOUTS)}")
    return {name: getattr(config, name) if dropout is None else dropout for name in names}


def in_saved_format(
    config: PreTrainedConfig, save_as: str | None, source: ModelSource | None, hub: Hub
) -> PreTrainedConfig:
    """Return the config in the format that the run saves: that of the model it starts from, unless `save_as` is set."""
    is_upstream = save_as == "stock" or (source and load_config(source, hub).model_type == "bert")
    return upstream_config(config) if is_upstream else config


def check_objective(config: PreTrainedConfig, objective: Objective) -> None:
    if not objective.fits(config):
        own = saved_objective(config)
        hint = f"; pass --objective {own.name}" if own.fits(config) else ""
        raise UsageError(
            f"the objective {objective.name} needs {objective.needs}, and this is a {config.model_type} model{hint}"
        )


def check_packing(config: PreTrainedConfig, options: SequenceOptions) -> None:
    if options.fit_documents and not architecture_of(config):
        raise UsageError(
            f"packing documents needs our BERT or ModernBERT: in {config.model_type} they could attend to each other"
        )


def accelerator_or_cpu() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_for_inference(
    source: ModelSource, model_class: type[PreTrainedModel], config: PreTrainedConfig
) -> PreTrainedModel:
    """A saved model on the accelerator, if there is one, or an ONNX export on the CPU."""
    if is_onnx_folder(source):
        return OnnxModel(source, config)
    return load_model(source, model_class, config).to(accelerator_or_cpu())


def load_pretrained(source: ModelSource, to_fill_masks: bool = True) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A model in eval mode, on the accelerator if there is one, and its tokenizer."""
    describe_model(source).require(Kind.PRETRAINED, Kind.EMBEDDER, Kind.SPARSE, wanted="a language model")
    config = load_config(source)
    objective = saved_objective(config)
    if to_fill_masks and not objective.fills_masks:
        raise UsageError(f"{source} was trained with the objective {objective.name}; this needs a masked LM")
    check_objective(config, objective)
    model, tokenizer = load_for_inference(source, objective.model_class, config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, config)
    return model, tokenizer


def load_classifier(source: ModelSource) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, Task]:
    """Return a classifier or a tagger in eval mode, on the accelerator if there is one, its tokenizer and its task."""
    describe_model(source).require(Kind.CLASSIFIER, Kind.TAGGER, wanted="a classifier")
    config = load_config(source)
    task = saved_task(config)
    assert task is not None
    model, tokenizer = load_for_inference(source, task.model_class, config), load_tokenizer(source)
    check_tokenizer_fits(tokenizer, config)
    return model, tokenizer, task
