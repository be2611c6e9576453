"""Each recipe beside transformers' collator, on 32 examples as a tokenizer gives them: dicts of lists."""

from argparse import Namespace
from typing import Any

import numpy as np
from transformers import DataCollatorForLanguageModeling

from hf_pcgmlm import PCGMLMCollator, PCGSpanCorruptionCollator

from .common import BERT, Table, full_sequences, interleaved, tokenizer

ROBERTA, T5 = "FacebookAI/roberta-base", "google-t5/t5-small"
CASES = [
    ("tokens", 128, BERT, {}),
    ("tokens, examples as bare lists", 128, BERT, {}),
    ("tokens", 512, BERT, {}),
    ("tokens, examples as bare lists", 512, BERT, {}),
    ("whole words", 512, BERT, {"whole_word_mask": True}),
    ("whole words, RoBERTa's tokenizer", 512, ROBERTA, {"whole_word_mask": True}),
    ("spans", 512, BERT, {"span_mask": True}),
    ("exact count, at most 76", 512, BERT, {"exact_count": True, "max_predictions": 76}),
    ("static", 512, BERT, {"static": True}),
    ("40%, 100/0/0", 512, BERT, {"mlm_probability": 0.4, "mask_replace_prob": 1, "random_replace_prob": 0}),
    ("schedule", 512, BERT, {"final_mlm_probability": 0.3}),
    ("T5", 512, T5, {}),
]


def warm_and_cold(collators: list[Any], sequences: list[Any]) -> list[tuple[float, float]]:
    """Turns of ten calls each. The median of all calls, and of each turn's first, which finds the caches cold."""
    turns = {f"{place} {call}": collator for place, collator in enumerate(collators) for call in range(10)}
    seconds = np.array(list(interleaved(turns, [sequences] * 25).values())).reshape(len(collators), 10, -1)
    return [(np.median(calls), np.median(calls[0])) for calls in seconds]


def run(options: Namespace) -> Table:
    yield ["recipe", "sequence length", "transformers, ms", "stream mode (cold)", "keyed mode (cold)"]
    for label, length, name, recipe in CASES:
        tok = tokenizer(name)
        peer = tokenizer(ROBERTA if name == T5 else name)  # T5's has no mask token; RoBERTa's gives the same columns
        sequences: list = full_sequences(options.data / "wikitext2-valid.txt", length, name)[:32]
        if "bare" not in label:
            types = "token_type_ids" in tok.model_input_names
            sequences = [
                {
                    "input_ids": sequence,
                    "attention_mask": [1] * length,
                    **({"token_type_ids": [0] * length} if types else {}),
                }
                for sequence in sequences
            ]
        stream, keyed = ((PCGSpanCorruptionCollator if name == T5 else PCGMLMCollator)(tok, **recipe) for _ in range(2))
        keyed.set_epoch(1)
        if label == "schedule":
            stream.set_progress(0.5)
            keyed.set_progress(0.5)
        baseline = DataCollatorForLanguageModeling(peer)
        peers, *mine = warm_and_cold([baseline, stream, baseline, keyed], sequences)
        cells = [
            f"{theirs[0] / own[0]:.0f}x ({theirs[1] / own[1]:.0f}x)" for theirs, own in ((peers, mine[0]), mine[1:])
        ]
        yield [label, str(length), f"{peers[0] * 1e3:.1f}", *cells]
