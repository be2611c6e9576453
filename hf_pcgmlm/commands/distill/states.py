"""A tagger's student also learns to predict the teacher's hidden states (Mukherjee and Awadallah, 2020).

They say far more about a word than its tag, and cost the teacher nothing. Their leading principal components follow the
logits in the teacher's outputs, in the student's targets and, in training, in the student's outputs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import TokenClassifierOutput

from ...masking.recipe import IGNORE
from ...model.output_scale import output_layer
from ...tasks.token_classification import TokenClassification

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


class TagsAndStates(TokenClassification):
    """The student's task in training. A token that the teacher has not seen has zeros in place of its states."""

    def __init__(self, tags: int, components: int) -> None:
        super().__init__()
        self.sizes = [tags, components]

    def soft_targets(self, logits: Tensor) -> Tensor:
        tags, states = logits.float().split(self.sizes, -1)
        return torch.cat([tags.softmax(-1), states], -1)

    def summed_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        (tags, states), (wanted_tags, wanted) = (each.float().split(self.sizes, -1) for each in (logits, targets))
        errors = (states - wanted).square().mean(-1) * (wanted.any(-1) & (wanted_tags[..., 0] != IGNORE))
        tag_loss = super().summed_loss(tags, wanted_tags, smoothing) / self.sizes[0]
        return (tag_loss + _WEIGHT * errors.sum()) * sum(self.sizes)

    def add_head(self, model: PreTrainedModel) -> Callable[[], None]:
        """Make the model predict the states in training mode. Returns the function that undoes this."""
        layer = output_layer(model)
        layer.states = nn.Linear(layer.in_features, self.sizes[1])  # inside it, so that a replica has its own
        hook = layer.register_forward_hook(lambda own, x, y: torch.cat([y, own.states(*x)], -1) if own.training else y)

        def remove() -> None:
            hook.remove()
            del layer.states

        return remove
