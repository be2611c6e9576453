"""The Hugging Face face: the base class, the encoder and the masked LM."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, MaskedLMOutput

from ..pcg32 import PCG32
from .config import PCGBertConfig, check_config
from .encoder import Encoded, Encoding, Stack, initialize
from .inputs import IGNORE, Inputs
from .layers import Embeddings, MLMHead, Pooler
from .linear import is_plain
from .loss import cross_entropy, decoder_loss
from .names import complete_state_dict

_DECODER_ARGUMENTS = ("encoder_hidden_states", "encoder_attention_mask", "past_key_values", "cache", "head_mask")


class PCGBertPreTrainedModel(PreTrainedModel):
    config_class = PCGBertConfig
    base_model_prefix = "bert"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["PCGBertLayer"]
    # Parts of a pretraining checkpoint that a model may have no use for.
    _keys_to_ignore_on_load_unexpected = [
        r"embeddings\.position_ids",
        r"pooler\.",
        r"^(cls|generator|discriminator_predictions)\.",
    ]

    def __init__(self, config: PCGBertConfig) -> None:
        check_config(config)
        super().__init__(config)
        self.register_load_state_dict_pre_hook(complete_state_dict)

    def _init_weights(self, module: nn.Module) -> None:
        if module is self.get_output_embeddings() or next(module.parameters(recurse=False), None) is None:
            return
        owner = self.base_model  # a head goes on in the encoder's stream
        if "_init_rng" not in vars(owner):
            seed = self.config.init_seed
            owner._init_rng = PCG32(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed).substream(
                "init"
            )
        initialize(module, owner._init_rng, self.config.initializer_range)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.base_model.embeddings.word_embeddings = value

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Write today's tensor names, even for weights that came as `gamma` and `beta`."""
        return super().save_pretrained(*args, **{"save_original_format": False, **kwargs})

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Nothing to do; see `PCGBertConfig.register_for_auto_class`."""

    def _asked(self, name: str, options: dict[str, Any]) -> bool:
        return bool(getattr(self.config, name) if options.get(name) is None else options[name])

    def _encode(
        self,
        inputs: Inputs,
        options: dict[str, Any],
        wanted: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        only: bool = False,
        sparse: bool = False,
    ) -> Encoded:
        for name in _DECODER_ARGUMENTS:
            if options.get(name) is not None:
                raise ValueError(f"PCGBert is an encoder and does not take {name}")
        states, weights = self._asked("output_hidden_states", options), self._asked("output_attentions", options)
        sparse = sparse and not (states or weights)  # a loss on those alone would leave the gradient sparse
        return self.base_model.encode(
            inputs, wanted, labels, only=only, hidden_states=states, attentions=weights, sparse=sparse
        )

    def _output(self, kind: type, encoded: Encoded, options: dict[str, Any], **values: Any) -> Any:
        output = kind(hidden_states=encoded.hidden_states, attentions=encoded.attentions, **values)
        return output if self._asked("return_dict", options) else output.to_tuple()


def first_positions(inputs: Inputs) -> Tensor:
    """Flags on the position that the pooler reads."""
    return (torch.arange(inputs.shape[1], device=inputs.device) == 0).expand(inputs.shape)


class PCGBertModel(PCGBertPreTrainedModel, Encoding):
    """The encoder, with stock `BertModel`'s arguments and outputs."""

    def __init__(self, config: PCGBertConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.encoder = Stack(config)
        self.pooler = Pooler(config) if add_pooling_layer else None
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self._encode(inputs, kwargs, None if attention_mask is None else first_positions(inputs))
        hidden = encoded.padded()
        pooled = None if self.pooler is None else self.pooler(hidden[:, 0])
        return self._output(BaseModelOutputWithPooling, encoded, kwargs, last_hidden_state=hidden, pooler_output=pooled)


class PCGBertForMaskedLM(PCGBertPreTrainedModel):
    """Stock `BertForMaskedLM` in its numbers and its checkpoints."""

    _tied_weights_keys = {
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config)
        self.bert = PCGBertModel(config, add_pooling_layer=False)
        self.cls = MLMHead(config, self.bert.embeddings.word_embeddings)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.cls.predictions.decoder

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.cls.predictions.decoder = new_embeddings
        self.cls.predictions.bias = new_embeddings.bias

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        skip_logits: bool | None = None,
        logits_at: Tensor | None = None,
        num_items_in_batch: Tensor | float | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        """
        Args:
            skip_logits: with labels, compute the loss on labelled rows only and return no logits. The default is
                True in training mode and False in eval mode.
            logits_at: (B, T) flags, instead of labels; returns the (N, vocab) logits of just those positions.
            num_items_in_batch: what the summed loss is divided by, instead of this batch's count of labels.
        """
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        head = self.cls.predictions
        loss = logits = None
        if labels is None:
            encoded = self._encode(inputs, kwargs, logits_at, only=logits_at is not None)
            logits = self.cls(encoded.padded() if logits_at is None else encoded.tokens)
        elif logits_at is not None:
            raise ValueError("give labels or logits_at, not both")
        elif self.training if skip_logits is None else skip_logits:
            tied = is_plain(head.decoder) and head.decoder.weight is self.get_input_embeddings().weight
            encoded = self._encode(inputs, kwargs, labels != IGNORE, labels, only=True, sparse=tied)
            loss = decoder_loss(
                head.transform(encoded.tokens), head.decoder, encoded.select(labels), num_items_in_batch
            )
        else:
            encoded = self._encode(inputs, kwargs, labels != IGNORE, labels)
            logits = self.cls(encoded.padded())
            loss = cross_entropy(logits, labels, num_items_in_batch)
        return self._output(MaskedLMOutput, encoded, kwargs, loss=loss, logits=logits)
