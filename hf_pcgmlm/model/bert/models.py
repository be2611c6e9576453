"""BERT's Hugging Face classes, with stock's arguments, outputs and tensor names."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MaskedLMOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)

from ..base import PackedModel, first_positions
from ..heads import Count, MaskedLM, SequenceClassifier, TokenClassifier
from ..ops.dropout import drop
from ..packed.encoder import initialize
from ..packed.inputs import BOUNDS, Inputs, Request
from .config import PCGBertConfig, check_config
from .layers import BertEncoding, Embeddings, MLMHead, Pooler, Stack, classifier_dropout


class PCGBertPreTrainedModel(PackedModel):
    config_class = PCGBertConfig
    base_model_prefix = "bert"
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

    def _init_weights(self, module: nn.Module) -> None:
        if module is not self.get_output_embeddings() and next(module.parameters(recurse=False), None) is not None:
            initialize(module, self._fresh_stream(), self.config.initializer_range)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.base_model.embeddings.word_embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.base_model.embeddings.word_embeddings = value


class PCGBertModel(PCGBertPreTrainedModel, BertEncoding):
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
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        encoded = self._encode(inputs, Request(None if attention_mask is None else first_positions(inputs)), kwargs)
        hidden = encoded.padded()
        pooled = None if self.pooler is None else self.pooler(hidden[:, 0])
        return self._output(BaseModelOutputWithPooling, encoded, kwargs, last_hidden_state=hidden, pooler_output=pooled)


class PCGBertForMaskedLM(PCGBertPreTrainedModel, MaskedLM):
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

    def _transform(self, hidden: Tensor) -> Tensor:
        return self.cls.predictions.transform(hidden)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.cls(hidden)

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
        num_items_in_batch: Count = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        """
        Args:
            skip_logits: with labels, compute the loss on labelled rows only and return no logits. The default is
                True in training mode and False in eval mode.
            logits_at: (B, T) flags, instead of labels; returns the (N, vocab) logits of just those positions.
            num_items_in_batch: what the summed loss is divided by, instead of this batch's count of labels.
        """
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        return self._predict(inputs, labels, skip_logits, logits_at, num_items_in_batch, kwargs)


class _Classifier(PCGBertPreTrainedModel):
    def __init__(self, config: PCGBertConfig, pooled: bool) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = PCGBertModel(config, add_pooling_layer=pooled)
        self.dropout = classifier_dropout(config)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.classifier(drop(self.dropout, hidden if self.bert.pooler is None else self.bert.pooler(hidden)))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        num_items_in_batch: Count = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput | TokenClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        return self._predict(inputs, labels, num_items_in_batch, kwargs)


class PCGBertForSequenceClassification(_Classifier, SequenceClassifier):
    """Stock `BertForSequenceClassification` in its numbers and its checkpoints."""

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config, pooled=True)


class PCGBertForTokenClassification(_Classifier, TokenClassifier):
    """Stock `BertForTokenClassification` in its numbers and its checkpoints."""

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config, pooled=False)
