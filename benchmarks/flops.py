"""The FLOPs that a training step of BERT or ModernBERT needs."""

from transformers import PreTrainedConfig


def model_flops(config: PreTrainedConfig, lengths: list[int], mask_rate: float | None) -> float:
    """The matrix products of the forward and backward passes, for sequences of these lengths.

    The last layer needs keys and values for every token, and all else for labelled tokens only, as does the head.
    Padding, recomputation and the optimizer are not counted. Without a `mask_rate`, the model is a tagger.
    """
    width, gated = config.hidden_size, config.model_type == "modernbert"
    layer_types = config.layer_types if gated else ["full_attention"] * config.num_hidden_layers
    products, outputs = 0.0, config.num_labels if mask_rate is None else config.vocab_size
    mask_rate = 1.0 if mask_rate is None else mask_rate
    for depth, layer_type in enumerate(layer_types, 1):
        reach = config.local_attention // 2 if layer_type == "sliding_attention" else max(lengths)
        pairs = sum(n * n - max(0, n - reach - 1) * max(0, n - reach) for n in lengths)
        per_query = 2 * width**2 + (3 if gated else 2) * width * config.intermediate_size
        share = mask_rate if depth == len(layer_types) else 1
        products += sum(lengths) * 2 * width**2 + share * (sum(lengths) * per_query + 2 * width * pairs)
    return 6 * (products + mask_rate * sum(lengths) * width * (width + outputs))
