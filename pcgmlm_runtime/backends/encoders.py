"""BERT and ModernBERT with a classifier's head, a tagger's or none, for inference on the CPU kernels."""

from typing import Any

import numpy as np

from ..arrays import Packed, ranges
from ..errors import UsageError
from ..kernels import ABSENT
from ..kernels.attention import NO_WINDOW
from ..kernels.threads import Threads
from .layers import Embedding, Linear, Norm, Weights, activate, attend


def _require(config: Any, **settings: object) -> None:
    """Refuse a config that has another value for one of these settings."""
    for name, value in settings.items():
        if getattr(config, name, None) not in (None, value):
            raise UsageError(f"its {name} is {getattr(config, name)!r}")


def _positions(batch: Packed) -> np.ndarray:
    return np.arange(len(batch.ids)) if len(batch) == 1 else ranges(np.zeros(len(batch), np.int64), batch.lengths)


class _BertLayer:
    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        width, inner, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.heads = config.num_attention_heads
        self.qkv = Linear(weights, [f"{name}.attention.self.{x}" for x in ("query", "key", "value")], width, width)
        self.mix = Linear(weights, [f"{name}.attention.output.dense"], width, width)
        self.attention_norm = Norm(weights, f"{name}.attention.output.LayerNorm", width, epsilon)
        self.up = Linear(weights, [f"{name}.intermediate.dense"], width, inner)
        self.down = Linear(weights, [f"{name}.output.dense"], inner, width)
        self.norm = Norm(weights, f"{name}.output.LayerNorm", width, epsilon)

    def __call__(self, threads: Threads, x: np.ndarray, offsets: np.ndarray, only_firsts: bool) -> np.ndarray:
        context = attend(threads, self.qkv(threads, x), offsets, self.heads, NO_WINDOW, ABSENT, ABSENT)
        if only_firsts:
            x, context = x[offsets[:-1]], context[offsets[:-1]]
        x = self.attention_norm(threads, self.mix(threads, context, add_to=x))
        return self.norm(threads, self.down(threads, activate(threads, self.up(threads, x)), add_to=x))


class Bert:
    prefix = "bert."

    def __init__(self, weights: Weights, config: Any, is_tagger: bool, has_head: bool = True) -> None:
        _require(config, hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
        width, name = config.hidden_size, "bert.embeddings"
        self.words = Embedding(weights, f"{name}.word_embeddings", config.vocab_size, width)
        self.types = Embedding(weights, f"{name}.token_type_embeddings", config.type_vocab_size, width)
        self.positions = Embedding(weights, f"{name}.position_embeddings", config.max_position_embeddings, width)
        self.norm = Norm(weights, f"{name}.LayerNorm", width, config.layer_norm_eps)
        self.layers = [_BertLayer(weights, f"bert.encoder.layer.{n}", config) for n in range(config.num_hidden_layers)]
        self.pooler = Linear(weights, ["bert.pooler.dense"], width, width) if has_head and not is_tagger else None
        self.classifier = Linear(weights, ["classifier"], width, len(config.id2label)) if has_head else None
        weights.unused -= {"bert.pooler.dense.weight", "bert.pooler.dense.bias", f"{name}.position_ids"}

    def __call__(self, threads: Threads, batch: Packed) -> np.ndarray:
        x = self.words(batch.ids)
        x += self.types.table[0] if batch.type_ids is None else self.types(batch.type_ids)
        x += self.positions(_positions(batch))
        x = self.norm(threads, x)
        for layer in self.layers:
            x = layer(threads, x, batch.offsets, self.pooler is not None and layer is self.layers[-1])
        if self.classifier is None:
            return x
        return self.classifier(threads, np.tanh(self.pooler(threads, x)) if self.pooler else x)


class _ModernLayer:
    def __init__(self, weights: Weights, depth: int, config: Any) -> None:
        name, width, inner = f"model.layers.{depth}", config.hidden_size, config.intermediate_size
        self.kind, self.heads = config.layer_types[depth], config.num_attention_heads
        self.window = min(config.local_attention // 2, NO_WINDOW) if self.kind == "sliding_attention" else NO_WINDOW
        self.attention_norm = _modern_norm(weights, f"{name}.attn_norm", config) if depth else None
        self.qkv = Linear(weights, [f"{name}.attn.Wqkv"], width, 3 * width, config.attention_bias)
        self.mix = Linear(weights, [f"{name}.attn.Wo"], width, width, config.attention_bias)
        self.norm = _modern_norm(weights, f"{name}.mlp_norm", config)
        self.up = Linear(weights, [f"{name}.mlp.Wi"], width, 2 * inner, config.mlp_bias)
        self.down = Linear(weights, [f"{name}.mlp.Wo"], inner, width, config.mlp_bias)

    def __call__(
        self, threads: Threads, x: np.ndarray, offsets: np.ndarray, angles: list[np.ndarray], only_firsts: bool
    ) -> np.ndarray:
        qkv = self.qkv(threads, self.attention_norm(threads, x) if self.attention_norm else x)
        context = attend(threads, qkv, offsets, self.heads, self.window, *angles)
        if only_firsts:
            x, context = x[offsets[:-1]], context[offsets[:-1]]
        x = self.mix(threads, context, add_to=x)
        return self.down(threads, activate(threads, self.up(threads, self.norm(threads, x)), gated=True), add_to=x)


def _modern_norm(weights: Weights, name: str, config: Any) -> Norm:
    return Norm(weights, name, config.hidden_size, config.norm_eps, config.norm_bias)


def _rotary_tables(config: Any, kind: str) -> list[np.ndarray]:
    """Return the cosines and the sines of each position's angles, which transformers computes in float32."""
    size, settings = config.hidden_size // config.num_attention_heads, config.rope_parameters[kind]
    if settings["rope_type"] != "default":
        raise UsageError("its rotary positions are scaled")
    frequencies = 1 / np.float32(settings["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    angles = np.arange(config.max_position_embeddings, dtype=np.float32)[:, None] * frequencies
    return [np.cos(angles), np.sin(angles)]


class ModernBert:
    prefix = "model."

    def __init__(self, weights: Weights, config: Any, is_tagger: bool, has_head: bool = True) -> None:
        width, self.has_head = config.hidden_size, has_head
        _require(config, hidden_activation="gelu", classifier_activation="gelu")
        _require(config, head_dim=width // config.num_attention_heads)
        self.words = Embedding(weights, "model.embeddings.tok_embeddings", config.vocab_size, width)
        self.norm = _modern_norm(weights, "model.embeddings.norm", config)
        self.layers = [_ModernLayer(weights, depth, config) for depth in range(config.num_hidden_layers)]
        self.tables = {kind: _rotary_tables(config, kind) for kind in set(config.layer_types)}
        self.final_norm = _modern_norm(weights, "model.final_norm", config)
        self.pooling = config.classifier_pooling if has_head and not is_tagger else None
        if not has_head:
            return
        self.dense = Linear(weights, ["head.dense"], width, width, config.classifier_bias)
        self.head_norm = _modern_norm(weights, "head.norm", config)
        self.classifier = Linear(weights, ["classifier"], width, len(config.id2label))

    def __call__(self, threads: Threads, batch: Packed) -> np.ndarray:
        x, positions = self.norm(threads, self.words(batch.ids)), _positions(batch)
        angles = {kind: [table.take(positions, 0) for table in tables] for kind, tables in self.tables.items()}
        for layer in self.layers:
            x = layer(threads, x, batch.offsets, angles[layer.kind], self.pooling == "cls" and layer is self.layers[-1])
        x = self.final_norm(threads, x)
        if not self.has_head:
            return x
        if self.pooling == "mean":
            x = np.add.reduceat(x, batch.offsets[:-1]) / batch.lengths[:, None].astype(np.float32)
        return self.classifier(threads, self.head_norm(threads, activate(threads, self.dense(threads, x))))
