"""BERT's layers under stock's tensor names, on packed (N, D) tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops.attention import attend
from ..ops.dropout import drop
from ..ops.linear import project, project_all
from ..packed.encoder import Encoded, Encoding, look_up, run_layers
from ..packed.inputs import Inputs
from ..packed.layout import Layout


class Embeddings(nn.Module):
    positions = staticmethod(Inputs.positions)

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        self.word_embeddings = nn.Embedding(config.vocab_size, width, padding_idx=config.pad_token_id)
        self.position_embeddings = nn.Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = nn.Embedding(config.type_vocab_size, width)
        self.LayerNorm = nn.LayerNorm(width, eps=config.layer_norm_eps)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)

    def forward(self, inputs: Inputs, layout: Layout, sparse: bool = False) -> Tensor:
        hidden = look_up(self.word_embeddings, inputs, layout, sparse)
        positions, types = self.positions(inputs), inputs.token_type_ids
        if self.token_type_embeddings is not None:
            types = torch.zeros_like(positions) if types is None else types
            hidden = hidden + self.token_type_embeddings(layout.pack(types.expand(inputs.shape)))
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

    def forward(self, hidden: Tensor, layout: Layout, prune: bool, weigh: bool) -> tuple[Tensor, Tensor | None]:
        if prune and layout.queries is not None:
            parts = [project(self.query, layout.only_wanted(hidden)), *project_all([self.key, self.value], hidden)]
        else:
            parts = list(project_all([self.query, self.key, self.value], hidden))
        query, key, value = (part.unflatten(-1, (self.heads, -1)) for part in parts)
        return attend(query, key, value, layout, self.dropout, prune=prune, weigh=weigh)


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
        context, weights = self.self(hidden, layout, prune, weigh)
        return self.output(context, layout.only_wanted(hidden) if prune else hidden), weights


class Intermediate(nn.Module):
    activate = staticmethod(F.gelu)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.intermediate_size)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.activate(project(self.dense, hidden))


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


class Stack(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.layer = nn.ModuleList(PCGBertLayer(config) for _ in range(config.num_hidden_layers))

    def forward(self, hidden: Tensor, layout: Layout, states: bool, weights: bool) -> Encoded:
        return run_layers(self.layer, hidden, layout, states, weights)


class BertEncoding(Encoding):
    embeddings: Embeddings
    encoder: Stack
    tables = {
        "input_ids": "vocab_size",
        "token_type_ids": "type_vocab_size",
        "position_ids": "max_position_embeddings",
    }

    def _run(self, inputs: Inputs, layout: Layout, states: bool, weights: bool, sparse: bool) -> Encoded:
        return self.encoder(self.embeddings(inputs, layout, sparse), layout, states, weights)


def classifier_dropout(config: Any) -> nn.Dropout:
    rate = config.classifier_dropout
    return nn.Dropout(config.hidden_dropout_prob if rate is None else rate)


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
        if not self.bias.is_meta:  # `from_pretrained` ties them itself, and would not fill a missing one that is tied
            self.decoder.weight, self.decoder.bias = words.weight, self.bias

    def forward(self, hidden: Tensor) -> Tensor:
        return project(self.decoder, self.transform(hidden))


class MLMHead(nn.Module):
    def __init__(self, config: Any, words: nn.Embedding) -> None:
        super().__init__()
        self.predictions = Predictions(config, words)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.predictions(hidden)
