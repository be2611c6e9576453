"""Batches without padding: all texts end to end in one row, each with its own positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import UsageError
from .padding import Padded

LENGTHS = "seq_lengths"  # the column that lists the lengths of the texts in a packed row


def split_texts(examples: Sequence[Any]) -> Sequence[Any]:
    """An example for each text of a packed row. Each keeps the row's `mask_key`."""
    texts = []
    for example in examples:
        if not isinstance(example, Mapping) or LENGTHS not in example:
            texts.append(example)
            continue
        ends, size = np.cumsum([0, *map(int, example[LENGTHS])]).tolist(), len(example["input_ids"])
        if ends[-1] != size:
            raise UsageError(f"a row's {LENGTHS} add up to {ends[-1]}, but it has {size} input_ids")
        columns = {name: values for name, values in example.items() if name != LENGTHS}
        texts += [
            {name: values if name == "mask_key" else values[start:end] for name, values in columns.items()}
            for start, end in zip(ends, ends[1:], strict=False)
        ]
    return texts


def flatten(columns: dict[str, np.ndarray], batch: Padded) -> dict[str, np.ndarray]:
    """(1, N) columns, with `position_ids` that start again at each text, and no attention mask."""
    columns = {"position_ids": batch.real.cumsum(1) - 1, **columns}
    del columns["attention_mask"]
    return {name: x[batch.real][None] if x.shape[:2] == batch.real.shape else x for name, x in columns.items()}
