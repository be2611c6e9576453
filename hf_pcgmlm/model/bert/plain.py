"""BERT as plain `nn.Module`s, which take arrays or tensors and need no Trainer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...pcg32 import PCG32
from ..base import complete_state_dict, initialize
from ..layout import dense_layout
from ..ops.choice import ops_for
from ..ops.loss import cross_entropy
from ..packed import IGNORE, Encoded, Inputs, PackedEncoder
from .config import BertConfig, PCGBertConfig, full_config, plain_config
from .layers import Embeddings, MLMHead, PCGBertLayer, Stack, encode

Array = Tensor | np.ndarray


def _initialize_all(root: nn.Module, config: PCGBertConfig, rng: PCG32 | None) -> None:
    rng = rng or PCG32(0).substream("init")
    for name, module in root.named_modules():
        if not name.endswith("decoder"):
            initialize(module, rng, config.initializer_range)


def _tensor(values: Array | None, module: nn.Module) -> Any:
    if values is not None and not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values))
    return None if values is None else values.to(next(module.parameters()).device)


class BertLayer(PCGBertLayer):
    """One post-LN BERT layer, as a plain PyTorch module.

    Args:
        cfg: the model's sizes.
        rng: the generator of the initial weights. By default they are the same each time.

    Examples:
        >>> hidden = BertLayer(BertConfig(vocab=8000))(torch.randn(2, 16, 768))
    """

    def __init__(self, cfg: BertConfig, rng: PCG32 | None = None) -> None:
        config = full_config(cfg)
        super().__init__(config)
        _initialize_all(self, config, rng)

    def forward(self, hidden: Array, attn_mask: Array | None = None) -> Tensor:  # type: ignore[override]
        """(B, T, D) -> (B, T, D). `attn_mask` is 0 at padding."""
        x = _tensor(hidden, self).to(self.output.dense.weight.dtype)
        layout = dense_layout((x.shape[0], x.shape[1]), _tensor(attn_mask, self))
        return layout.unpack(super().forward(layout.pack(x), layout, False, False, ops_for(self, x))[0])


class BertEncoder(nn.Module, PackedEncoder):
    """BERT's embeddings and layers, as a plain PyTorch module.

    Args:
        cfg: the model's sizes.
        rng: the generator of the initial weights. By default they are the same each time.

    Examples:
        >>> hidden = BertEncoder(BertConfig(vocab=8000))([[2, 17, 3]])
    """

    _packed_forward = encode

    def __init__(self, cfg: BertConfig, rng: PCG32 | None = None) -> None:
        super().__init__()
        self.config = full_config(cfg)
        self.cfg = plain_config(self.config)
        self.embeddings = Embeddings(self.config)
        self.encoder = Stack(self.config)
        _initialize_all(self, self.config, rng)

    def forward(self, ids: Array, token_type_ids: Array | None = None, attn_mask: Array | None = None) -> Tensor:
        """(B, T) -> (B, T, D). `attn_mask` is 0 at padding."""
        return self._encode_arrays(ids, token_type_ids, attn_mask, None).padded()

    def _encode_arrays(
        self, ids: Array, token_type_ids: Array | None, attn_mask: Array | None, labels: Tensor | None
    ) -> Encoded:
        inputs = Inputs(_tensor(ids, self), _tensor(attn_mask, self), _tensor(token_type_ids, self))
        return self.encode(inputs, None if labels is None else labels != IGNORE, labels)


class BertForMLM(nn.Module):
    """BERT with its tied masked-LM head, as a plain PyTorch module.

    Args:
        cfg: the model's sizes.
        rng: the generator of the initial weights. By default they are the same each time.

    Examples:
        >>> model = BertForMLM(BertConfig(vocab=8000))
        >>> logits, loss = model([[2, 4, 3]], labels=[[-100, 17, -100]])
    """

    def __init__(self, cfg: BertConfig, rng: PCG32 | None = None) -> None:
        super().__init__()
        rng = rng or PCG32(0).substream("init")
        self.bert = BertEncoder(cfg, rng)
        self.config, self.cfg = self.bert.config, self.bert.cfg
        self.cls = MLMHead(self.config, self.bert.embeddings.word_embeddings)
        _initialize_all(self.cls, self.config, rng)
        self.register_load_state_dict_pre_hook(complete_state_dict)

    def forward(
        self,
        ids: Array,
        token_type_ids: Array | None = None,
        attn_mask: Array | None = None,
        labels: Array | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The (B, T, vocab) logits, and the loss where there are labels."""
        targets = _tensor(labels, self)
        logits = self.cls(self.bert._encode_arrays(ids, token_type_ids, attn_mask, targets).padded())
        return logits, None if targets is None else cross_entropy(logits, targets)
