"""Initial ModernBERT weights with which each head attends to one neighbour. Rotary positions need only two biases."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from transformers import ModernBertConfig, PreTrainedModel

from ..modernbert.rotary import frequencies, head_size
from .bert import neighbour_of

_WAVES_SHARE = 3 / 16  # of a head's frequencies, the highest
_PEAK = 24.0  # a head's score for its neighbour
_HEAD_GAIN = 0.4  # keeps the first logits small


def missing_for_init(config: ModernBertConfig) -> str | None:
    return None if config.attention_bias else "attention_bias=true"


@torch.no_grad()
def init_modernbert(model: PreTrainedModel, token_counts: ArrayLike | None) -> None:
    config, size = model.config, head_size(model.config)
    waves = max(1, round(size / 2 * _WAVES_SHARE))
    amplitude = (_PEAK * size**0.5 / waves) ** 0.5
    for depth, layer in enumerate(model.base_model.layers):
        query, key, _ = layer.attn.Wqkv.bias.view(3, config.num_attention_heads, 2, size // 2)  # real, imaginary
        query[:, 0, :waves] = amplitude
        for head in range(len(key)):
            angles = -neighbour_of(head, len(key), depth) * frequencies(config, config.layer_types[depth])[:waves]
            key[head, :, :waves] = amplitude * torch.stack([angles.cos(), angles.sin()])
    if (decoder := model.get_output_embeddings()) is not None:
        model.head.norm.weight.fill_(_HEAD_GAIN)
        if token_counts is not None and decoder.bias is not None:  # this would make post-norm BERT collapse
            known = np.asarray(token_counts, float)
            counts = np.pad(known, (0, len(decoder.bias) - len(known))) + 1
            decoder.bias.copy_(torch.from_numpy(np.log(counts / counts.sum())))
