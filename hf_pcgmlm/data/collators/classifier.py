"""Batches for a classifier."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from .padding import Padding


def padded_inputs(tokenizer: PreTrainedTokenizerBase, sequences: Sequence[Mapping]) -> dict[str, torch.Tensor]:
    """Return what `tokenizer.pad` does with padding on the right, without its loops in Python."""
    padding = Padding([len(each["input_ids"]) for each in sequences])
    fillers = {"input_ids": tokenizer.pad_token_id or 0, "token_type_ids": tokenizer.pad_token_type_id}
    batch = {"attention_mask": padding.inside.astype(np.int64)}
    for name in fillers.keys() & sequences[0].keys():
        batch[name] = padding.pad(np.fromiter(chain(*(each[name] for each in sequences)), np.int64), fillers[name])
    return {name: torch.from_numpy(values) for name, values in batch.items()}
