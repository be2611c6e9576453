"""Weights to and from disk, and between our modules and transformers'."""

import copy
import os
from collections.abc import Mapping

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig

from ...errors import UsageError
from ...utils.atomic import model_directory
from ..base import complete_state_dict, modern_name, saved_class_name
from ..checkpoint import Checkpoint
from .config import PCGBertConfig
from .models import PCGBertForMaskedLM, PCGBertModel, PCGBertPreTrainedModel
from .plain import BertEncoder, BertForMLM

_EMBEDDINGS = [f"embeddings.{kind}_embeddings.weight" for kind in ("word", "position", "token_type")]
_LAYER_PARTS = [f"attention.self.{name}" for name in ("query", "key", "value")]
_LAYER_PARTS += ["attention.output.dense", "attention.output.LayerNorm"]
_LAYER_PARTS += ["intermediate.dense", "output.dense", "output.LayerNorm"]
_OURS_ONLY = ("model_type", "auto_map", "init_seed", "pcgmlm_format")


def hf_bert_encoder_sd(sd: Mapping[str, Tensor], n_layers: int) -> dict[str, Tensor]:
    """Select the encoder's tensors from a transformers state dict.

    Args:
        sd: the state dict of a transformers BERT, with or without the prefix `bert.`.
        n_layers: how many layers to take, from the first.

    Returns:
        The tensors under `BertEncoder`'s names.

    Examples:
        >>> encoder.load_state_dict(hf_bert_encoder_sd(bert.state_dict(), n_layers=4))
    """
    found = {modern_name(name).removeprefix("bert."): tensor for name, tensor in sd.items()}
    modules = ["embeddings.LayerNorm", *(f"encoder.layer.{i}.{part}" for i in range(n_layers) for part in _LAYER_PARTS)]
    names = _EMBEDDINGS + [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]
    for name in names:
        if name not in found:
            prefix = "bert." if any(key.startswith("bert.") for key in sd) else ""
            raise KeyError(f"the state dict has no {prefix}{name}")
    return {name: found[name] for name in names}


def load_hf_bert(model: nn.Module, sd: Mapping[str, Tensor]) -> nn.Module:
    """Fill one of our BERT encoders or masked LMs from a transformers state dict.

    Args:
        model: a `BertEncoder`, `BertForMLM`, `PCGBertModel` or `PCGBertForMaskedLM`.
        sd: the state dict of a transformers BERT of the same shape.

    Returns:
        The same model.

    Examples:
        >>> model = load_hf_bert(BertForMLM(BertConfig(vocab=30522)), bert.state_dict())
    """
    if not isinstance(model, BertEncoder | BertForMLM | PCGBertModel | PCGBertForMaskedLM):
        raise TypeError(f"load_hf_bert fills this package's encoders and masked LMs, not a {type(model).__name__}")
    depth = model.config.num_hidden_layers
    if any(f"encoder.layer.{depth}." in name for name in sd):
        raise UsageError(f"the state dict has more than the model's {depth} layers; to cut it, use hf_bert_encoder_sd")
    prefix = "bert." if isinstance(model, BertForMLM | PCGBertForMaskedLM) else ""
    state = {prefix + name: tensor for name, tensor in hf_bert_encoder_sd(sd, depth).items()}
    own = model.state_dict()
    extras = ((modern_name(name).removeprefix("bert."), tensor) for name, tensor in sd.items())
    state |= {name: tensor for name, tensor in extras if name in own and name.startswith(("cls.", "pooler."))}
    complete_state_dict(model, state)
    for name, tensor in own.items():  # checked first, so that a refusal leaves the model as it was
        if name not in state and not name.startswith("pooler."):
            raise KeyError(f"the state dict has no {name}")
        if name in state and tuple(state[name].shape) != tensor.shape:
            raise UsageError(f"{name} has shape {tuple(state[name].shape)}, but the model needs {tuple(tensor.shape)}")
    state = {name: torch.as_tensor(tensor) for name, tensor in state.items()}
    if prefix and not torch.equal(state["cls.predictions.decoder.weight"], state[prefix + _EMBEDDINGS[0]]):
        raise UsageError("the state dict's decoder differs from its embedding matrix, but this model ties them")
    model.load_state_dict(state, strict=False)
    return model


def save_bert(model: nn.Module, dir: str | os.PathLike[str]) -> None:
    """Save our BERT for `from_pretrained` and `load_bert`. A crash never loses both the old and the new model.

    Args:
        model: any of this package's BERT classes.
        dir: the folder to write. Its other files are kept.

    Examples:
        >>> save_bert(model, "ckpt")
    """
    if not isinstance(model, BertEncoder | BertForMLM | PCGBertPreTrainedModel):
        raise TypeError(f"save_bert saves this package's models, not a {type(model).__name__}")
    config = copy.deepcopy(model.config)
    plain = "PCGBertForMaskedLM" if isinstance(model, BertForMLM) else "PCGBertModel"
    config.architectures = [saved_class_name(model) if isinstance(model, PCGBertPreTrainedModel) else plain]
    tensors = {name: parameter.detach().cpu().contiguous() for name, parameter in model.named_parameters()}
    config.dtype = next(iter(tensors.values())).dtype
    with model_directory(dir) as staged:
        save_file(tensors, staged / "model.safetensors", metadata={"format": "pt"})
        config.save_pretrained(staged)


def load_bert(dir: str | os.PathLike[str]) -> BertForMLM:
    """Load a BERT checkpoint as a plain PyTorch module.

    Args:
        dir: a folder that `save_bert` or `save_pretrained` wrote, for this package's BERT or for transformers'.

    Returns:
        A `BertForMLM` in eval mode.

    Examples:
        >>> model = load_bert("ckpt")
    """
    checkpoint = Checkpoint(str(dir))
    checkpoint.copy_config()  # names a config that is missing or damaged
    source = checkpoint.load(PCGBertForMaskedLM, PCGBertConfig.from_pretrained(dir), dtype="auto")
    with torch.device("meta"):
        model = BertForMLM(source.config)
    model.load_state_dict(source.state_dict(keep_vars=True), assign=True)
    return model.eval()


def upstream_config(config: transformers.PreTrainedConfig) -> transformers.PreTrainedConfig:
    """Return a pcg-bert config as transformers' `BertConfig`, and any other as it is."""
    if not isinstance(config, PCGBertConfig):
        return config
    return transformers.BertConfig(**{name: x for name, x in config.to_dict().items() if name not in _OURS_ONLY})


def in_saved_format(
    config: PreTrainedConfig, save_as: str | None, source: Checkpoint | None = None
) -> PreTrainedConfig:
    """Return the config in the format that a run saves: that of the model it starts from, unless `save_as` is set."""
    is_upstream = save_as == "stock" or (source is not None and source.config.model_type == "bert")
    return upstream_config(config) if is_upstream else config
