"""How many tokens a model takes, and how many it is given at once."""

from transformers import PreTrainedConfig

TRAINED_LENGTH = "pcgmlm_row_length"  # the config field with the sequence length of pretraining
WINDOW = "pcgmlm_window"  # the config field with the length that the model reads well
_LONGEST_MEAN = 512  # tokens. The mean of more would drown a sentence
TAGGER_WINDOW = 128  # taggers learn from sentences, and miss entities far into a long sequence
# These count positions from after the id of the pad token, so their first position embeddings are never used.
_POSITIONS_AFTER_PAD = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod", "camembert"),
    *("data2vec-text", "ibert", "longformer", "luke", "mpnet"),
)


def max_positions(config: PreTrainedConfig) -> int | None:
    """Return the longest sequence that a model takes, where it has a limit."""
    positions = getattr(config, "max_position_embeddings", None)
    is_absolute_esm = config.model_type == "esm" and config.position_embedding_type == "absolute"
    if positions and (config.model_type in _POSITIONS_AFTER_PAD or is_absolute_esm):
        return positions - (config.pad_token_id or 0) - 1
    return positions


def max_sequence_length(config: PreTrainedConfig) -> int:
    """Return `max_positions`, or a usual length for a model without a limit."""
    return max_positions(config) or 512


def has_only_windows(config: PreTrainedConfig) -> bool:
    return config.model_type == "modernbert" and "full_attention" not in config.layer_types


def reading_length(config: PreTrainedConfig, is_tagger: bool = False) -> int:
    """Return the length of the windows in which a longer text is read.

    A model of release 0.3.0 or earlier has no `WINDOW`, and may declare more positions than it was pretrained on.
    """
    limit, head = max_sequence_length(config), (config.architectures or [""])[0]
    stored = getattr(config, WINDOW, None) if is_tagger or not head.endswith("ForTokenClassification") else None
    usual = limit if head.endswith("ForSequenceClassification") else getattr(config, TRAINED_LENGTH, limit)
    return min(limit, stored or min(usual, TAGGER_WINDOW if is_tagger else limit))


def classifier_length(config: PreTrainedConfig) -> int:
    """Return the longest sequence to fine-tune on. Windowed layers see no further in a longer one."""
    return min(reading_length(config), _LONGEST_MEAN) if has_only_windows(config) else reading_length(config)
