"""Writes docs/vectors.json from the oracle. The cases are a format: add to them, never change one."""

import json

import oracle
from helpers import MASK, ROOT, SPECIALS, VOCAB, word_numbers

PATH = ROOT / "docs" / "vectors.json"
SENTINELS, EOS = list(range(VOCAB, VOCAB + 20)), 3
RECIPES = {
    "token": {},
    "token 40% 100/0/0": {"mlm_probability": 0.4, "mask_replace_prob": 1.0, "random_replace_prob": 0.0},
    "token regular": {
        "mlm_probability": 0.5,
        "random_from": "regular",
        "mask_replace_prob": 0.4,
        "random_replace_prob": 0.4,
    },
    "word": {"whole_word_mask": True, "mlm_probability": 0.4},
    "span": {"span_mask": True},
    "span dense": {"span_mask": True, "mlm_probability": 0.9},
    "count": {"exact_count": True},
    "count capped": {"exact_count": True, "max_predictions": 4},
    "count of words": {"exact_count": True, "whole_word_mask": True},
    "count cap only": {"max_predictions": 3, "mlm_probability": 0.3},
}
OTHERS = {"t5": {}, "t5 dense": {"noise_density": 0.5, "mean_noise_span_length": 2.0}}
KEYED_ONLY = {"static": {"static": True}, "schedule": {"mlm_probability": 0.4, "final_mlm_probability": 0.1}}


def _case(name, settings, mode, seed, epoch):
    case = {"name": f"{name}, {mode}, seed {seed}", "recipe": name.split()[0], "mode": mode, "settings": settings}
    case |= {"seed": str(seed), "epoch": str(epoch), "rows": []}
    if name == "schedule":
        case["progress"] = 0.25
        settings = {"mlm_probability": 0.4 * (1 - 0.25) + 0.1 * 0.25}
    source, rng = oracle.Pcg(1), oracle.Pcg(seed)
    for length, mask_key in [(60, None), (1, None), (30, 0), (10, 2**64 - 1)]:
        ids = [2, *(5 + source.below(VOCAB - 5) for _ in range(length)), 3]
        if length == 30:
            ids[12], ids[20] = 3, 1  # a second sentence, and an unknown token
        if mode == "keyed":
            rng = oracle.Pcg(
                oracle.key(seed, 0 if name == "static" else epoch, *ids, *([] if mask_key is None else [mask_key]))
            )
        if case["recipe"] == "t5":
            inputs, labels = oracle.corrupt_row(ids, SPECIALS, rng, SENTINELS, EOS, **settings)
        else:
            inputs, labels = oracle.mask_row(ids, SPECIALS, rng, MASK, VOCAB, word_numbers(ids), **settings)
        row = {"ids": ids, "word_ids": word_numbers(ids), "mask_key": None if mask_key is None else str(mask_key)}
        case["rows"].append({**row, "inputs": inputs, "labels": labels})
    return case


def vectors():
    runs = [("stream", 42, 0), ("keyed", 42, 1), ("keyed", 2**64 - 1, 2**64 - 1)]
    cases = [_case(name, settings, *run) for name, settings in {**RECIPES, **OTHERS}.items() for run in runs]
    cases += [_case(name, settings, *runs[1]) for name, settings in KEYED_ONLY.items()]
    vocabulary = {
        "vocab": VOCAB,
        "special_ids": sorted(SPECIALS),
        "mask_id": MASK,
        "sentinels": SENTINELS,
        "eos_id": EOS,
    }
    return {"format": 1, **vocabulary, "cases": cases}


if __name__ == "__main__":
    PATH.write_text(json.dumps(vectors(), separators=(",", ":")).replace('{"name"', '\n{"name"') + "\n")
