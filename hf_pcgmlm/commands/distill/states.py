"""A student also learns to predict its teacher's hidden states (Mukherjee and Awadallah, 2020).

They say far more about a text than its label does, and cost the teacher nothing. Only their leading principal
components are kept.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import TokenClassifierOutput
from transformers.utils import ModelOutput

_COMPONENTS = 64
_DEPTH = 2 / 3  # of a classifier or a tagger. Its last layers keep little but the label


class Outputs(NamedTuple):
    """What a model gives for one text."""

    logits: Tensor  # (labels,), a tagger's (words, labels), or an embedder's vector
    states: Tensor | None = None  # (tokens, components), or a tagger's (words, components)


def principal_axes(states: Tensor) -> Tensor:
    """Return the mean, and then the axes. They are half whitened, so that no outlier channel takes the whole loss."""
    states = states.nan_to_num(0, 0, 0)  # a damaged teacher is refused when it labels
    _, spreads, axes = torch.linalg.svd(centred := states - states.mean(0), full_matrices=False)
    axes = axes[:_COMPONENTS] / spreads[:_COMPONENTS, None].clamp(min=1e-3 * spreads[0] + 1e-9).sqrt()
    return torch.vstack([states.mean(0), axes / (centred @ axes.T).std().clamp(min=1e-9)])


def along(axes: Tensor | None, states: Tensor) -> Tensor:
    """Return the components of hidden states along `principal_axes`, or the whole states if there are no axes."""
    if axes is None:
        return states.float()
    axes = axes.to(states.device)
    return ((states.float() - axes[0]) @ axes[1:].T).float()


def _full_length(hidden_states: tuple[Tensor, ...], length: int) -> list[Tensor]:
    """Return the layers' states that have a vector for each token. Funnel pools tokens, and BigBird pads them."""
    return [each[:, :length] for each in hidden_states if each.shape[1] >= length]


class WithStates(nn.Module):
    """A teacher that also gives its hidden states, `along` the axes.

    A tagger's states follow its logits, so that the runtime takes both from tokens to words. A classifier's are kept
    in `of_sequence`, by the token ids that it read.
    """

    def __init__(self, model: PreTrainedModel, axes: Tensor | None) -> None:
        super().__init__()
        self.model, self.device, self.axes = model, model.device, axes
        self.of_sequence: dict[tuple[int, ...], Tensor] = {}

    def forward(self, **inputs: Any) -> TokenClassifierOutput:
        outputs, ids = self.model(**inputs, output_hidden_states=True), inputs["input_ids"]
        layers = _full_length(outputs.hidden_states, ids.shape[1])
        states = along(self.axes, layers[round(_DEPTH * (len(layers) - 1))])
        if outputs.logits.ndim == 3:
            return TokenClassifierOutput(logits=torch.cat([outputs.logits.float(), states], -1))
        for own_ids, own, length in zip(
            ids.tolist(), states.cpu(), inputs["attention_mask"].sum(1).tolist(), strict=True
        ):
            self.of_sequence[tuple(own_ids[:length])] = own[:length]
        return TokenClassifierOutput(logits=outputs.logits)


def add_states_head(model: PreTrainedModel, components: int) -> Callable[[], None]:
    """Make the model give its prediction of the states as `hidden_states`, in training. Returns what undoes this."""
    encoder = model.base_model  # holds the new layer, which must not be taken for the model's output layer
    encoder.states_head = nn.Linear(model.config.hidden_size, components)

    def ask_for_states(model: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return arguments, keywords | ({"output_hidden_states": True} if model.training else {})

    def predict(model: PreTrainedModel, _: tuple, keywords: dict[str, Any], outputs: ModelOutput) -> None:
        if model.training:
            is_token = keywords["attention_mask"] != 0
            last = _full_length(outputs.hidden_states, is_token.shape[1])[-1]
            outputs.hidden_states = (encoder.states_head(last[is_token]),)

    hooks = (
        model.register_forward_pre_hook(ask_for_states, with_kwargs=True),
        model.register_forward_hook(predict, with_kwargs=True),
    )

    def remove() -> None:
        for hook in hooks:
            hook.remove()
        del encoder.states_head

    return remove
