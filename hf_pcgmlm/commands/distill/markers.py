"""Texts in which the task marks entities, such as `<< aspirin >> inhibits [[ COX-1 ]]`. Raw text has no such marks."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import regex

from pcgmlm_runtime.words import UNSPACED

from ...data.labelled.examples import Example
from .text import text_of

# A tag such as </e1>, a run of one sign that ends no clause, or a word.
_PIECE = regex.compile(r"[<\[]/?\w+[>\]]|([^\w\s\p{Terminal_Punctuation}])\1*|\w+")
_WHOLE_NAME = rf"(?<![\w--[{UNSPACED}]])\L<names>(?![\w--[{UNSPACED}]])"
_MOST_MARKINGS = 3  # of one sentence


def markers_of(labelled: Sequence[Example], pieces: Sequence[Example]) -> set[str]:
    """Return the words and signs that nearly every labelled text has and raw text lacks."""
    inputs, raw = (
        Counter(piece for each in some for piece in {x[0] for x in _PIECE.finditer(text_of(each))})
        for some in (labelled, pieces)
    )
    return {word for word, times in inputs.items() if times > 0.9 * len(labelled) and raw[word] < 0.01 * len(pieces)}


def _marked_spans(text: str, markers: Collection[str]) -> list[tuple[str, str, str]]:
    """Return what opens each entity, its name, and what closes it. The markers keep their spaces."""
    found = [each for each in _PIECE.finditer(text) if each[0] in markers]
    spans = [(a[0], text[a.end() : b.start()], b[0]) for a, b in zip(found[::2], found[1::2], strict=False)]
    return [(a + " " * x.startswith(" "), x.strip(), " " * x.endswith(" ") + b) for a, x, b in spans]


def _marked(text: str, entities: Sequence[regex.Match], form: Sequence[tuple[str, str]]) -> str:
    """Put each entity between its opening and its closing marker, from the last, so that the offsets stay right."""
    for entity, (opening, closing) in zip(entities[::-1], form[::-1], strict=True):
        text = text[: entity.start()] + opening + entity[0] + closing + text[entity.end() :]
    return text


def marked_like(labelled: Sequence[Example], markers: Collection[str], raw: Iterable[Example]) -> Iterator[Example]:
    """Find the labelled texts' entities in raw texts, and mark a random choice of them as most labelled texts do."""
    spans = [_marked_spans(text_of(each), markers) for each in labelled]
    ((form, _),) = Counter(tuple((a, b) for a, _, b in each) for each in spans).most_common(1)
    names = {name for each in spans for _, name, _ in each if len(name) > 1}
    if not (form and names):
        return
    entity, rng = regex.compile(_WHOLE_NAME, regex.V1, names=sorted(names)), np.random.default_rng(0)
    for example in raw:
        found = list(entity.finditer(text := text_of(example)))
        draws = _MOST_MARKINGS if len({each[0] for each in found}) >= len(form) else 0
        for chosen in sorted({tuple(sorted(rng.permutation(len(found))[: len(form)])) for _ in range(draws)}):
            yield replace(example, text=_marked(text, [found[i] for i in chosen], form))
