"""What all of our Hugging Face classes share, whatever their architecture and head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import UsageError
from ..pcg32 import PCG32
from .io.tensor_names import complete_state_dict
from .packed.encoder import Encoded
from .packed.inputs import Inputs, Request
from .packed.layout import Layout

_DECODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache", "head_mask")


class PackedModel(PreTrainedModel):
    """Its `base_model` is an `Encoding`."""

    supports_gradient_checkpointing = True
    _supports_sdpa = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.register_load_state_dict_pre_hook(complete_state_dict)

    def _fresh_stream(self) -> PCG32:
        owner = self.base_model  # a head goes on in the encoder's stream
        if "_init_rng" not in vars(owner):
            seed = getattr(self.config, "init_seed", None)
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            owner._init_rng = PCG32(seed).substream("init")
        return owner._init_rng

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Write today's tensor names, even for weights that came as `gamma` and `beta`."""
        return super().save_pretrained(*args, **{"save_original_format": False, **kwargs})

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Nothing to do. The inherited method would make later saves copy this file out of its package."""

    def _asked(self, name: str, options: dict[str, Any]) -> bool:
        return bool(getattr(self.config, name) if options.get(name) is None else options[name])

    def _encode(
        self,
        inputs: Inputs,
        request: Request,
        options: dict[str, Any],
        sparse: bool = False,
        layout: Layout | None = None,
    ) -> Encoded:
        for name in _DECODER_ARGUMENTS:
            if options.get(name) is not None:
                raise UsageError(f"{type(self).__name__} is an encoder and does not take {name}")
        states, weights = self._asked("output_hidden_states", options), self._asked("output_attentions", options)
        if states or weights:  # a loss on those alone would leave the gradient sparse, and they have no spare tokens
            return self.base_model.serve(inputs, replace(request, for_loss=False, dense=weights), None, states)
        return self.base_model.serve(inputs, request, layout, False, sparse)

    def _output(self, kind: type, encoded: Encoded, options: dict[str, Any], **values: Any) -> Any:
        output = kind(hidden_states=encoded.hidden_states, attentions=encoded.attentions, **values)
        return output if self._asked("return_dict", options) else output.to_tuple()


def first_positions(inputs: Inputs) -> Tensor:
    """Flags on the position that a pooler reads."""
    return (torch.arange(inputs.shape[1], device=inputs.device) == 0).expand(inputs.shape)
