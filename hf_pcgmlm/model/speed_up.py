"""The packed forward pass and the labelled-rows head, for stock masked LMs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import MaskedLMOutput

from ..errors import UsageError
from .heads import MaskedLM, is_tied
from .ops.loss import SMOOTHING, cross_entropy, decoder_loss
from .packed.adapters import borrowed_encoder
from .packed.inputs import IGNORE, LAYOUT, Inputs, Limits, loss_request

_PACKED_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"}


def _roberta(model: Any, hidden: Tensor) -> Tensor:
    return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))


# What each class does between its encoder and its decoder.
_TRANSFORMS: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "BertForMaskedLM": lambda model, hidden: model.cls.predictions.transform(hidden),
    "RobertaForMaskedLM": _roberta,
    "XLMRobertaForMaskedLM": _roberta,
    "DistilBertForMaskedLM": lambda m, hidden: m.vocab_layer_norm(m.activation(m.vocab_transform(hidden))),
    "ModernBertForMaskedLM": lambda model, hidden: model.head(hidden),
}


def _packed(model: Any, given: dict[str, Any], labels: Tensor, layout: Any) -> tuple[Tensor, Tensor] | None:
    """The labelled rows' states and their labels; None for a call that only stock's forward pass can answer."""
    given = {name: value for name, value in given.items() if value is not None and value is not False}
    mask, config = given.get("attention_mask"), model.config
    if given.keys() - _PACKED_INPUTS or config.output_hidden_states or config.output_attentions:
        return None
    if not ("position_ids" not in given if mask is None else isinstance(mask, Tensor) and mask.ndim == 2):
        return None
    if (encoder := borrowed_encoder(model)) is None:
        return None
    encoded = encoder.serve(Inputs.of(given), loss_request(labels), layout, False, is_tied(model))
    return encoded.tokens, encoded.select(labels)


class FastForward:
    """Stands in for one instance's `forward`. It is an object, not a closure, so that copies and pickles work."""

    def __init__(self, model: Any, active: bool = True) -> None:
        self.model, self.active = model, active

    @property
    def __signature__(self) -> inspect.Signature:  # Trainer keeps the columns that this names
        stock = inspect.signature(type(self.model).forward)
        return stock.replace(parameters=list(stock.parameters.values())[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if not self.active:
            return type(model).forward(model, *args, **kwargs)
        if args:
            kwargs = dict(**dict(zip(self.__signature__.parameters, args, strict=False)), **kwargs)
        ours = "labels", "num_items_in_batch", "skip_logits", LAYOUT
        (labels, total, skip, layout), smoothing = (kwargs.pop(name, None) for name in ours), kwargs.pop(SMOOTHING, 0.0)
        if labels is None:
            return type(model).forward(model, **kwargs)
        as_dict, logits, inner = kwargs.pop("return_dict", None), None, MaskedLMOutput()
        if model.training if skip is None else skip:
            if (found := _packed(model, kwargs, labels, layout)) is None:
                inner = model.base_model(**kwargs, return_dict=True)
                rows = (labels.flatten() != IGNORE).nonzero()[:, 0]
                found = inner[0].flatten(0, 1).index_select(0, rows), labels.flatten()[rows]
            hidden = _TRANSFORMS[type(model).__name__](model, found[0])
            loss = decoder_loss(hidden, model.get_output_embeddings(), found[1], total, smoothing)
        else:
            inner = type(model).forward(model, **kwargs, return_dict=True)
            logits, loss = inner.logits, cross_entropy(inner.logits, labels, total, smoothing)
        output = MaskedLMOutput(
            loss=loss, logits=logits, hidden_states=inner.hidden_states, attentions=inner.attentions
        )
        return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def packed_limits(model: Any) -> Limits | None:
    """What a loader needs to lay out batches for this masked LM; None where its forward pass is not packed."""
    encoder = model.base_model if isinstance(model, MaskedLM) else can_speed_up(model) and borrowed_encoder(model)
    return encoder.limits() if encoder else None


def can_speed_up(model: nn.Module) -> bool:
    name = type(model).__name__
    return name in _TRANSFORMS and type(model) is getattr(transformers, name)


def is_fast(model: nn.Module) -> bool:
    """Does this model run its head on labelled rows only, and divide by `num_items_in_batch`?"""
    return isinstance(model, MaskedLM) or getattr(model, "_pcgmlm_fast", False)


def speed_up(model: Any) -> Any:
    """Run one stock masked LM's training steps on packed tokens, with the head on labelled rows only.

    Its loss is then 0 without labels, and right under gradient accumulation. It changes that instance only,
    and none of its weights or checkpoints. Returns the model.
    """
    if is_fast(model):
        return model
    if not can_speed_up(model):
        raise TypeError(f"speed_up does not know {type(model).__name__}; it takes {', '.join(_TRANSFORMS)}")
    if "forward" in vars(model):
        raise UsageError("something has already replaced this model's forward; call speed_up before wrapping the model")
    model.forward = FastForward(model)
    model._pcgmlm_fast = model.accepts_loss_kwargs = True
    return model


def logits_at(model: Any, inputs: dict[str, Tensor], where: Tensor) -> Tensor:
    """The (N, vocab) logits at the flagged positions, from any masked LM, with its decoder run on those alone."""
    if isinstance(model, MaskedLM):
        return model(**inputs, logits_at=where, return_dict=True).logits
    decoder = model.get_output_embeddings()
    select = lambda _, args: (args[0][where][None], *args[1:]) if args[0].shape[:2] == where.shape else None  # noqa: E731
    handle = None if decoder is None else decoder.register_forward_pre_hook(select)
    try:
        logits = model(**inputs, return_dict=True).logits
    finally:
        if handle:
            handle.remove()
    return logits[where] if logits.shape[:2] == where.shape and not where.all() else logits.flatten(0, 1)
