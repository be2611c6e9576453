"""A tagger's student also learns to predict the teacher's hidden states (Mukherjee and Awadallah, 2020).

They say far more about a word than its tag, and cost the teacher nothing. The cache of the teacher's outputs holds
their leading principal components after each word's logits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import TokenClassifierOutput
from transformers.utils import ModelOutput

from ...model.heads import output_layer
from ...tasks.losses import TEACHER_STATES, CrossEntropy, Targets

_COMPONENTS = 64
_DEPTH = 2 / 3  # of the teacher. Its last layers keep little but the tag
_WEIGHT = 2.0  # of the states' mean squared error, beside the tags' cross-entropy


def principal_axes(states: Tensor) -> Tensor:
    """Return the mean, and then the axes. They are half whitened, so that no outlier channel takes the whole loss."""
    states = states.nan_to_num(0, 0, 0)  # a damaged teacher is refused when it labels
    _, spreads, axes = torch.linalg.svd(centred := states - states.mean(0), full_matrices=False)
    axes = axes[:_COMPONENTS] / spreads[:_COMPONENTS, None].clamp(min=1e-3 * spreads[0] + 1e-9).sqrt()
    return torch.vstack([states.mean(0), axes / (centred @ axes.T).std().clamp(min=1e-9)])


class WithStates(nn.Module):
    """A teacher whose logits are followed by its hidden states: along `axes`, or whole if there are none."""

    def __init__(self, model: PreTrainedModel, axes: Tensor | None) -> None:
        super().__init__()
        self.model, self.device, self.axes = model, model.device, None if axes is None else axes.to(model.device)

    def forward(self, **inputs: Any) -> TokenClassifierOutput:
        outputs, length = self.model(**inputs, output_hidden_states=True), inputs["input_ids"].shape[1]
        layers = [each for each in outputs.hidden_states if each.shape[1] >= length]  # Funnel pools, and BigBird pads
        states = layers[round(_DEPTH * (len(layers) - 1))][:, :length].float()
        states = states if self.axes is None else (states - self.axes[0]) @ self.axes[1:].T
        return TokenClassifierOutput(logits=torch.cat([outputs.logits.float(), states.float()], -1))


class TagsAndStates(CrossEntropy):
    """The loss of a tagger's student. A token that the teacher has not seen has zeros in place of its states."""

    def __call__(self, outputs: ModelOutput, targets: Targets, attention_mask: Tensor | None = None) -> Tensor:
        is_token, (predicted,) = attention_mask != 0, outputs.hidden_states
        wanted = targets[TEACHER_STATES][is_token].float()
        predicted = predicted[is_token] if predicted.ndim == 3 else predicted  # our own classes pack their tokens
        errors = (predicted.float() - wanted).square().mean(-1).masked_fill(~wanted.any(-1), 0)
        return super().__call__(outputs, targets) + _WEIGHT * errors.sum()


def add_states_head(model: PreTrainedModel, components: int) -> Callable[[], None]:
    """Make the model give its prediction of the states as `hidden_states`, in training. Returns what undoes this."""
    layer, predicted = output_layer(model), list[Tensor]()
    layer.states = nn.Linear(layer.in_features, components)

    def predict(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if layer.training:
            predicted.append(layer.get_submodule("states")(*inputs))

    def attach(_: nn.Module, __: object, outputs: ModelOutput) -> None:
        if predicted:
            outputs.hidden_states = (predicted.pop(),)

    hooks = layer.register_forward_pre_hook(predict), model.register_forward_hook(attach)

    def remove() -> None:
        for hook in hooks:
            hook.remove()
        del layer.states

    return remove
