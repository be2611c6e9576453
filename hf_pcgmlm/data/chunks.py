"""Sequences as training keeps them: dicts of lists, of which a long one says how it is cut into chunks."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig

from pcgmlm_runtime.arrays import flattened, lengths_of, offsets_of
from pcgmlm_runtime.chunks import Chunking, Sequences

CHUNKS = "windows"  # in a long sequence: the fields of its `Chunking`. A resume's fingerprint hashes this key
TokenDict = Mapping[str, Any]


def in_chunks(sequence: TokenDict, first: int, last: int, length: int) -> dict[str, Any]:
    """Mark a sequence for chunks of `length`. Each repeats the tokens before `first` and those from `last` on."""
    if (size := len(sequence["input_ids"])) <= length:
        return dict(sequence)
    return {**sequence, CHUNKS: tuple(Chunking.of(size, first, last, length))}


def chunks_of(sequence: TokenDict) -> list[tuple[TokenDict, slice]]:
    """Split into overlapping chunks, without labels. Each has the slice of tokens whose predictions to keep."""
    inputs = {name: value for name, value in sequence.items() if name not in (CHUNKS, "labels", "soft_targets")}
    if CHUNKS not in sequence:
        return [(inputs, slice(None))]
    first, last, room, _ = chunking = Chunking(*sequence[CHUNKS])
    turns = chunking.turns(len(sequence["input_ids"])).tolist()
    return [
        (
            {name: [*x[:first], *x[start : start + room], *x[last:]] for name, x in inputs.items()},
            slice(low + first - start, high + first - start),
        )
        for start, (low, high) in zip(chunking.starts().tolist(), pairwise(turns), strict=True)
    ]


def as_dicts(sequences: Sequences, input_names: list[str]) -> list[dict[str, Any]]:
    """Return the runtime's sequences with the inputs that a tokenizer of these `model_input_names` would give."""
    columns = {"input_ids": sequences.ids}
    if "token_type_ids" in input_names:
        columns["token_type_ids"] = np.zeros_like(sequences.ids) if sequences.type_ids is None else sequences.type_ids
    if "attention_mask" in input_names:
        columns["attention_mask"] = np.ones_like(sequences.ids)
    bounds = pairwise(sequences.offsets.tolist())
    found: list[dict[str, Any]] = [
        {name: x[start:end].tolist() for name, x in columns.items()} for start, end in bounds
    ]
    for number, chunking in sequences.chunkings.items():
        found[number][CHUNKS] = tuple(chunking)
    return found


def from_dicts(dicts: list[TokenDict]) -> Sequences:
    ids = [each["input_ids"] for each in dicts]
    type_ids = flattened([each["token_type_ids"] for each in dicts]) if "token_type_ids" in dicts[0] else None
    chunkings = {number: Chunking(*each[CHUNKS]) for number, each in enumerate(dicts) if CHUNKS in each}
    return Sequences(flattened(ids), offsets_of(lengths_of(ids)), type_ids, chunkings)


def pooled(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Pool a classifier's (chunks, labels) logits in training, as `sequence_outputs` does in prediction."""
    if config.problem_type == "regression" or (config.num_labels == 1 and not config.problem_type):
        return logits.mean(0)
    return logits.logsumexp(0) - math.log(len(logits))
