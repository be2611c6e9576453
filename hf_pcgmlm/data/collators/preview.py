"""What a collator does to some examples: token by token, and as shares beside those that the recipe promises."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypedDict

import numpy as np

from ...masking.recipe import IGNORE
from ..corpus.packing import Example
from ..tokenizing.vocabulary import Vocabulary
from .mlm import PCGMLMCollator
from .t5 import PCGSpanCorruptionCollator

_CORRUPTIONS = ("mask", "random", "itself")


class PreviewToken(TypedDict):
    token: str
    shown: str  # what the model gets
    label: int
    fate: str  # "special", "plain", or one of the corruptions


def _aligned_spans(inputs: np.ndarray, targets: np.ndarray, sentinels: np.ndarray) -> np.ndarray:
    """T5's inputs with each sentinel repeated for the length of its span, which aligns them with the original."""
    marks = [*np.flatnonzero(np.isin(targets, sentinels)), len(targets) - 1]
    sizes = np.ones(len(inputs), int)
    sizes[np.isin(inputs, sentinels)] = np.diff(marks) - 1
    return np.repeat(inputs, sizes)


def _expected(collator: PCGMLMCollator | PCGSpanCorruptionCollator, vocabulary: Vocabulary) -> dict[str, float]:
    if isinstance(collator, PCGSpanCorruptionCollator):
        return {"picked": collator.noise_density, "mask": 1.0, "random": 0.0, "itself": 0.0}
    regular = collator.random_from == "regular"
    chance = collator.random_replace_prob / (len(vocabulary.regular) if regular else vocabulary.size)  # of any one id
    mask = collator.mask_replace_prob + (0 if regular else chance)
    itself = max(0.0, 1 - collator.mask_replace_prob - collator.random_replace_prob) + chance
    return {"picked": collator.mlm_probability, "mask": mask, "random": max(0.0, 1 - mask - itself), "itself": itself}


def preview(collator: Any, examples: Iterator[Example], most_rows: int) -> dict[str, Any]:
    """Measure the shares on all of the examples, and list the first `most_rows` of them token by token."""
    vocabulary, counts = Vocabulary(collator.tokenizer), Counter[str]()
    is_t5 = isinstance(collator, PCGSpanCorruptionCollator)
    mask_ids = vocabulary.sentinels if is_t5 else [vocabulary.mask_id]
    to_tokens = collator.tokenizer.convert_ids_to_tokens
    listed: list[list[PreviewToken]] = []
    while chunk := list(islice(examples, 64)):
        batch = collator.numpy_call([{**each, "attention_mask": np.ones_like(each["input_ids"])} for each in chunk])
        for index, example in enumerate(chunk):
            ids, real = example["input_ids"], batch["attention_mask"][index] != 0
            inputs, labels = batch["input_ids"][index, real], batch["labels"][index]
            if is_t5:
                inputs = _aligned_spans(inputs, labels[labels != IGNORE], vocabulary.sentinels)
            labels = np.where(np.isin(inputs, mask_ids), ids, IGNORE) if is_t5 else labels[real]
            conditions = [vocabulary.is_special[ids], labels == IGNORE, np.isin(inputs, mask_ids), inputs != ids]
            fates = np.select(conditions, ["special", "plain", "mask", "random"], "itself").tolist()
            counts.update(fates, rows=1)
            if len(listed) < most_rows:
                cells = zip(to_tokens(ids.tolist()), to_tokens(inputs.tolist()), labels.tolist(), fates, strict=True)
                listed.append([PreviewToken(token=t, shown=s, label=label, fate=f) for t, s, label, f in cells])
    selected = sum(counts[fate] for fate in _CORRUPTIONS)
    tallies = {"picked": (selected, selected + counts["plain"]), **{f: (counts[f], selected) for f in _CORRUPTIONS}}
    expected = _expected(collator, vocabulary)
    shares = {
        what: {"count": count, "of": total, "measured": count / total if total else None, "expected": expected[what]}
        for what, (count, total) in tallies.items()
    }
    return {"rows": listed, "row_count": counts["rows"], "shares": shares}
