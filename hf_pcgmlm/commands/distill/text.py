"""The texts that a teacher labels: pieces of the unlabelled documents, cut to resemble the task's inputs."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, cycle, islice, takewhile

import numpy as np
import regex

from pcgmlm_runtime.words import UNSPACED

from ...data.corpus.holdout import passage_hash
from ...data.corpus.packing import passages
from ...data.labelled.examples import Example
from ...data.labelled.inputs import read_inputs
from ...data.labelled.layout import Hints
from ...data.reading.documents import ReadCounts, names_of, read_documents
from ...data.reading.sources import Part
from ...errors import UsageError

_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+(?=[^\p{Ll}\s])|(?<=[。！？।؟])\s*|\s*\n\s*")
_WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+", regex.V1)
_RUN = 8  # words in a row that no training text may share with a validation or test text
_LONGEST_SENTENCE, _SHORTEST_PIECE = 500, 20  # in characters, and in bytes
_SHARPNESS = 20  # of the preference for texts like the labelled ones, against chance
_PHRASE_WORDS = (1, 8, 2, 12, 4)
_MOST_READ = 1 << 30  # characters


def text_of(example: Example) -> str:
    text = example.text if isinstance(example.text, str) else " ".join(example.text)
    return text if example.pair is None else f"{text}\n{example.pair}"


def hash_of(example: Example) -> int:
    """Return a hash that is equal for texts that differ only in letter case or whitespace."""
    return passage_hash(text_of(example))


def without(examples: Iterable[Example], others: Iterable[Example]) -> list[Example]:
    hashes = set(map(hash_of, others))
    return [each for each in examples if hash_of(each) not in hashes]


def sentences_of(text: str) -> list[str]:
    return [str(each) for each in passages(filter(None, _SENTENCE_END.split(text)), _LONGEST_SENTENCE)]


class HeldOut:
    """Recognizes the sentences of the validation and test sets, whatever their case, spacing and punctuation."""

    def __init__(self, examples: Sequence[Example]) -> None:
        texts = [text for each in map(text_of, examples) for text in (*each.split("\n"), *sentences_of(each))]
        self._runs = {run for text in texts for run in self._runs_of(text)} - {()}

    @staticmethod
    def _runs_of(text: str) -> Iterator[tuple[str, ...]]:
        words = _WORD.findall(text.casefold())
        return zip(*(words[i:] for i in range(_RUN)), strict=False) if len(words) > _RUN else iter([tuple(words)])

    def __contains__(self, text: str) -> bool:
        return bool(self._runs) and not self._runs.isdisjoint(self._runs_of(text))


def read_pairs(
    parts: Sequence[Part], columns: tuple[str | None, str | None], hints: Hints, skipped: Counter[str]
) -> list[Example]:
    """Return the pairs of texts that the files hold, if the first has the columns for that."""
    inputs, first = (example for example, _ in read_inputs(parts, *columns, hints, skipped)), None
    with suppress(UsageError):  # reading them as documents then names any fault of the files
        first = next(inputs, None)
    examples = [first, *inputs] if first and first.pair is not None else []
    whole = [each for each in examples if str(each.text).strip() and (each.pair or "").strip()]
    skipped["pairs that lack a text"] += len(examples) - len(whole)
    return whole


def read_sentences(
    parts: Sequence[Part], column: str | None, held_out: HeldOut, most_characters: float, counts: ReadCounts
) -> list[list[str]]:
    """Return the sentences of each document. A corpus that there is no time to read is sampled evenly."""
    texts, size = list[str](), 0
    for text in passages(read_documents(parts, column, counts)):
        if not isinstance(text, str):
            raise UsageError(f"{names_of(parts)} holds token ids, which teacher and student do not share; give text")
        texts.append(text)
        if (size := size + len(text)) > _MOST_READ:
            counts.note("GB of the unlabelled text was read, and not the rest", names_of(parts))
            break
    share = most_characters / size
    documents = [sentences_of(text) for i, text in enumerate(texts) if i * share % 1 < share]
    kept = [[sentence for sentence in each if sentence not in held_out] for each in documents]
    counts.skipped["passages beyond the budget"] += len(texts) - len(documents)
    counts.skipped["sentences of the validation or test set"] += sum(map(len, documents)) - sum(map(len, kept))
    return list(filter(None, kept))


def cut_pieces(documents: Sequence[list[str]], lengths: Sequence[int]) -> Iterator[str]:
    """Join sentences into pieces of about these lengths in turn. Headings and other scraps are left out."""
    targets = cycle(lengths or [0])
    for sentences in documents:
        piece, target = "", next(targets)
        for sentence, following in zip(sentences, [*sentences[1:], ""], strict=True):
            piece = f"{piece} {sentence}".strip()
            if not following or len(piece) + len(following) / 2 > target:
                yield from [piece] * (len(piece.encode()) >= _SHORTEST_PIECE or len(sentences) == 1)
                piece, target = "", next(targets)


def with_phrases(pieces: Iterable[str]) -> Iterator[str]:
    """Cut two pieces of three into phrases. An embedder meets queries too, and a short text teaches more per token."""
    sizes = cycle(_PHRASE_WORDS)
    for number, piece in enumerate(pieces):
        words = iter(piece.split() if number % 3 else [piece])
        yield from takewhile(bool, (" ".join(islice(words, next(sizes))) for _ in count()))


def shuffled(examples: Sequence[Example]) -> list[Example]:
    """Return each distinct text once, in an order that no seed changes, so that students share a teacher's labels."""
    return [example for _, example in sorted({hash_of(each): each for each in examples}.items())]


def likest_first(pool: Sequence[Example], labelled: Sequence[Example]) -> list[Example]:
    """Order texts by importance resampling (Xie et al., 2023), so that those with the task's words tend to lead."""
    words, task = ([_WORD.findall(text_of(each).casefold()) for each in some] for some in (pool, labelled))
    raw, wanted = Counter(chain(*words)), Counter(chain(*task))
    scale = raw.total() / max(1, wanted.total())
    gains = {word: math.log((1 + scale * wanted[word] / times) / 2) for word, times in raw.items()}
    scores = np.array([sum(map(gains.__getitem__, each)) / (len(each) + 5) for each in words])
    return [pool[i] for i in np.argsort(-_SHARPNESS * scores - np.random.default_rng(0).gumbel(size=len(pool)))]
