"""What all of our Hugging Face classes share, whatever their architecture and head."""

from collections import defaultdict
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from ..errors import UsageError
from ..pcg32 import PCG32, normals
from .layout import Layout
from .ops.internals import is_loaded
from .packed import Encoded, Inputs, Request

_DECODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache", "head_mask")
_INIT_BLOCK = 1 << 20


class PackedModel(PreTrainedModel):
    """A model whose `base_model` is a `PackedEncoder`."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _token_embeddings: str  # their name in `base_model.embeddings`

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.register_load_state_dict_pre_hook(complete_state_dict)

    def get_input_embeddings(self) -> nn.Embedding:
        return getattr(self.base_model.embeddings, self._token_embeddings)

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        setattr(self.base_model.embeddings, self._token_embeddings, value)

    def _init_stream(self) -> PCG32:
        owner = self.base_model  # a head continues the encoder's random stream
        if "_init_rng" not in vars(owner):
            seed = getattr(self.config, "init_seed", None)
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            owner._init_rng = PCG32(seed).substream("init")
        return owner._init_rng

    def save_pretrained(self, save_directory: str | PathLike[str], is_main_process: bool = True, **kwargs: Any) -> None:
        """Write the current tensor names, even for weights that came as `gamma` and `beta`, and the config's format."""
        super().save_pretrained(save_directory, is_main_process, **{"save_original_format": False, **kwargs})
        self.config.architectures = [saved_class_name(self)]
        if getattr(self, "should_save_on_this_rank", bool)(is_main_process):
            self.config.save_pretrained(save_directory)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Nothing to do. The inherited method would make later saves copy this file out of its package."""

    def _option(self, name: str, options: dict) -> bool:
        """The call's value of an option, or else the config's."""
        return bool(getattr(self.config, name) if options.get(name) is None else options.get(name))

    def _encode(self, inputs: Inputs, request: Request, options: dict, layout: Layout | None = None) -> Encoded:
        for name in _DECODER_ARGUMENTS:
            if options.get(name) is not None:
                raise UsageError(f"{type(self).__name__} is an encoder and does not take {name}")
        states, weights = self._option("output_hidden_states", options), self._option("output_attentions", options)
        if states or weights:  # these have no place for filler tokens
            return self.base_model.serve(inputs, replace(request, for_loss=False, dense=weights), None, states)
        return self.base_model.serve(inputs, request, layout)

    def _output(self, kind: type, encoded: Encoded, options: dict, **values: Tensor | None) -> ModelOutput:
        output = kind(hidden_states=encoded.hidden_states, attentions=encoded.attentions, **values)
        return output if self._option("return_dict", options) else output.to_tuple()


def saved_class_name(model: PreTrainedModel) -> str:
    """Return the class for config.json. With a config of transformers, it is the class of transformers too."""
    name = type(model).__name__.removeprefix("FSDP")
    is_upstream = isinstance(model, PackedModel) and type(model.config).__module__.startswith("transformers.")
    return name.removeprefix("PCG") if is_upstream and name.startswith(("PCGBert", "PCGModernBert")) else name


def first_positions(inputs: Inputs) -> Tensor:
    """Flags on the position that a pooler reads."""
    return (torch.arange(inputs.shape[1], device=inputs.device) == 0).expand(inputs.shape)


@torch.no_grad()
def initialize(module: nn.Module, rng: PCG32, std: float) -> None:
    """Initialize a module's own parameters, except those that a checkpoint has filled."""
    for name, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta or is_loaded(parameter):
            continue
        if parameter.ndim == 1:
            parameter.fill_(name == "weight")  # a LayerNorm's gain is 1, a bias 0
        else:
            for block in parameter.view(-1).split(_INIT_BLOCK):
                block.copy_(torch.from_numpy(normals(rng, len(block)) * std))


_LEGACY = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def modern_name(name: str) -> str:
    for old, new in _LEGACY.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def complete_state_dict(module: nn.Module, state: dict, prefix: str = "", *_: object) -> None:
    """A `load_state_dict` pre-hook: rename `gamma` and `beta`, and give a tied tensor under each of its names."""
    aliases = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        aliases[id(parameter)].append(prefix + name)
    own = {name for names in aliases.values() for name in names}
    for name in [name for name in state if name not in own and modern_name(name) in own]:
        state[modern_name(name)] = state.pop(name)
    for names in aliases.values():
        if present := [name for name in names if name in state]:
            for name in names:
                state.setdefault(name, state[present[0]])
