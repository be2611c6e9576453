"""The packed forward pass on a stock model's own modules.

Our layers are put together around stock's linear layers, norms and tables for each call. So an adapter or a resized
table is seen at once, and the model holds nothing of ours.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..architectures import architecture_of
from ..bert import layers as bert
from ..modernbert import layers as modern
from ..modernbert.layers import ModernBertEncoding
from ..ops.linear import has_hooks
from .encoder import Encoding
from .inputs import Inputs

_CHECKPOINTING = ("training", "gradient_checkpointing", "_gradient_checkpointing_func")


def _view(kind: Any, /, **parts: Any) -> Any:
    """A `kind` made of these parts, and not of its own."""
    view = kind.__new__(kind)
    if isinstance(view, nn.Module):
        nn.Module.__init__(view)
    vars(view).update(parts)
    return view


def _layer(kind: Any, stock: nn.Module, **parts: Any) -> Any:
    return _view(kind, **parts, **{name: getattr(stock, name) for name in _CHECKPOINTING if hasattr(stock, name)})


def _post_norm(stock: Any, heads: int, reading: Any, joining: Any, widening: Any, narrowing: Any) -> Any:
    def add_and_norm(parts: Any) -> Any:
        return _view(bert.AddAndNorm, **dict(zip(("dense", "dropout", "LayerNorm"), parts, strict=True)))

    own = _view(
        bert.SelfAttention, heads=heads, **dict(zip(("query", "key", "value", "dropout"), reading, strict=True))
    )
    attention = _view(bert.Attention, output=add_and_norm(joining))
    vars(attention)["self"] = own
    intermediate = _view(bert.Intermediate, dense=widening[0], activate=widening[1])
    return _layer(
        bert.PCGBertLayer, stock, attention=attention, intermediate=intermediate, output=add_and_norm(narrowing)
    )


def _bert_like(base: Any, layers: list[Any], **embedding: Any) -> Encoding:
    parts = {"token_type_embeddings": None, **dict(base.embeddings.named_children()), **embedding}
    tables = {name: field for name, field in bert.BertEncoding.tables.items() if hasattr(base.config, field)}
    stack, embeddings = _view(bert.Stack, layer=layers), _view(bert.Embeddings, **parts)
    return _view(bert.BertEncoding, config=base.config, tables=tables, embeddings=embeddings, encoder=stack)


def _bert(base: Any, **embedding: Any) -> Encoding | None:
    config, layers = base.config, []
    if config.is_decoder or getattr(config, "position_embedding_type", None) not in (None, "absolute"):
        return None
    for layer in base.encoder.layer:
        own, joining, narrowing = layer.attention.self, layer.attention.output, layer.output
        layers.append(
            _post_norm(
                layer,
                own.num_attention_heads,
                (own.query, own.key, own.value, own.dropout),
                (joining.dense, joining.dropout, joining.LayerNorm),
                (layer.intermediate.dense, layer.intermediate.intermediate_act_fn),
                (narrowing.dense, narrowing.dropout, narrowing.LayerNorm),
            )
        )
    return _bert_like(base, layers, **embedding)


def _after_the_pad_id(pad_id: int, inputs: Inputs) -> Tensor:
    """RoBERTa's positions. They follow the ids, not the attention mask."""
    if inputs.position_ids is not None:
        return inputs.position_ids
    if inputs.input_ids is None:
        return inputs.positions() + pad_id + 1
    return (inputs.input_ids != pad_id).cumsum(1) * (inputs.input_ids != pad_id) + pad_id


def _roberta(base: Any) -> Encoding | None:
    return _bert(base, positions=partial(_after_the_pad_id, base.embeddings.padding_idx))


def _distilbert(base: Any) -> Encoding:
    layers = [
        _post_norm(
            layer,
            layer.attention.n_heads,
            (layer.attention.q_lin, layer.attention.k_lin, layer.attention.v_lin, layer.attention.dropout),
            (layer.attention.out_lin, nn.Dropout(0.0), layer.sa_layer_norm),
            (layer.ffn.lin1, layer.ffn.activation),
            (layer.ffn.lin2, layer.ffn.dropout, layer.output_layer_norm),
        )
        for layer in base.transformer.layer
    ]
    return _bert_like(base, layers)


def _modernbert(base: Any) -> Encoding | None:
    config, layers = base.config, []
    if architecture_of(config) is None:
        return None
    for layer, kind in zip(base.layers, config.layer_types, strict=True):
        dropout = nn.Dropout(layer.attn.attention_dropout).train(layer.attn.training)
        shape = {"heads": config.num_attention_heads, "kind": kind, "window": modern.window_of(config, kind)}
        attn = _view(modern.Attention, **dict(layer.attn.named_children()), **shape, drop=dropout)
        mlp = _view(modern.GatedMLP, **{"act": layer.mlp.act, **dict(layer.mlp.named_children())})
        norms = {"attn_norm": layer.attn_norm, "mlp_norm": layer.mlp_norm}
        layers.append(_layer(modern.PCGModernBertLayer, layer, attn=attn, mlp=mlp, **norms))
    embeddings = _view(modern.Embeddings, **dict(base.embeddings.named_children()))
    return _view(ModernBertEncoding, config=config, embeddings=embeddings, layers=layers, final_norm=base.final_norm)


_FAMILIES: dict[str, Callable[[Any], Encoding | None]] = {
    "bert": _bert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "distilbert": _distilbert,
    "modernbert": _modernbert,
}


def _is_as_stock_built_it(module: nn.Module, home: str) -> bool:
    """Ours skip the modules above the linear layers, so none of those may be hooked, wrapped or replaced."""
    if isinstance(module, nn.ModuleList):
        return all(type(layer).__module__ == home and _is_as_stock_built_it(layer, home) for layer in module)
    if type(module).__module__ != home:  # we call it, unless it stands for a block of several
        return hasattr(module, "weight") or hasattr(module, "base_layer") or not any(module.children())
    return not has_hooks(module) and all(_is_as_stock_built_it(child, home) for child in module.children())


@torch.compiler.disable
def borrowed_encoder(model: Any) -> Encoding | None:
    """None where only the model's own forward pass is right."""
    base = model.base_model
    if not type(base).__module__.startswith("transformers.") or not _is_as_stock_built_it(base, type(base).__module__):
        return None
    build = _FAMILIES.get(base.config.model_type)
    return build(base) if build else None
