"""The forward pass and the loss of each task. An architecture adds the modules, under stock's names."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import MaskedLMOutput, SequenceClassifierOutput, TokenClassifierOutput

from ..errors import UsageError
from .base import PackedModel, first_positions
from .ops.linear import is_plain
from .ops.loss import SMOOTHING, at_least_float32, cross_entropy, decoder_loss, denominator
from .packed.encoder import Encoded
from .packed.inputs import IGNORE, LAYOUT, Inputs, Request, loss_request

Count = Tensor | float | None  # what a summed loss is divided by, instead of this batch's count of labels


def is_tied(model: Any) -> bool:
    """Will the decoder give the word table a dense gradient?"""
    decoder = model.get_output_embeddings()
    return is_plain(decoder) and decoder.weight is model.get_input_embeddings().weight


class MaskedLM(PackedModel):
    def _transform(self, hidden: Tensor) -> Tensor:
        """What lies between the encoder and the decoder."""
        raise NotImplementedError

    def _logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _labelled_logits(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Those that a call with labels returns."""
        return logits

    def _predict(
        self,
        inputs: Inputs,
        labels: Tensor | None,
        skip_logits: bool | None,
        logits_at: Tensor | None,
        total: Count,
        options: dict[str, Any],
    ) -> MaskedLMOutput:
        loss = logits = None
        smoothing = options.get(SMOOTHING, 0.0)
        if labels is None:
            encoded = self._encode(inputs, Request(logits_at, only=logits_at is not None), options)
            logits = self._logits(encoded.padded() if logits_at is None else encoded.tokens)
        elif logits_at is not None:
            raise UsageError("give labels or logits_at, not both")
        elif self.training if skip_logits is None else skip_logits:
            decoder = self.get_output_embeddings()
            encoded = self._encode(inputs, loss_request(labels), options, is_tied(self), options.get(LAYOUT))
            loss = decoder_loss(self._transform(encoded.tokens), decoder, encoded.select(labels), total, smoothing)
        else:
            encoded = self._encode(inputs, Request(labels != IGNORE, labels), options)
            logits = self._logits(encoded.padded())
            loss, logits = cross_entropy(logits, labels, total, smoothing), self._labelled_logits(logits, labels)
        return self._output(MaskedLMOutput, encoded, options, loss=loss, logits=logits)


class SequenceClassifier(PackedModel):
    """One label, several labels or regression, chosen as stock does."""

    def _logits(self, pooled: Tensor) -> Tensor:
        raise NotImplementedError

    def _pool(self, inputs: Inputs, options: dict[str, Any]) -> tuple[Tensor, Encoded]:
        """One vector a row: that of the first token, which is all that the last layer then runs on."""
        encoded = self._encode(inputs, Request(first_positions(inputs), only=True), options)
        return encoded.tokens, encoded

    def _predict(
        self, inputs: Inputs, labels: Tensor | None, total: Count, options: dict[str, Any]
    ) -> SequenceClassifierOutput:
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

    def _logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def _predict(
        self, inputs: Inputs, labels: Tensor | None, total: Count, options: dict[str, Any]
    ) -> TokenClassifierOutput:
        encoded = self._encode(inputs, Request(None if labels is None else labels != IGNORE), options)
        logits = encoded.layout.unpack(self._logits(encoded.tokens))
        loss = None if labels is None else cross_entropy(logits, labels, total)
        return self._output(TokenClassifierOutput, encoded, options, loss=loss, logits=logits)
