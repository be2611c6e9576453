"""ModernBERT's Hugging Face classes, with transformers' config, arguments, outputs and checkpoints."""

import math
from typing import Any

from torch import Tensor, nn
from transformers import ModernBertConfig, PreTrainedConfig
from transformers import modeling_outputs as outputs

from pcgmlm_runtime.settings import reading_length

from ...errors import UsageError
from ..base import PackedModel, initialize
from ..heads import Count, MaskedLM, SequenceClassifier, TokenClassifier
from ..ops.linear import drop, project
from ..packed import BOUNDS, IGNORE, Encoded, Inputs, PackedEncoder, Request
from .layers import Embeddings, Head, PCGModernBertLayer, encode, head_size, norm

_DECLARED_LENGTH, _LONGEST_WINDOW = 8192, 512


def check_config(config: ModernBertConfig) -> None:
    if config.hidden_size % (2 * config.num_attention_heads):
        raise UsageError(
            f"the width ({config.hidden_size}) must be an even multiple of the heads ({config.num_attention_heads})"
        )
    settings: dict[str, tuple[object, object]] = {  # each value, and the only one that is supported
        f"rope_type of {kind}": (config.rope_parameters[kind]["rope_type"], "default") for kind in config.layer_types
    }
    settings["sparse_pred_ignore_index"] = config.sparse_pred_ignore_index, IGNORE
    settings["head_dim"] = getattr(config, "head_dim", None) or head_size(config), head_size(config)
    for name, (value, only) in settings.items():
        if value != only:
            raise UsageError(f"PCGModernBert supports only {only!r} as {name}, got {value!r}; use transformers' class")


def preset_shape(layers: int, width: int, dropout: float, length: int) -> dict[str, object]:
    """Return a new model's settings. On short sequences it learns windows alone, which are right at any length."""
    windows = {"layer_types": ["sliding_attention"] * layers, "max_position_embeddings": _DECLARED_LENGTH}
    return {
        **(windows | {"local_attention": max(2, length)} if length <= _LONGEST_WINDOW else {}),
        "num_attention_heads": width // (32 if width < 512 else 64),
        "intermediate_size": 3 * width // 2,
        "attention_bias": True,
        "classifier_pooling": "mean",
        "embedding_dropout": dropout,
        "mlp_dropout": dropout,
    }


def with_global_layers(config: ModernBertConfig) -> dict[str, object]:
    """Return the settings that make the last layer global, and each third before it. They keep their rotations."""
    kinds = ["sliding_attention" if depth % 3 else "full_attention" for depth in range(config.num_hidden_layers)]
    rotations = {kind: dict(config.rope_parameters["sliding_attention"]) for kind in config.rope_parameters}
    return {"layer_types": kinds[::-1], "rope_parameters": rotations}


class PCGModernBertPreTrainedModel(PackedModel):
    config_class = ModernBertConfig
    base_model_prefix = "model"
    _token_embeddings = "tok_embeddings"
    _no_split_modules = ["PCGModernBertLayer"]
    _keys_to_ignore_on_load_unexpected = [r"^(head|decoder)\."]

    def __init__(self, config: ModernBertConfig) -> None:
        check_config(config)
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        name = next(name for name, known in self.named_modules() if known is module)
        std = self.config.hidden_size**-0.5 if name == "classifier" else self.config.initializer_range
        if name.endswith(("Wo", "dense", "decoder")):
            std /= math.sqrt(2 * self.config.num_hidden_layers)
        if next(module.parameters(recurse=False), None) is not None:
            initialize(module, self._init_stream(), std)


class PCGModernBertModel(PCGModernBertPreTrainedModel, PackedEncoder):
    """The encoder, with the arguments and outputs of transformers' `ModernBertModel`.

    Args:
        config: a `ModernBertConfig`.

    Examples:
        >>> model = PCGModernBertModel.from_pretrained("ckpt")
        >>> hidden = model(**tok("Some text.", return_tensors="pt")).last_hidden_state
    """

    _packed_forward = encode

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.embeddings = Embeddings(config)
        self.layers = nn.ModuleList(PCGModernBertLayer(config, depth) for depth in range(config.num_hidden_layers))
        self.final_norm = norm(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> outputs.BaseModelOutput:
        inputs = Inputs(input_ids, attention_mask, None, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        encoded = self._encode(inputs, Request(), kwargs)
        return self._output(outputs.BaseModelOutput, encoded, kwargs, last_hidden_state=encoded.padded())


class PCGModernBertForMaskedLM(PCGModernBertPreTrainedModel, MaskedLM):
    """Gives the outputs of transformers' `ModernBertForMaskedLM`, and also takes `PCGBertForMaskedLM`'s keywords.

    In training mode with labels, `logits` is None unless the call has `skip_logits=False`.

    Args:
        config: a `ModernBertConfig`.

    Examples:
        >>> model = PCGModernBertForMaskedLM.from_pretrained("ckpt")
        >>> loss = model(**PCGMLMCollator(tok)(examples)).loss
    """

    _tied_weights_keys = {"decoder.weight": "model.embeddings.tok_embeddings.weight"}

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.model = PCGModernBertModel(config)
        self.head = Head(config)
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, bias=config.decoder_bias)
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.decoder

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.decoder = new_embeddings

    def _transform(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def _logits(self, hidden: Tensor) -> Tensor:
        return project(self.decoder, self.head(hidden))

    def _labelled_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits[labels != IGNORE] if self.config.sparse_prediction else logits

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        skip_logits: bool | None = None,
        logits_at: Tensor | None = None,
        num_items_in_batch: Count = None,
        **kwargs: Any,
    ) -> outputs.MaskedLMOutput:
        inputs = Inputs(input_ids, attention_mask, None, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        return self._predict(inputs, labels, skip_logits, logits_at, num_items_in_batch, kwargs)


class _Classifier(PCGModernBertPreTrainedModel):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = PCGModernBertModel(config)
        self.head = Head(config)
        self.drop = nn.Dropout(config.classifier_dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.classifier(drop(self.drop, self.head(hidden)))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        num_items_in_batch: Count = None,
        **kwargs: Any,
    ) -> outputs.SequenceClassifierOutput | outputs.TokenClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, None, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        return self._predict(inputs, labels, num_items_in_batch, kwargs)


class PCGModernBertForSequenceClassification(_Classifier, SequenceClassifier):
    """Gives the outputs of transformers' `ModernBertForSequenceClassification`, and shares its checkpoints.

    Args:
        config: a `ModernBertConfig`, with `num_labels`.

    Examples:
        >>> model = PCGModernBertForSequenceClassification.from_pretrained("ckpt", num_labels=3)
        >>> logits = model(**tok("Some text.", return_tensors="pt")).logits
    """

    def _pool(self, inputs: Inputs, options: dict) -> tuple[Tensor, Encoded]:
        if self.config.classifier_pooling == "cls":
            return super()._pool(inputs, options)
        encoded, mask = self._encode(inputs, Request(), options), inputs.attention_mask
        hidden = encoded.padded()
        if mask is None:
            return hidden.mean(1), encoded
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1), encoded


class PCGModernBertForTokenClassification(_Classifier, TokenClassifier):
    """Gives the outputs of transformers' `ModernBertForTokenClassification`, and shares its checkpoints.

    Args:
        config: a `ModernBertConfig`, with `num_labels`.

    Examples:
        >>> model = PCGModernBertForTokenClassification.from_pretrained("ckpt", num_labels=3)
        >>> logits = model(**tok("Some text.", return_tensors="pt")).logits
    """


MAX_MEAN_POOLING_LENGTH = 512  # Averaging over more tokens dilutes the one sentence that decides the label.


def has_only_windows(config: PreTrainedConfig) -> bool:
    return config.model_type == "modernbert" and "full_attention" not in config.layer_types


def classifier_length(config: PreTrainedConfig) -> int:
    """Return the longest sequence to fine-tune on. Windowed layers see no further in a longer one."""
    return min(reading_length(config), MAX_MEAN_POOLING_LENGTH) if has_only_windows(config) else reading_length(config)
