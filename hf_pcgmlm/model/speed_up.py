"""The fast path for transformers' own classes: the packed forward pass, and a masked LM's head on labels only.

`fast_path` puts a model on it for the length of a block, and `speed_up` for good. Our classes are always on it.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, MaskedLMOutput

from ..errors import UsageError
from ..migrations import under_old_name
from ..utils.process import replaced
from .architectures import architecture_of
from .bert import layers as bert
from .bert.layers import encode_distilbert, encode_roberta
from .heads import MaskedLM
from .layout import Layout
from .modernbert import layers as modernbert
from .ops.internals import has_hooks
from .ops.loss import SMOOTHING, cross_entropy, decoder_loss
from .packed import IGNORE, LAYOUT, Encoded, Inputs, Limits, Request, lay_out, loss_request

_PACKED_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "inputs_embeds"}


class _Family(NamedTuple):
    class_name: str
    encode: Callable[..., Encoded]
    transform: Callable[[PreTrainedModel, Tensor], Tensor]  # what the class does between its encoder and its decoder


def _roberta_transform(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))


def _distilbert_transform(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    return model.vocab_layer_norm(model.activation(model.vocab_transform(hidden)))


FAMILIES = {
    "bert": _Family("BertForMaskedLM", bert.encode, lambda model, hidden: model.cls.predictions.transform(hidden)),
    "roberta": _Family("RobertaForMaskedLM", encode_roberta, _roberta_transform),
    "xlm-roberta": _Family("XLMRobertaForMaskedLM", encode_roberta, _roberta_transform),
    "distilbert": _Family("DistilBertForMaskedLM", encode_distilbert, _distilbert_transform),
    "modernbert": _Family("ModernBertForMaskedLM", modernbert.encode, lambda model, hidden: model.head(hidden)),
}
SUPPORTED_CLASSES = [family.class_name for family in FAMILIES.values()]


def _changed_block(module: nn.Module, name: str, home: str, is_layer: bool = False) -> str | None:
    """Name the first block that is hooked, wrapped or replaced. The packed pass would skip what was added to it."""
    if type(module).__module__ != home and not isinstance(module, nn.ModuleList):
        is_leaf = hasattr(module, "weight") or hasattr(module, "base_layer") or not any(module.children())
        return None if is_leaf and not is_layer else f"{name} is wrapped or replaced by a {type(module).__name__}"
    if type(module).__module__ == home and has_hooks(module):
        return f"{name} has a hook"
    are_layers = isinstance(module, nn.ModuleList)
    reasons = (_changed_block(child, f"{name}.{key}", home, are_layers) for key, child in module.named_children())
    return next(filter(None, reasons), None)


@torch.compiler.disable
def why_not_packed(model: PreTrainedModel) -> str | None:
    """Why a model that `speed_up` knows must run its own encoder on padded batches; None if it need not."""
    config, base = model.config, model.base_model
    if getattr(config, "is_decoder", False):
        return "the model is a decoder"
    if config.model_type == "modernbert":
        if architecture_of(config) is None:
            return "the model has scaled rotary positions or an unusual head size"
    elif getattr(config, "position_embedding_type", None) not in (None, "absolute"):
        return "the model has relative position embeddings"
    if config.output_hidden_states or config.output_attentions:
        return "the config asks for hidden states or attention weights"
    if not type(base).__module__.startswith("transformers."):
        return f"{model.base_model_prefix} is wrapped or replaced by a {type(base).__name__}"
    return _changed_block(base, model.base_model_prefix, type(base).__module__)


def why_inputs_not_packed(arguments: dict[str, Any], padding_free: bool) -> str | None:
    """Why only the model's own encoder can answer a call with these arguments; None if the packed one can."""
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    if extra := given - _PACKED_INPUTS:
        return f"the call passes {min(extra)}"
    mask = arguments.get("attention_mask")
    if padding_free or (isinstance(mask, Tensor) and mask.ndim == 2):
        return None
    if mask is not None:
        return "the attention mask is not a matrix"
    return "the call passes position_ids without an attention mask" if "position_ids" in given else None


def why_head_changed(model: PreTrainedModel) -> str | None:
    """Name a block of the masked-LM head that is hooked, wrapped or replaced. `FastForward` would skip the change."""
    blocks = ((name, child) for name, child in model.named_children() if child is not model.base_model)
    return next(filter(None, (_changed_block(child, name, type(model).__module__) for name, child in blocks)), None)


def _packed_forward(
    model: PreTrainedModel,
    arguments: dict[str, Any],
    request: Request,
    layout: Layout | None = None,
    padding_free: bool = False,
) -> Encoded | None:
    """Run the packed forward pass, or return None for a call that only the model's own encoder can answer."""
    if reason := why_not_packed(model) or why_inputs_not_packed(arguments, padding_free):
        if padding_free:
            raise UsageError(f"padding_free needs the packed forward pass, but {reason}")
        return None
    inputs = Inputs.of(arguments)
    if layout is None or layout.shape != inputs.shape:  # PEFT may have put a prompt in front
        layout = lay_out(inputs, Limits.of(model.config), request)
    return FAMILIES[model.config.model_type].encode(model.base_model, inputs, layout, False, False)


class FastForward:
    """The `forward` of one model instance. It is an object rather than a closure, so that copies and pickles work.

    With `padding_free`, a sequence ends wherever `position_ids` restart, and every call takes the packed forward pass.
    """

    padding_free = False

    def __init__(self, model: PreTrainedModel, padding_free: bool = False) -> None:
        self.model, self.padding_free = model, padding_free

    @property
    def __signature__(self) -> inspect.Signature:  # Trainer keeps the columns that this names
        original = inspect.signature(type(self.model).forward)
        return original.replace(parameters=list(original.parameters.values())[1:])

    def _encode(self, arguments: dict[str, Any], request: Request, layout: Layout | None = None) -> Encoded | None:
        return _packed_forward(self.model, arguments, request, layout, self.padding_free)

    def __call__(self, *args: object, **kwargs: Any) -> MaskedLMOutput | tuple[Tensor, ...]:
        model = self.model
        if args:
            kwargs = dict(**dict(zip(self.__signature__.parameters, args, strict=False)), **kwargs)
        labels, skip_logits = kwargs.pop("labels", None), kwargs.pop("skip_logits", None)
        total, smoothing = kwargs.pop("num_items_in_batch", None), kwargs.pop(SMOOTHING, 0.0)
        layout = kwargs.pop(LAYOUT, None)
        if labels is None and not self.padding_free:
            return type(model).forward(model, **kwargs)
        return_dict = kwargs.pop("return_dict", None)
        transform, decoder = FAMILIES[model.config.model_type].transform, model.get_output_embeddings()
        inner, logits = MaskedLMOutput(), None
        if labels is not None and (model.training if skip_logits is None else skip_logits):
            if (encoded := self._encode(kwargs, loss_request(labels), layout)) is not None:
                hidden, labels = encoded.tokens, encoded.select(labels)
            else:
                inner = model.base_model(**kwargs, return_dict=True)
                labelled = (labels.flatten() != IGNORE).nonzero()[:, 0]
                hidden, labels = inner[0].flatten(0, 1).index_select(0, labelled), labels.flatten()[labelled]
            loss: Tensor | None = decoder_loss(transform(model, hidden), decoder, labels, total, smoothing)
        else:
            if self.padding_free and (encoded := self._encode(kwargs, Request())) is not None:
                logits = decoder(transform(model, encoded.padded()))
            else:
                inner = type(model).forward(model, **kwargs, return_dict=True)
                logits = inner.logits
            loss = None if labels is None else cross_entropy(logits, labels, total, smoothing)
        output = MaskedLMOutput(loss, logits, inner.hidden_states, inner.attentions)
        return output if (model.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _encoder_forward(model: PreTrainedModel) -> Callable[..., BaseModelOutput]:
    """Return a `forward` for a classifier's encoder. In training it gives zeros at the padding, which no head reads."""
    base = model.base_model
    names = list(inspect.signature(base.forward).parameters)

    def forward(*args: Any, **kwargs: Any) -> BaseModelOutput:
        arguments = dict(zip(names, args, strict=False)) | {k: v for k, v in kwargs.items() if k != "return_dict"}
        del base.forward  # so that it is not itself taken for a hook
        try:
            encoded = _packed_forward(model, arguments, Request()) if base.training else None
        finally:
            base.forward = forward
        return type(base).forward(base, *args, **kwargs) if encoded is None else BaseModelOutput(encoded.padded())

    return forward


def fast_path(model: PreTrainedModel, padding_free: bool = False) -> AbstractContextManager[None]:
    """Within this context, a masked LM or a classifier of transformers skips padding. Any other is left as it is."""
    if can_speed_up(model):
        return replaced(model, forward=FastForward(model, padding_free))
    base = model.base_model
    is_known = type(model).__module__.startswith("transformers.") and model.config.model_type in FAMILIES
    if not is_known or getattr(base, "pooler", None) is not None or "forward" in vars(base):
        return nullcontext()
    return replaced(base, forward=_encoder_forward(model))


def packed_limits(model: PreTrainedModel) -> Limits | None:
    """What a data loader needs to compute layouts for this masked LM; None if its forward pass is not packed."""
    is_packed = isinstance(model, MaskedLM) or (can_speed_up(model) and why_not_packed(model) is None)
    return Limits.of(model.config) if is_packed else None


def can_speed_up(model: nn.Module) -> bool:
    name = type(model).__name__
    return name in SUPPORTED_CLASSES and type(model) is getattr(transformers, name)


def is_fast(model: nn.Module) -> bool:
    """Does this model run its head on labelled positions only, and divide its loss by `num_items_in_batch`?"""
    return isinstance(model, MaskedLM) or getattr(model, "_pcgmlm_fast", False)


def speed_up(model: PreTrainedModel) -> PreTrainedModel:
    """Run a transformers masked LM's training steps on packed tokens, with the head on labelled positions only.

    The loss is then 0 for a batch without labels, and correct under gradient accumulation. Only this instance
    changes; its weights and checkpoints do not.

    Args:
        model: a BERT, RoBERTa, XLM-R, DistilBERT or ModernBERT masked LM that nothing has wrapped yet.

    Returns:
        The same model.

    Examples:
        >>> model = speed_up(AutoModelForMaskedLM.from_pretrained("FacebookAI/roberta-base"))
    """
    if is_fast(model):
        return model
    if not can_speed_up(model):
        raise TypeError(f"speed_up does not know {type(model).__name__}; it takes {', '.join(SUPPORTED_CLASSES)}")
    if "forward" in vars(model):
        raise UsageError("something has already replaced this model's forward; call speed_up before wrapping the model")
    model.forward = FastForward(model)
    model._pcgmlm_fast = model.accepts_loss_kwargs = True
    return model


def logits_at(model: PreTrainedModel, inputs: dict[str, Tensor], where: Tensor) -> Tensor:
    """The (N, vocab) logits at the flagged positions, from any masked LM, with its decoder run on those alone."""
    if isinstance(model, MaskedLM):
        return model(**inputs, logits_at=where, return_dict=True).logits

    def select(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        return (args[0][where][None], *args[1:]) if args[0].shape[:2] == where.shape else None

    decoder = model.get_output_embeddings()
    with nullcontext() if decoder is None else decoder.register_forward_pre_hook(select):
        logits = model(**inputs, return_dict=True).logits
    return logits[where] if logits.shape[:2] == where.shape and not where.all() else logits.flatten(0, 1)


__getattr__ = partial(under_old_name, globals())  # for pickles
