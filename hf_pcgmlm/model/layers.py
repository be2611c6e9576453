"""BERT's layers under stock's tensor names, on packed (N, D) tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .dropout import drop, is_active
from .inputs import Inputs
from .layout import Layout
from .linear import has_hooks, is_capturing, project, project_all


class Embeddings(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width, padding_idx=config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, inputs: Inputs, layout: Layout, sparse: bool = False) -> Tensor:
        """`sparse` promises that the decoder gives the word table a dense gradient, to which ours adds a few rows."""
        table = self.word_embeddings
        if inputs.input_ids is None:
            assert inputs.inputs_embeds is not None
            words = layout.pack(inputs.inputs_embeds)
        elif type(table) is not nn.Embedding or has_hooks(table):  # NEFTune's hook, for one, needs (B, T, D)
            words = layout.pack(table(inputs.input_ids))
        else:
            sparse = sparse and table.weight.is_cpu and not is_capturing()
            words = F.embedding(layout.pack(inputs.input_ids), table.weight, table.padding_idx, sparse=sparse)
        positions, types = inputs.position_ids, inputs.token_type_ids
        if positions is None:
            positions = torch.arange(inputs.shape[1], device=inputs.device)
        if types is None:
            types = torch.zeros_like(positions)
        hidden = words + self.token_type_embeddings(layout.pack(types.expand(inputs.shape)))
        hidden = hidden + self.position_embeddings(layout.pack(positions.expand(inputs.shape)))
        return drop(self.dropout, self.LayerNorm(hidden))


class SelfAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.query = nn.Linear(config.hidden_size, config.hidden_size)
        self.key = nn.Linear(config.hidden_size, config.hidden_size)
        self.value = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = nn.Dropout(config.attention_probs_dropout_prob)

    def forward(
        self, hidden: Tensor, asking: Tensor | None, layout: Layout, weigh: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's context, or only that of the `asking` ones; and the attention weights if `weigh`."""
        if asking is None:
            grid, (query, key, value) = layout.keys, project_all([self.query, self.key, self.value], hidden)
        else:
            assert layout.queries is not None
            grid, query, (key, value) = (
                layout.queries,
                project(self.query, asking),
                project_all([self.key, self.value], hidden),
            )
        buckets = zip(
            grid.spread(query), layout.keys.spread(key), layout.keys.spread(value), layout.visible, strict=True
        )
        results = [self._attend(*bucket, weigh) for bucket in buckets]
        return grid.collect([context for context, _ in results]), results[0][1]

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, weigh: bool
    ) -> tuple[Tensor, Tensor | None]:
        q, k, v = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in (q, k, v))  # (rows, heads, T, D / heads)
        bias = visible
        if visible is not None:
            lowest = torch.finfo(q.dtype).min / 2  # finite, so that a row with nothing to read stays finite
            bias = visible.to(q.dtype) if visible.is_floating_point() else (~visible).to(q.dtype) * lowest
        if weigh or (q.is_cpu and is_active(self.dropout)):  # torch has no fused CPU kernel with dropout
            scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
            weights = drop(self.dropout, (scores if bias is None else scores.add_(bias)).softmax(-1))
            context = weights @ v
        else:
            rate = getattr(self.dropout, "p", 0.0) if self.dropout.training else 0.0
            context, weights = F.scaled_dot_product_attention(q, k, v, bias, rate), None
        return context.transpose(1, 2).flatten(2), weights if weigh else None


class AddAndNorm(nn.Module):
    """LN(residual + W x)"""

    def __init__(self, config: Any, width_in: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width_in, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(drop(self.dropout, project(self.dense, x), residual))


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.self = SelfAttention(config)
        self.output = AddAndNorm(config, config.hidden_size)

    def forward(self, hidden: Tensor, layout: Layout, prune: bool, weigh: bool) -> tuple[Tensor, Tensor | None]:
        asking = hidden.index_select(0, layout.wanted) if prune and layout.wanted is not None else None
        context, weights = self.self(hidden, asking, layout, weigh)
        return self.output(context, hidden if asking is None else asking), weights


class Intermediate(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return F.gelu(project(self.dense, hidden))


class PCGBertLayer(GradientCheckpointingLayer):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.intermediate = Intermediate(config)
        self.output = AddAndNorm(config, config.intermediate_size)

    def forward(
        self, hidden: Tensor, layout: Layout, prune: bool = False, weigh: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """With `prune`, only the wanted tokens come out."""
        hidden, weights = self.attention(hidden, layout, prune, weigh)
        return self.output(self.intermediate(hidden), hidden), weights


class Pooler(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, first_tokens: Tensor) -> Tensor:
        return project(self.dense, first_tokens).tanh()


class Transform(nn.Module):
    """LN(GELU(W h + b))"""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.LayerNorm = nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.LayerNorm(F.gelu(project(self.dense, hidden)))


class Predictions(nn.Module):
    """The masked-LM head. Its decoder is the word table, and this module's bias under a second name."""

    def __init__(self, config: Any, words: nn.Embedding) -> None:
        super().__init__()
        self.transform = Transform(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab_size))
        self.decoder = nn.Linear(config.hidden_size, config.vocab_size, device="meta")
        self.decoder.weight, self.decoder.bias = words.weight, self.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return project(self.decoder, self.transform(hidden))


class MLMHead(nn.Module):
    def __init__(self, config: Any, words: nn.Embedding) -> None:
        super().__init__()
        self.predictions = Predictions(config, words)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.predictions(hidden)
