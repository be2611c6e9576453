"""The lengths that a model with local attention trains on. `pcgmlm_runtime.settings` has those of any model."""

from transformers import PreTrainedConfig

from pcgmlm_runtime.settings import reading_length

MAX_MEAN_POOLING_LENGTH = 512  # Averaging over more tokens dilutes the one sentence that decides the label.


def has_only_windows(config: PreTrainedConfig) -> bool:
    return config.model_type == "modernbert" and "full_attention" not in config.layer_types


def classifier_length(config: PreTrainedConfig) -> int:
    """Return the longest sequence to fine-tune on. Windowed layers see no further in a longer one."""
    return min(reading_length(config), MAX_MEAN_POOLING_LENGTH) if has_only_windows(config) else reading_length(config)
