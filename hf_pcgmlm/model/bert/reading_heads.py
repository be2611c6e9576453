"""BERT's heads for question answering and for multiple choice, with stock's arguments and tensor names."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import MultipleChoiceModelOutput, QuestionAnsweringModelOutput

from ..base import first_positions
from ..ops.dropout import drop
from ..ops.loss import cross_entropy
from ..packed.inputs import BOUNDS, IGNORE, Inputs, Request
from .config import PCGBertConfig
from .layers import classifier_dropout
from .models import PCGBertModel, PCGBertPreTrainedModel


class PCGBertForQuestionAnswering(PCGBertPreTrainedModel):
    """Stock `BertForQuestionAnswering` in its numbers. Its softmax runs over padding too, so that is encoded."""

    accepts_loss_kwargs = False

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.bert = PCGBertModel(config, add_pooling_layer=False)
        self.qa_outputs = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> QuestionAnsweringModelOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        encoded = self._encode(inputs, Request(first_positions(inputs).new_ones(inputs.shape)), kwargs)
        starts, ends = (logits.contiguous() for logits in self.qa_outputs(encoded.padded()).unbind(-1))
        loss = None
        if start_positions is not None and end_positions is not None:  # an answer beyond the row counts for nothing
            told = (
                at.clamp(min=0).masked_fill(at >= inputs.shape[1], IGNORE) for at in (start_positions, end_positions)
            )
            loss = sum(map(cross_entropy, (starts, ends), told)) / 2
        return self._output(
            QuestionAnsweringModelOutput, encoded, kwargs, loss=loss, start_logits=starts, end_logits=ends
        )


class PCGBertForMultipleChoice(PCGBertPreTrainedModel):
    """Stock `BertForMultipleChoice` in its numbers. Its inputs are (B, choices, T)."""

    accepts_loss_kwargs = False

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config)
        self.bert = PCGBertModel(config)
        self.dropout = classifier_dropout(config)
        self.classifier = nn.Linear(config.hidden_size, 1)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MultipleChoiceModelOutput:
        given = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        inputs = Inputs(*(None if x is None else x.flatten(0, 1) for x in given))
        encoded = self._encode(inputs, Request(first_positions(inputs), only=True), kwargs)
        assert self.bert.pooler is not None
        logits = self.classifier(drop(self.dropout, self.bert.pooler(encoded.tokens)))
        logits = logits.view(next(x for x in (input_ids, inputs_embeds) if x is not None).shape[:2])
        loss = None if labels is None else cross_entropy(logits, labels)
        return self._output(MultipleChoiceModelOutput, encoded, kwargs, loss=loss, logits=logits)
