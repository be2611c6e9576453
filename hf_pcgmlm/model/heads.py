"""The forward pass and the loss of each task. An architecture adds the modules, under transformers' names."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import MaskedLMOutput, SequenceClassifierOutput, TokenClassifierOutput

from ..errors import UsageError
from .base import PackedModel, first_positions
from .ops.loss import SMOOTHING, at_least_float32, cross_entropy, decoder_loss, denominator
from .packed.encoder import Encoded
from .packed.inputs import IGNORE, LAYOUT, Inputs, Request, loss_request

Count = Tensor | float | None  # what a summed loss is divided by, instead of this batch's count of labels


class MaskedLM(PackedModel):
    _transform: Callable[[Tensor], Tensor]  # what lies between the encoder and the decoder
    _logits: Callable[[Tensor], Tensor]

    def _labelled_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The logits that a call with labels returns."""
        return logits

    def _predict(
        self,
        inputs: Inputs,
        labels: Tensor | None,
        skip: bool | None,
        where: Tensor | None,
        total: Count,
        options: dict,
    ) -> MaskedLMOutput:
        """`skip` and `where` are the `skip_logits` and `logits_at` of `forward`."""
        loss = logits = None
        smoothing = options.get(SMOOTHING, 0.0)
        if labels is None:
            encoded = self._encode(inputs, Request(where, only=where is not None), options)
            logits = self._logits(encoded.padded() if where is None else encoded.tokens)
        elif where is not None:
            raise UsageError("give labels or logits_at, not both")
        elif self.training if skip is None else skip:
            decoder = self.get_output_embeddings()
            encoded = self._encode(inputs, loss_request(labels), options, options.get(LAYOUT))
            loss = decoder_loss(self._transform(encoded.tokens), decoder, encoded.select(labels), total, smoothing)
        else:
            encoded = self._encode(inputs, Request(labels != IGNORE, labels), options)
            logits = self._logits(encoded.padded())
            loss, logits = cross_entropy(logits, labels, total, smoothing), self._labelled_logits(logits, labels)
        return self._output(MaskedLMOutput, encoded, options, loss=loss, logits=logits)


class SequenceClassifier(PackedModel):
    """One label, several labels or regression, chosen as in transformers."""

    _logits: Callable[[Tensor], Tensor]

    def _pool(self, inputs: Inputs, options: dict) -> tuple[Tensor, Encoded]:
        """One vector for each sequence: that of its first token. The last layer runs on those tokens only."""
        encoded = self._encode(inputs, Request(first_positions(inputs), only=True), options)
        return encoded.tokens, encoded

    def _predict(self, inputs: Inputs, labels: Tensor | None, total: Count, options: dict) -> SequenceClassifierOutput:
        pooled, encoded = self._pool(inputs, options)
        logits = self._logits(pooled)
        loss = None if labels is None else self._loss(logits, labels, total)
        return self._output(SequenceClassifierOutput, encoded, options, loss=loss, logits=logits)

    def _loss(self, logits: Tensor, labels: Tensor, total: Count) -> Tensor:
        if self.config.problem_type is None:
            several = "multi_label_classification" if labels.is_floating_point() else "single_label_classification"
            self.config.problem_type = "regression" if self.num_labels == 1 else several
        if self.config.problem_type == "single_label_classification":
            return cross_entropy(logits, labels, total)
        if labels.numel() != logits.numel():
            raise UsageError(f"labels have shape {tuple(labels.shape)}, but the logits have {tuple(logits.shape)}")
        logits = at_least_float32(logits)
        measure = F.mse_loss if self.config.problem_type == "regression" else F.binary_cross_entropy_with_logits
        summed = measure(logits, labels.reshape(logits.shape).to(logits.dtype), reduction="sum")
        return summed / denominator(total, labels.numel(), logits.device)


class TokenClassifier(PackedModel):
    """A label for each token; -100 is ignored."""

    _logits: Callable[[Tensor], Tensor]

    def _predict(self, inputs: Inputs, labels: Tensor | None, total: Count, options: dict) -> TokenClassifierOutput:
        encoded = self._encode(inputs, Request(None if labels is None else labels != IGNORE), options)
        logits = encoded.layout.unpack(self._logits(encoded.tokens))
        loss = None if labels is None else cross_entropy(logits, labels, total)
        return self._output(TokenClassifierOutput, encoded, options, loss=loss, logits=logits)
