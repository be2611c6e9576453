"""The forward pass and the loss of each task. An architecture adds the modules, under transformers' names."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import MaskedLMOutput, SequenceClassifierOutput, TokenClassifierOutput

from ..errors import UsageError
from .base import PackedModel, first_positions
from .ops.loss import SMOOTHING, at_least_float32, cross_entropy, decoder_loss, denominator
from .packed import IGNORE, LAYOUT, Encoded, Inputs, Request, loss_request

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


_HEAD_DEVIATION = 0.02


def output_layer(model: PreTrainedModel) -> nn.Linear:
    """Return the linear layer that gives a classifier's logits."""
    encoder = set(model.base_model.modules())
    return [each for each in model.modules() if isinstance(each, nn.Linear) and each not in encoder][-1]


@contextmanager
def standardized_head(model: PreTrainedModel, mean: float, scale: float) -> Iterator[None]:
    """Within this context, the output layer's parameters are those for labels of mean 0 and deviation 1.

    The model's outputs, its checkpoints and its parameters afterwards are in the user's units. `scale` is a power of
    two and the bias stays `mean`, so converting the parameters loses no bit, and a resume is exact.
    """
    layer = output_layer(model)

    def to_users_units(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
        state[f"{prefix}weight"], state[f"{prefix}bias"] = (
            state[f"{prefix}weight"] * scale,
            state[f"{prefix}bias"] + mean,
        )

    def from_users_units(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
        state[f"{prefix}weight"], state[f"{prefix}bias"] = state[f"{prefix}weight"] / scale, state[f"{prefix}bias"] * 0

    weight = layer.weight.data  # a head that was trained in other units keeps its direction
    weight.mul_(_HEAD_DEVIATION / weight.square().mean().sqrt().clamp(min=torch.finfo(weight.dtype).tiny))
    layer.bias.requires_grad_(False).zero_()
    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_hook(lambda _, __, output: output.float() * scale + mean))
        hooks.enter_context(layer.register_state_dict_post_hook(to_users_units))
        hooks.enter_context(layer.register_load_state_dict_pre_hook(from_users_units))
        yield
    with torch.no_grad():
        layer.weight.mul_(scale)
        layer.bias.add_(mean).requires_grad_(True)
