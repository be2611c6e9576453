"""Which texts the teacher labels, where plain text will not do: rare tags first, marked entities, and variants."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, pairwise
from unicodedata import category

import numpy as np
import regex
from scipy.sparse import csr_array

from pcgmlm_runtime.words import UNSPACED

from ...readers.labelled.examples import Example, text_of
from .labeller import TeacherLabels

_TEXT_COST = 10  # in words, beside its own
_UNCHOSEN_SHARE = 0.2  # of each round: the next texts as they come, so that the student also meets ordinary ones
_ROUNDS_TO_DOUBLE = 32  # the rounds grow, since each scores the whole pool


def new_rare_tags_first(pool: Sequence[Example], labels: TeacherLabels, chunk: int) -> Iterator[Example]:
    """Yield each text once, in rounds of whole chunks. The labels so far choose each round, so no seed changes it.

    A word is worth its chance of a tag other than the commonest, divided by the number of times that it was labelled.
    For a new word, that chance is the one of its shape: whether it begins and ends with a capital, a digit, and so on.
    """
    teacher, numbers = labels.teacher, defaultdict[str, int](count().__next__)
    rows = [np.array([numbers[word] for word in teacher.as_input(each).text], np.int32) for each in pool]
    lengths = np.array(list(map(len, rows)))
    bags = csr_array((np.ones(lengths.sum(), bool), np.concatenate(rows), np.cumsum([0, *lengths])))
    bags.sum_duplicates()
    shapes = np.unique([category(word[0]) + category(word[-1]) for word in numbers], return_inverse=True)[1]
    tags, left = np.zeros((len(numbers), len(teacher.names)), np.float32), np.arange(len(pool))
    while len(left):
        size, seen = chunk * (1 + (len(pool) - len(left)) // (_ROUNDS_TO_DOUBLE * chunk)), tags.sum(1)
        rare = seen - tags[:, tags.sum(0).argmax()]
        chances = np.bincount(shapes, rare / seen.clip(1)) / np.bincount(shapes, seen > 0).clip(1)
        worth = (bags @ ((rare + chances[shapes]) / (seen + 1) ** 2) / (lengths + _TEXT_COST))[left]
        worth[: int(_UNCHOSEN_SHARE * size)] = np.inf
        best = np.argsort(-worth, kind="stable")[:size]
        chosen, left = left[best], np.delete(left, best)
        yield from (texts := [teacher.as_input(pool[i]) for i in chosen])
        for i, logits in zip(chosen, labels.logits(texts), strict=True):
            np.add.at(tags, (rows[i], logits.argmax(-1).numpy()), 1)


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
    return [
        (a + (" " if x.startswith(" ") else ""), x.strip(), (" " if x.endswith(" ") else "") + b) for a, x, b in spans
    ]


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


_REPLACED_SHARE, _SWAPPED_SHARE = 0.25, 0.25  # of the words, and of the pairs that get another example's second text
_SHARED_SHARE = 0.75  # of the replacements in a pair's first text, which its second text gets too


def variants_of(examples: Sequence[Example], markers: Collection[str]) -> Iterator[Example]:
    """Yield variants without end, the same ones in every run.

    A word is replaced by one that follows the same word elsewhere in the examples, so the text stays readable.
    """
    rng, followers = np.random.default_rng(0), defaultdict[str, list[str]](list)

    def may_change(word: str) -> bool:
        return word.isalpha() and word not in markers

    for text in (text for each in examples for text in text_of(each).split("\n")):
        for before, word in pairwise(["", *text.split()]):
            followers[before] += [word] if may_change(word) else []

    def replacements(text: str, share: float) -> dict[str, str]:
        places = [(a, b) for a, b in pairwise(["", *text.split()]) if may_change(b) and followers[a]]
        return {word: followers[a][rng.integers(len(followers[a]))] for a, word in places if rng.random() < share}

    def varied(text: str, new: dict[str, str]) -> str:
        return " ".join(new.get(word, word) for word in text.split())

    while True:
        example, other = (examples[i] for i in rng.integers(len(examples), size=2))
        text, pair = text_of(replace(example, pair=None)), example.pair
        new = replacements(text, _REPLACED_SHARE)
        if pair is not None:
            pair = other.pair or "" if rng.random() < _SWAPPED_SHARE else pair
            pair = varied(pair, {old: word for old, word in new.items() if rng.random() < _SHARED_SHARE})
        yield replace(example, text=varied(text, new), pair=pair, word_spans=[], whole_text=None)
