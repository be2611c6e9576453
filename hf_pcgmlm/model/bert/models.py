"""BERT's Hugging Face classes, with the arguments, outputs and tensor names of transformers' BERT."""

from typing import Any

from torch import Tensor, nn
from transformers import modeling_outputs as outputs

from ..base import PackedModel, first_positions, initialize
from ..heads import Count, MaskedLM, SequenceClassifier, TokenClassifier
from ..ops.linear import drop
from ..ops.loss import cross_entropy
from ..packed import BOUNDS, IGNORE, Inputs, PackedEncoder, Request
from .config import PCGBertConfig, check_config
from .layers import Embeddings, MLMHead, Pooler, Stack, classifier_dropout, encode


class PCGBertPreTrainedModel(PackedModel):
    config_class = PCGBertConfig
    base_model_prefix = "bert"
    _token_embeddings = "word_embeddings"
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
            initialize(module, self._init_stream(), self.config.initializer_range)


class PCGBertModel(PCGBertPreTrainedModel, PackedEncoder):
    """The encoder, with the arguments and outputs of transformers' `BertModel`.

    Args:
        config: a `PCGBertConfig`.
        add_pooling_layer: false for the encoder of a masked LM, which has no pooler.

    Examples:
        >>> model = PCGBertModel.from_pretrained("ckpt", add_pooling_layer=False)
        >>> hidden = model(**tok("Some text.", return_tensors="pt")).last_hidden_state
    """

    _packed_forward = encode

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
    ) -> outputs.BaseModelOutputWithPooling:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        encoded = self._encode(inputs, Request(None if attention_mask is None else first_positions(inputs)), kwargs)
        hidden = encoded.padded()
        pooled = None if self.pooler is None else self.pooler(hidden[:, 0])
        return self._output(
            outputs.BaseModelOutputWithPooling, encoded, kwargs, last_hidden_state=hidden, pooler_output=pooled
        )


class PCGBertForMaskedLM(PCGBertPreTrainedModel, MaskedLM):
    """Gives the outputs of transformers' `BertForMaskedLM`, and shares its checkpoints.

    In training mode with labels, `logits` is None unless the call has `skip_logits=False`.

    Args:
        config: a `PCGBertConfig`.

    Examples:
        >>> model = PCGBertForMaskedLM.from_pretrained("ckpt")
        >>> loss = model(**PCGMLMCollator(tok)(examples)).loss
    """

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
    ) -> outputs.MaskedLMOutput:
        """
        Args:
            skip_logits: with labels, compute the loss on labelled positions only and return no logits. The default is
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
    ) -> outputs.SequenceClassifierOutput | outputs.TokenClassifierOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        return self._predict(inputs, labels, num_items_in_batch, kwargs)


class PCGBertForSequenceClassification(_Classifier, SequenceClassifier):
    """Gives the outputs of transformers' `BertForSequenceClassification`, and shares its checkpoints.

    Args:
        config: a `PCGBertConfig`, with `num_labels`.

    Examples:
        >>> model = PCGBertForSequenceClassification.from_pretrained("ckpt", num_labels=3)
        >>> logits = model(**tok("Some text.", return_tensors="pt")).logits
    """

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config, pooled=True)


class PCGBertForTokenClassification(_Classifier, TokenClassifier):
    """Gives the outputs of transformers' `BertForTokenClassification`, and shares its checkpoints.

    Args:
        config: a `PCGBertConfig`, with `num_labels`.

    Examples:
        >>> model = PCGBertForTokenClassification.from_pretrained("ckpt", num_labels=3)
        >>> logits = model(**tok("Some text.", return_tensors="pt")).logits
    """

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config, pooled=False)


class PCGBertForQuestionAnswering(PCGBertPreTrainedModel):
    """Gives the outputs of transformers' `BertForQuestionAnswering`. Its softmax covers the padding too.

    Args:
        config: a `PCGBertConfig`.

    Examples:
        >>> model = PCGBertForQuestionAnswering.from_pretrained("ckpt")
        >>> starts = model(**tok("Who wrote it?", "Ada wrote it.", return_tensors="pt")).start_logits
    """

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
    ) -> outputs.QuestionAnsweringModelOutput:
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds, kwargs.get(BOUNDS))
        encoded = self._encode(inputs, Request(first_positions(inputs).new_ones(inputs.shape)), kwargs)
        starts, ends = (logits.contiguous() for logits in self.qa_outputs(encoded.padded()).unbind(-1))
        loss = None
        if start_positions is not None and end_positions is not None:  # an answer beyond the end is ignored
            targets = [at.clamp(min=0) for at in (start_positions, end_positions)]
            start, end = (at.masked_fill(at >= inputs.shape[1], IGNORE) for at in targets)
            loss = (cross_entropy(starts, start) + cross_entropy(ends, end)) / 2
        return self._output(
            outputs.QuestionAnsweringModelOutput, encoded, kwargs, loss=loss, start_logits=starts, end_logits=ends
        )


class PCGBertForMultipleChoice(PCGBertPreTrainedModel):
    """Gives the outputs of transformers' `BertForMultipleChoice`. Its inputs are (B, choices, T).

    Args:
        config: a `PCGBertConfig`.

    Examples:
        >>> model = PCGBertForMultipleChoice.from_pretrained("ckpt")
        >>> choices = tok(["It rains."] * 2, ["Take a coat.", "Take a fan."], padding=True, return_tensors="pt")
        >>> logits = model(**{name: tensor[None] for name, tensor in choices.items()}).logits
    """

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
    ) -> outputs.MultipleChoiceModelOutput:
        given = input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds
        inputs = Inputs(*(None if x is None else x.flatten(0, 1) for x in given))
        encoded = self._encode(inputs, Request(first_positions(inputs), only=True), kwargs)
        assert self.bert.pooler is not None
        logits = self.classifier(drop(self.dropout, self.bert.pooler(encoded.tokens)))
        logits = logits.view(next(x for x in (input_ids, inputs_embeds) if x is not None).shape[:2])
        loss = None if labels is None else cross_entropy(logits, labels)
        return self._output(outputs.MultipleChoiceModelOutput, encoded, kwargs, loss=loss, logits=logits)
