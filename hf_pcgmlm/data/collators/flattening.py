"""Batches without padding: all documents concatenated into one sequence, each with its own positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...errors import UsageError
from .padding import Padded

LENGTHS = "seq_lengths"  # the column that lists the lengths of the documents in a packed sequence


def split_documents(examples: Sequence[Any]) -> Sequence[Any]:
    """Split packed examples into one example per document. Each keeps the packed example's `mask_key`."""
    documents = []
    for example in examples:
        if not isinstance(example, Mapping) or LENGTHS not in example:
            documents.append(example)
            continue
        ends, size = np.cumsum([0, *map(int, example[LENGTHS])]).tolist(), len(example["input_ids"])
        if ends[-1] != size:
            raise UsageError(f"an example's {LENGTHS} add up to {ends[-1]}, but it has {size} input_ids")
        columns = {name: values for name, values in example.items() if name != LENGTHS}
        documents += [
            {name: values if name == "mask_key" else values[start:end] for name, values in columns.items()}
            for start, end in zip(ends, ends[1:], strict=False)
        ]
    return documents


def flatten(columns: dict[str, np.ndarray], batch: Padded) -> dict[str, np.ndarray]:
    """(1, N) columns, with `position_ids` that start again at each document, and no attention mask."""
    columns = {"position_ids": batch.real.cumsum(1) - 1, **columns}
    del columns["attention_mask"]
    return {name: x[batch.real][None] if x.shape[:2] == batch.real.shape else x for name, x in columns.items()}
