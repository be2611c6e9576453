"""What a collator does to some rows: each token's fate, and the shares beside those that the recipe promises."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from ...masking.recipe import IGNORE
from ..tokenizing.vocabulary import Vocabulary
from .t5 import PCGSpanCorruptionCollator

SHOWS = ("mask", "random", "itself")


def _aligned_spans(ids: np.ndarray, inputs: np.ndarray, targets: np.ndarray, sentinels: np.ndarray) -> tuple[Any, Any]:
    """T5's inputs and targets, laid back over the original row."""
    marks = [*np.flatnonzero(np.isin(targets, sentinels)), len(targets) - 1]
    sizes = np.ones(len(inputs), int)
    sizes[np.isin(inputs, sentinels)] = np.diff(marks) - 1
    shown = np.repeat(inputs, sizes)
    return shown, np.where(np.isin(shown, sentinels), ids, IGNORE)


def _expected(collator: Any, vocabulary: Vocabulary) -> dict[str, float]:
    if isinstance(collator, PCGSpanCorruptionCollator):
        return {"picked": collator.noise_density, "mask": 1.0, "random": 0.0, "itself": 0.0}
    regular = collator.random_from == "regular"
    chance = collator.random_replace_prob / (len(vocabulary.regular) if regular else vocabulary.size)  # of any one id
    mask = collator.mask_replace_prob + (0 if regular else chance)
    itself = max(0.0, 1 - collator.mask_replace_prob - collator.random_replace_prob) + chance
    return {"picked": collator.mlm_probability, "mask": mask, "random": max(0.0, 1 - mask - itself), "itself": itself}


def preview(collator: Any, examples: Iterator[dict[str, Any]], most_rows: int) -> dict[str, Any]:
    """The shares are measured on all of the examples; the first `most_rows` are listed token by token."""
    vocabulary, counts = Vocabulary(collator.tokenizer), Counter[str]()
    spans = isinstance(collator, PCGSpanCorruptionCollator)
    masks = vocabulary.sentinels if spans else [vocabulary.mask_id]
    name = collator.tokenizer.convert_ids_to_tokens
    listed: list[list[dict[str, Any]]] = []
    while chunk := list(islice(examples, 64)):
        batch = collator(
            [{**row, "attention_mask": np.ones_like(row["input_ids"])} for row in chunk], return_tensors="np"
        )
        for row, inputs, real, labels in zip(
            chunk, batch["input_ids"], batch["attention_mask"] != 0, batch["labels"], strict=True
        ):
            ids = row["input_ids"]
            if spans:
                shown, labels = _aligned_spans(ids, inputs[real], labels[labels != IGNORE], vocabulary.sentinels)
            else:
                shown, labels = inputs[real], labels[real]
            special = vocabulary.is_special[ids]
            fates = np.select(
                [special, labels == IGNORE, np.isin(shown, masks), shown != ids],
                ["special", "plain", *SHOWS[:2]],
                SHOWS[2],
            )
            counts.update(fates.tolist(), rows=1)
            if len(listed) < most_rows:
                columns = name(ids.tolist()), name(shown.tolist()), labels.tolist(), fates.tolist()
                listed.append(
                    [
                        dict(zip(("token", "shown", "label", "fate"), cells, strict=True))
                        for cells in zip(*columns, strict=True)
                    ]
                )
    picked = sum(counts[show] for show in SHOWS)
    tallies = {"picked": (picked, picked + counts["plain"]), **{show: (counts[show], picked) for show in SHOWS}}
    expected = _expected(collator, vocabulary)
    shares = {
        what: {"count": count, "of": total, "measured": count / total if total else None, "expected": expected[what]}
        for what, (count, total) in tallies.items()
    }
    return {"rows": listed, "row_count": counts["rows"], "shares": shares}
