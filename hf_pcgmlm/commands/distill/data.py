"""The data of a distillation: the text for the teacher, cut to resemble the task's inputs, and the labelled sets."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, count, cycle, islice, takewhile

import numpy as np
import regex

from pcgmlm_runtime.words import UNSPACED

from ...data.corpus.packing import PASSAGE_CHARS, passages
from ...data.corpus.passages import interleaved_passages, passage_hash
from ...errors import UsageError
from ...options.base import ReadOptions, Values, seconds_in
from ...options.classifiers import DistillOptions
from ...readers.documents import Document, ReadCounts, names_of, read_documents
from ...readers.labelled.examples import Example, read_examples, read_inputs, text_of
from ...readers.labelled.labels import normalize_labels
from ...readers.labelled.layout import Hints
from ...readers.sources import Part, file_parts, saved_validation_parts, stored_characters
from .choosing import markers_of
from .labeller import Labeller

_SENTENCE_END = regex.compile(r"(?<=[.!?])\s+(?=[^\p{Ll}\s])|(?<=[。！？।؟])\s*|\s*\n\s*")
_WORD = regex.compile(rf"[{UNSPACED}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]+", regex.V1)
_RUN = 8  # words in a row that no training text may share with a validation or test text
_DISTINCT_BYTES = 12  # a sentence with this many bytes of letters is recognized anywhere in a text
_LONGEST_SENTENCE, _SHORTEST_PIECE = 500, 20  # in characters, and in bytes
_USUAL_INPUT = 300  # characters that a classifier's input may have, where no example shows that
_SHARPNESS = 20  # of the preference for texts like the labelled ones, against chance
_PHRASE_WORDS = (1, 8, 2, 12, 4)


def hash_of(example: Example) -> int:
    """Return a hash that is equal for texts that differ only in letter case or whitespace."""
    return passage_hash(text_of(example))


def without(examples: Iterable[Example], others: Iterable[Example]) -> list[Example]:
    hashes = set(map(hash_of, others))
    return [each for each in examples if hash_of(each) not in hashes]


def sentences_of(text: str) -> list[str]:
    return [str(each) for each in passages(filter(None, _SENTENCE_END.split(text)), _LONGEST_SENTENCE)]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


class HeldOut:
    """Recognizes the sentences of the validation and test sets, whatever their case, spacing and punctuation.

    A text has one if it shares eight words in a row with it. It also has one if some of its words in
    a row have the sentence's letters, so that `don't` matches `do n't`. A very short sentence, such as "Thanks", must
    then be most of the text.
    """

    def __init__(self, examples: Sequence[Example]) -> None:
        texts = [text for each in map(text_of, examples) for text in (*each.split("\n"), *sentences_of(each))]
        self._runs = {run for text in texts for run in self._runs_of(_words(text))} - {()}
        self._letters = {"".join(_words(text)).encode() for text in texts} - {b""}
        self._lengths: dict[bytes, set[int]] = defaultdict(set)  # of the sentences that are not very short, by start
        for letters in self._letters:
            if len(letters) >= _DISTINCT_BYTES:
                self._lengths[letters[:_DISTINCT_BYTES]].add(len(letters))

    @staticmethod
    def _runs_of(words: list[str]) -> Iterator[tuple[str, ...]]:
        return zip(*(words[i:] for i in range(_RUN)), strict=False) if len(words) > _RUN else iter([tuple(words)])

    def _has_letters(self, words: list[str]) -> bool:
        letters, bounds = "".join(words).encode(), list(accumulate((len(word.encode()) for word in words), initial=0))
        in_prose = sum(len(word.encode()) for word in words if word.isalpha())  # an id or a number does not count
        for start in bounds:
            lengths = self._lengths.get(letters[start : start + _DISTINCT_BYTES], ())
            ends = [start + length for length in lengths]
            if in_prose < 2 * _DISTINCT_BYTES:
                ends += [end for end in bounds if 2 * (end - start) > in_prose > 0]
            if any(letters[start:end] in self._letters and end in bounds for end in ends):
                return True
        return False

    def __contains__(self, text: str) -> bool:
        if not self._runs:
            return False
        words = _words(text)
        return not self._runs.isdisjoint(self._runs_of(words)) or bool(self._letters and self._has_letters(words))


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


def _scan(parts: Sequence[Part], column: str | None, limit: float, counts: ReadCounts) -> list[Document]:
    """Return the passages in order, or of a corpus of over `limit` characters that many from all over it."""

    def start_of(found: Iterable[Document]) -> tuple[list[Document], bool]:
        taken, size = [], 0
        for passage in found:
            taken.append(passage)
            if (size := size + len(passage)) > limit:
                return taken, False
        return taken, True

    own = ReadCounts()
    if sum(map(stored_characters, parts)) <= 2 * limit:  # the estimate is rough, and zero for a list
        taken, is_whole = start_of(passages(read_documents(parts, column, own)))
        if is_whole:
            counts.add(own)
            return taken
    taken, is_whole = start_of(interleaved_passages(parts, column, PASSAGE_CHARS, counts))
    if not is_whole:
        counts.note("sample of the unlabelled text was read, and a longer --budget would read more", names_of(parts))
    return taken


def read_sentences(
    parts: Sequence[Part],
    column: str | None,
    held_out: HeldOut,
    most_characters: float,
    scanned: float,
    counts: ReadCounts,
) -> list[list[str]]:
    """Return the sentences of each document. A corpus that there is no time to read is sampled evenly."""
    found = _scan(parts, column, scanned, counts)
    texts = [text for text in found if isinstance(text, str)]
    if len(texts) < len(found):
        raise UsageError(f"{names_of(parts)} holds token ids, which teacher and student do not share; give text")
    share = most_characters / sum(map(len, texts))
    documents = [sentences_of(text) for i, text in enumerate(texts) if i * share % 1 < share]
    kept = [[sentence for sentence in each if sentence not in held_out] for each in documents]
    counts.skipped["passages beyond the budget"] += len(texts) - len(documents)
    removed = sum(map(len, documents)) - sum(map(len, kept))
    counts.skipped["sentences that overlap with the validation or test set"] += removed
    return list(filter(None, kept))


def cut_pieces(documents: Sequence[list[str]], lengths: Sequence[int], longest_whole: int = 0) -> Iterator[str]:
    """Join sentences into pieces of about these lengths in turn. Headings and other scraps are left out.

    A document of up to `longest_whole` characters is like the task's inputs already, and stays whole.
    """
    targets = cycle(lengths or [0])
    for sentences in documents:
        if len(whole := " ".join(sentences)) <= longest_whole:
            yield whole
            continue
        piece, target = "", next(targets)
        for sentence, following in zip(sentences, [*sentences[1:], ""], strict=True):
            piece = f"{piece} {sentence}".strip()
            if not following or len(piece) + len(following) / 2 > target:
                yield from ([piece] if len(piece.encode()) >= _SHORTEST_PIECE or len(sentences) == 1 else [])
                piece, target = "", next(targets)


def embedder_texts(pieces: Iterable[str], documents: Sequence[list[str]], prompts: Sequence[str]) -> Iterator[str]:
    """Yield what an embedder will meet: documents, sentences and phrases, after each of the prompts in turn.

    Two pieces of three are cut into phrases. They stand for queries, and a short text teaches more per token.
    """
    sizes, texts = cycle(_PHRASE_WORDS), [" ".join(each) for each in documents if len(each) > 1]
    for number, piece in enumerate(pieces):
        words = iter(piece.split() if number % 3 else [piece])
        texts += takewhile(bool, (" ".join(islice(words, next(sizes))) for _ in count()))
    return (prompts[passage_hash(text) % len(prompts)] + text for text in texts)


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


LEAST_TEXTS = 200
# For each second of the budget: the most characters that are used, and the most that they are sampled from.
_CHARACTERS_PER_SECOND, _SCANNED_PER_SECOND = 30_000, 500_000
_SAMPLED_PIECES = 2000
_SPLITS = {"train": "train_file", "eval": "validation_file", "test": "test_file"}
Files = dict[str, list[Part]]  # by the option that names them


def _unlabelled_options(options: DistillOptions) -> ReadOptions:
    """Return how to read the unlabelled text. Beside labelled files, the flags for a table's layout describe those."""
    has_labels = options.train_file or options.validation_file or options.test_file
    encoding = options.unlabelled_encoding or options.read.encoding
    return replace(ReadOptions() if has_labels else options.read, encoding=encoding)


def find_files(options: DistillOptions) -> Files:
    files = {"unlabelled_file": file_parts(options.unlabelled_file or (), _unlabelled_options(options))}
    files |= {name: file_parts(getattr(options, name) or (), options.read, labelled=True) for name in _SPLITS.values()}
    files["validation_file"] = files["validation_file"] or saved_validation_parts(options.train_file or ())
    return files


class DistillationData:
    """The texts of a run.

    Attributes:
        train: the labelled examples to learn.
        scored: the validation set as `eval` and the test set as `test`, where they are given.
        documents: the text by which a large vocabulary is trimmed.
        pool: the texts for the teacher to label, in the order in which they are taken.
        markers: None if raw text suits the task. Otherwise the pool holds the labelled inputs, to make variants of, and
            these are the words that must stay as they are.
        unmarked: raw texts in which to mark entities, if the task has markers.
        hints: how the student is to read its input: as its teacher does, and in pairs if it learns from pairs.
    """

    pool: list[Example]

    def __init__(self, options: DistillOptions, teacher: Labeller, files: Files, done: Values) -> None:
        """`done` is the run's progress. Its first budget limits how much text is read."""
        self.counts, self.unmarked = ReadCounts(), list[Example]()
        self.markers: set[str] | None = None
        self.parts, self.hints = files["unlabelled_file"], teacher.hints
        self.labelled_parts = {split: files[option] for split, option in _SPLITS.items()}
        self._read_labelled(options, teacher)
        self.has_only_labelled_texts = not self.parts
        if self.parts:
            self._read_unlabelled(options, teacher, done)
        else:
            self.pool = [Example(each.where, each.text, each.pair, "") for each in self.train]
            self.documents = list(map(text_of, self.train))
        pair_column = options.text_pair_column or self.counts.roles.get("pair") or self.hints.columns.get("pair")
        takes_pairs = not teacher.embeds and bool(pair_column or any(each.pair is not None for each in self.pool))
        if takes_pairs:
            self.hints = replace(self.hints, columns={"pair": pair_column or "text_pair", **self.hints.columns})
        markers = set() if teacher.task.is_tagger else markers_of(self.train, self.pool[:_SAMPLED_PIECES])
        if self.has_only_labelled_texts:
            self.pool, self.markers = shuffled(self.pool), set()
        elif markers or (takes_pairs and all(each.pair is None for each in self.pool)):
            if not self.train:
                raise UsageError(
                    f"the teacher takes pairs, and {names_of(self.parts)} has no column {pair_column!r}; "
                    "name the second text with --text_pair_column, or give a --train_file of pairs"
                )
            self.unmarked = [] if takes_pairs else likest_first(self.pool, self.train)
            self.pool, self.markers = shuffled(self.train), markers
        elif self.train:  # a text that has a label needs none from the teacher
            self.pool = without(likest_first(self.pool, self.train), self.train)
        if len(self.pool) < LEAST_TEXTS:
            where = names_of(self.parts if self.markers is None else self.labelled_parts["train"])
            remedy = "; add text without labels with --unlabelled_file" if self.has_only_labelled_texts else ""
            raise UsageError(
                f"{where} gives only {len(self.pool):,} distinct texts, and {LEAST_TEXTS} are the least{remedy}"
            )

    def _read_unlabelled(self, options: DistillOptions, teacher: Labeller, done: Values) -> None:
        skipped, column = (
            self.counts.skipped,
            options.unlabelled_column or _unlabelled_options(options).text_column,
        )
        held_out = HeldOut(list(chain(*self.scored.values())))
        names = column or options.read.text_column, options.text_pair_column
        labelled = [*self.train, *chain(*self.scored.values())]
        may_take_pairs = not (teacher.embeds or teacher.task.is_tagger or (labelled and labelled[0].pair is None))
        if may_take_pairs and (pairs := read_pairs(self.parts, names, teacher.hints, skipped)):
            pieces = [each for each in pairs if not any(side in held_out for side in text_of(each).split("\n"))]
            skipped["pairs with a text of the validation or test set"] += len(pairs) - len(pieces)
            documents = [[text_of(each)] for each in pieces]
        else:
            seconds = seconds_in(done["budget"])
            most, scanned = _CHARACTERS_PER_SECOND * seconds, _SCANNED_PER_SECOND * seconds
            documents = read_sentences(self.parts, column, held_out, most, scanned, self.counts)
            lengths = [] if teacher.task.is_tagger else [len(text_of(each)) for each in self.train]
            longest_whole = 0 if teacher.task.is_tagger or teacher.embeds else max(lengths, default=_USUAL_INPUT)
            texts, where = cut_pieces(documents, lengths, longest_whole), names_of(self.parts)
            if teacher.embeds:
                texts = embedder_texts(texts, documents, teacher.prompts)
            pieces = [Example(where, x, None, "") for x in texts]
        self.pool = shuffled(pieces)
        self.documents = [*map(" ".join, documents), *(x for x in map(text_of, self.train) if x not in held_out)]

    def _read_labelled(self, options: DistillOptions, teacher: Labeller) -> None:
        parts = self.labelled_parts
        columns = options.columns
        splits = {name: read_examples(x, columns, self.counts, teacher.hints) for name, x in parts.items() if x}
        if splits:
            normalize_labels(list(splits.values()), teacher.hints, options.merge_labels, self.counts)
        for examples in splits.values():
            teacher.task.prepare_for_model(examples, teacher.names)
        train, self.scored = splits.pop("train", []), splits
        names = teacher.names
        for example in train:
            if unknown := teacher.task.with_unknown_labels([example], names, ReadCounts())[len(names) :]:
                raise UsageError(f"{example.where}: the teacher has no label {unknown[0]!r}, only {names[:100]}")
        self.train = without(train, chain(*splits.values()))
        self.counts.skipped["labelled examples also in the validation or test set"] += len(train) - len(self.train)

    def hold_out(self, most: int) -> list[Example]:
        """Take texts out of the pool, to measure the agreement on. Few are taken where that costs their labels."""
        count = min(most, len(self.pool) // (10 if self.markers is None else 30))
        taken, self.pool, given = self.pool[:count], self.pool[count:], len(self.train)
        self.train = without(self.train, taken)
        self.counts.skipped["labelled examples held out to measure the agreement"] += given - len(self.train)
        return taken
