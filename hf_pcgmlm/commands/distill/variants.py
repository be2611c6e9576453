"""More inputs for a task whose inputs raw text does not hold, such as pairs: the labelled ones, with other words."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ...data.labelled.examples import Example
from ...training.evaluation import eval_mode
from ..fill import padded_logits

_REPLACED_SHARE, _SWAPPED_SHARE = 0.25, 0.25  # of the words, and of the pairs that get another example's second text
_CANDIDATES, _BATCH_SIZE = 10, 64


def variants_of(
    examples: Sequence[Example], markers: Collection[str], model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase
) -> Iterator[Example]:
    """Yield variants without end, the same ones in every run. A masked LM suggests the new words."""
    rng, mask = np.random.default_rng(0), tokenizer.mask_token
    spelt = [tokenizer.decode([i]).strip() for i in range(len(tokenizer))]
    is_no_word = torch.tensor([not word.isalpha() or word in markers for word in spelt], device=model.device)

    def varied(texts: Sequence[str]) -> list[str]:
        masked = [
            [mask if w.isalpha() and w not in markers and rng.random() < _REPLACED_SHARE else w for w in text.split()]
            for text in (text.replace(mask, " ") for text in texts)
        ]
        ids = [np.array(each) for each in tokenizer(list(map(" ".join, masked)), verbose=False)["input_ids"]]
        if not any(mask in words for words in masked):
            return list(texts)
        with eval_mode(model):
            logits = padded_logits(model, ids, [x == tokenizer.mask_token_id for x in ids], tokenizer.pad_token_id)
        best = logits[:, : len(spelt)].masked_fill(is_no_word, -torch.inf).topk(_CANDIDATES).indices.tolist()
        suggestions = (spelt[each[rng.integers(_CANDIDATES)]] for each in best)
        return [" ".join(next(suggestions) if word == mask else word for word in words) for words in masked]

    while True:
        some = [examples[i] for i in rng.integers(len(examples), size=_BATCH_SIZE)]
        others = [some[i - (rng.random() < _SWAPPED_SHARE)] for i in range(len(some))]
        pairs = [None] * len(some) if some[0].pair is None else varied([each.pair or "" for each in others])
        for example, text, pair in zip(some, varied([str(each.text) for each in some]), pairs, strict=True):
            yield replace(example, text=text, pair=pair)
