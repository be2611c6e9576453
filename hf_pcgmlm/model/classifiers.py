"""Sequence and token classification on the unpadded encoder, under stock's tensor names."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput

from .config import PCGBertConfig
from .dropout import drop
from .inputs import IGNORE, Inputs
from .loss import at_least_float32, cross_entropy, denominator
from .pretrained import PCGBertModel, PCGBertPreTrainedModel, first_positions


class _Classifier(PCGBertPreTrainedModel):
    def __init__(self, config: PCGBertConfig, pooled: bool) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = PCGBertModel(config, add_pooling_layer=pooled)
        rate = config.classifier_dropout
        self.dropout = nn.Dropout(config.hidden_dropout_prob if rate is None else rate)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()


class PCGBertForSequenceClassification(_Classifier):
    """One label, several labels or regression, chosen as stock does. The last layer runs on the first token only."""

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config, pooled=True)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        num_items_in_batch: Tensor | float | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self._encode(inputs, kwargs, first_positions(inputs), only=True)
        assert self.bert.pooler is not None
        logits = self.classifier(drop(self.dropout, self.bert.pooler(encoded.tokens)))
        loss = None if labels is None else self._loss(logits, labels, num_items_in_batch)
        return self._output(SequenceClassifierOutput, encoded, kwargs, loss=loss, logits=logits)

    def _loss(self, logits: Tensor, labels: Tensor, total: Tensor | float | None) -> Tensor:
        if self.config.problem_type is None:
            several = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
            self.config.problem_type = "regression" if self.num_labels == 1 else several
        if self.config.problem_type == "single_label_classification":
            return cross_entropy(logits, labels, total)
        if labels.numel() != logits.numel():
            raise ValueError(f"labels have shape {tuple(labels.shape)}, but the logits have {tuple(logits.shape)}")
        logits = at_least_float32(logits)
        measure = F.mse_loss if self.config.problem_type == "regression" else F.binary_cross_entropy_with_logits
        summed = measure(logits, labels.reshape(logits.shape).to(logits.dtype), reduction="sum")
        return summed / denominator(total, labels.numel(), logits.device)


class PCGBertForTokenClassification(_Classifier):
    """A label for each token; -100 is ignored."""

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config, pooled=False)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        num_items_in_batch: Tensor | float | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)
        encoded = self._encode(inputs, kwargs, None if labels is None else labels != IGNORE)
        logits = encoded.layout.unpack(self.classifier(drop(self.dropout, encoded.tokens)))
        loss = None if labels is None else cross_entropy(logits, labels, num_items_in_batch)
        return self._output(TokenClassifierOutput, encoded, kwargs, loss=loss, logits=logits)
