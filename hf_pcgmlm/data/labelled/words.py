"""Splitting a text into the words that a tagger labels, in the way that its training data was split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import regex

from ...masking.words import UNSPACED

Span = tuple[int, int]  # character offsets: the start, and one past the end

_LETTER = rf"[[\p{{L}}\p{{N}}]--[{UNSPACED}]]"
_CHARACTER = regex.compile(r"(?=\S)\X")  # with its combining accents
_WORD = regex.compile(rf"{_LETTER}[{_LETTER}\p{{M}}\p{{GCB=Extend}}\u00ad\u200d]*|(?=\S)\X", regex.V1)
_STARTS_WITH_LETTER = regex.compile(_LETTER, regex.V1)
_UNSPACED = regex.compile(f"[{UNSPACED}]")
_LONGEST_WORD = 16  # characters, in the lexicon


def _infixes(units: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each symbol between two runs of letters or digits, with its pattern: `a-a` in "x-ray" and `0.0` in "3.14"."""
    is_run = [bool(_STARTS_WITH_LETTER.match(unit)) for unit in units]
    for at in range(1, len(units) - 1):
        if is_run[at - 1] and is_run[at + 1] and not is_run[at] and not units[at][0].isalnum():
            left, right = ("0" if character.isdigit() else "a" for character in (units[at - 1][-1], units[at + 1][0]))
            yield at, left + units[at] + right


@dataclass(frozen=True)
class WordSplitter:
    """By default, a word is a run of letters and digits, one other symbol, or one character of an unspaced script.

    Attributes:
        characters: every character is a word, as a protein's residues are.
        infixes: how a symbol inside a word is split where the default does not hold, such as `{"a'a": "a 'a"}`.
        lexicon: the words of unspaced scripts, separated by spaces. The longest match wins. Models of version 0.3
            have one; a new model has none, since it would publish the names in its training data.
    """

    characters: bool = False
    infixes: dict[str, str] = field(default_factory=dict)
    lexicon: str = ""

    @classmethod
    def learn(cls, sentences: Iterable[Sequence[str]]) -> "WordSplitter":
        """The splitter that comes closest to the way in which these sentences were split."""
        outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        seen: set[str] = set()
        for words in sentences:
            seen.update(words)
            units = [(index, unit) for index, word in enumerate(words) for unit in _WORD.findall(word)]
            for at, pattern in _infixes([unit for _, unit in units]):
                before, after = (" " * (units[at][0] != units[other][0]) for other in (at - 1, at + 1))
                outcomes[pattern][pattern[0] + before + pattern[1:-1] + after + pattern[-1]] += 1
        if all(len(_CHARACTER.findall(word)) < 2 for word in seen) and any(map(_STARTS_WITH_LETTER.match, seen)):
            return cls(characters=True)
        usual = {pattern: found.most_common(1)[0][0] for pattern, found in sorted(outcomes.items())}
        return cls(False, {key: split for key, split in usual.items() if split.count(" ") < 2})

    def split_word(self, word: str) -> list[Span]:
        """Return the parts of a given word that a tagger labels: the word, or its characters in an unspaced script."""
        return self.split(word) if not self.lexicon and _UNSPACED.search(word) else [(0, len(word))]

    def settings(self) -> dict[str, object]:
        """The constructor's arguments that differ from the default, to be stored in a model's config."""
        return {name: value for name, value in asdict(self).items() if value}

    @cached_property
    def _known_words(self) -> frozenset[str]:
        return frozenset(self.lexicon.split())

    def _joined_by_infixes(self, text: str, units: list[Span]) -> Iterator[int]:
        for at, pattern in _infixes([text[start:end] for start, end in units]):
            is_unspaced = units[at - 1][1] == units[at][0] and units[at][1] == units[at + 1][0]
            if is_unspaced and (split := self.infixes.get(pattern)):
                yield from (index for index, gap in ((at, split[1]), (at + 1, split[-2])) if gap != " ")

    def _joined_by_lexicon(self, text: str, units: list[Span]) -> Iterator[int]:
        at = 0
        while at < len(units):
            candidates = range(min(at + _LONGEST_WORD, len(units)) - 1, at, -1)
            last = next((i for i in candidates if text[units[at][0] : units[i][1]] in self._known_words), at)
            yield from range(at + 1, last + 1)
            at = last + 1

    def group(self, words: Sequence[str]) -> list[list[str]]:
        """Return the given words in the groups that the lexicon makes one word of."""
        units = list(pairwise(accumulate(map(len, words), initial=0)))
        joined = set(self._joined_by_lexicon("".join(words), units))
        starts = [at for at in range(len(words)) if at not in joined]
        return [list(words[start:end]) for start, end in pairwise([*starts, len(words)])]

    def split(self, text: str) -> list[Span]:
        """Where each word of the text starts and ends."""
        units = [match.span() for match in (_CHARACTER if self.characters else _WORD).finditer(text)]
        joined: set[int] = set()  # the units that continue the word before them
        if self.infixes:
            joined.update(self._joined_by_infixes(text, units))
        if self.lexicon:
            joined.update(self._joined_by_lexicon(text, units))
        words: list[Span] = []
        for at, unit in enumerate(units):
            words.append((words.pop()[0], unit[1]) if at in joined else unit)
        return words
