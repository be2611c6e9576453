"""Which texts the teacher labels, where plain text will not do: rare tags first, marked entities, and variants."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from unicodedata import category

import numpy as np
import regex
import torch
from scipy.sparse import csr_array
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.words import UNSPACED

from ...pretraining.inference import padded_logits
from ...readers.labelled.examples import Example, text_of
from ...training.evaluation import eval_mode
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
        for i, outputs in zip(chosen, labels(texts), strict=True):
            np.add.at(tags, (rows[i], teacher.logits(outputs).argmax(-1).numpy()), 1)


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
