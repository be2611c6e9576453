"""Tags and entities for many texts at once, beside a search of every sequence and beside seqeval."""

from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

from pcgmlm_runtime.arrays import offsets_of
from pcgmlm_runtime.decoding import TagDecoder

NAMES = ["O", "B-x", "I-x", "B-y", "I-y"]


def is_legal(tags):
    return all(tag[0] != "I" or last[1:] == tag[1:] for last, tag in zip(["O", *tags], tags, strict=False))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6), st.integers(0, 1000))
def test_each_text_of_a_batch_gets_its_likeliest_legal_tags_and_their_entities(lengths, seed):
    decoder, offsets = TagDecoder(NAMES, "BIO"), offsets_of(np.array(lengths))
    logits, expected, entities = np.random.default_rng(seed).normal(size=(sum(lengths), len(NAMES))), [], []
    for start, length in zip(offsets, lengths, strict=False):
        legal = (path for path in product(range(len(NAMES)), repeat=length) if is_legal([NAMES[i] for i in path]))
        best = max(legal, key=lambda path: sum(logits[start + at, tag] for at, tag in enumerate(path)))
        expected += best
        entities += [(start + first, start + last + 1) for _, first, last in get_entities([NAMES[i] for i in best])]
    path = decoder(logits, offsets)
    assert path.tolist() == expected and list(zip(*decoder.items(path, offsets), strict=True)) == entities
