"""Labelled examples to a classifier's rows, and its predictions to metrics."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..data.labelled import MULTI, REGRESSION, SINGLE, TOKENS, Example, as_number
from ..data.packing import TextEncoder
from ..data.reading.documents import Tally
from ..masking.recipe import IGNORE


def _ids_of(example: Example, names: dict[str, int]) -> list[int]:
    labels = [example.label] if isinstance(example.label, str) else example.label
    if unknown := [name for name in labels if name not in names]:
        raise ValueError(f"{example.where}: the label {unknown[0]!r} never occurs in the training data")
    return [names[name] for name in labels]


def _token_rows(
    example: Example, tags: list[int], encoder: TextEncoder, length: int, tally: Tally
) -> Iterator[dict[str, Any]]:
    """A word's first piece carries its label. A long sentence goes on in another row."""
    room = length - len(encoder.prefix) - len(encoder.suffix)
    ids: list[int] = []
    labels: list[int] = []
    for pieces, tag in zip(encoder.encode([f" {word}" for word in example.text]), tags, strict=True):
        tally.skipped["words without any token"] += not pieces
        ids += pieces
        labels += [tag, *[IGNORE] * (len(pieces) - 1)] if pieces else []
    for at in range(0, len(ids), room):
        yield {
            "input_ids": encoder.prefix + ids[at : at + room] + encoder.suffix,
            "labels": [IGNORE] * len(encoder.prefix) + labels[at : at + room] + [IGNORE] * len(encoder.suffix),
        }


def make_rows(
    examples: Sequence[Example],
    problem: str,
    names: Sequence[str],
    tokenizer: Any,
    length: int,
    truncate: bool,
    tally: Tally,
) -> list[dict[str, Any]]:
    index = {name: i for i, name in enumerate(names)}
    if problem == TOKENS:
        encoder = TextEncoder(tokenizer)
        return [row for e in examples for row in _token_rows(e, _ids_of(e, index), encoder, length, tally)]
    rows = []
    for example in examples:
        row = tokenizer(example.text, example.pair, split_special_tokens=True, verbose=False)
        if (size := len(row["input_ids"])) > length:
            if not truncate:
                raise ValueError(
                    f"{example.where}: {size} tokens, where a row holds {length}; pass --truncate to cut it"
                )
            tally.skipped["ends of long texts"] += 1
            row = tokenizer(example.text, example.pair, split_special_tokens=True, truncation=True, max_length=length)
        label: Any = as_number(example.label) if problem == REGRESSION else _ids_of(example, index)
        if problem == MULTI:
            label = [float(i in label) for i in range(len(names))]
        rows.append({**row, "labels": label[0] if problem == SINGLE else label})
    return rows


def decide(problem: str, logits: Any) -> Any:
    """Logits to predictions, batch by batch, so that evaluation does not keep the logits."""
    logits = logits[0] if isinstance(logits, tuple) else logits
    return logits[:, 0] if problem == REGRESSION else (logits > 0).long() if problem == MULTI else logits.argmax(-1)


def measure(problem: str, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    if problem == REGRESSION:
        varied = predictions.std() > 0 and labels.std() > 0
        error = {"mse": float(np.mean((predictions - labels) ** 2))}
        return {**error, "pearson": float(np.corrcoef(predictions, labels)[0, 1])} if varied else error
    if problem == MULTI:
        f1 = 2 * (predictions * labels).sum() / max(1, predictions.sum() + labels.sum())
        return {"accuracy": float((predictions == labels).all(1).mean()), "micro_f1": float(f1)}
    predictions, labels = predictions[labels != IGNORE], labels[labels != IGNORE]
    classes = np.union1d(predictions, labels)
    f1s = [
        2 * ((predictions == c) & (labels == c)).sum() / ((predictions == c).sum() + (labels == c).sum())
        for c in classes
    ]
    return {"accuracy": float((predictions == labels).mean()), "macro_f1": float(np.mean(f1s))}
