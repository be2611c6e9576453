"""Splitting a text into the words that a tagger labels, in the way that its training data was split."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain

import numpy as np
import regex

Span = tuple[int, int]  # character offsets: the start, and one past the end
# Scripts written without spaces: a run of their letters is a clause, so each character is a unit by itself.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"

_LETTER = rf"[[\p{{L}}\p{{N}}]--[{UNSPACED}]]"
CHARACTER = regex.compile(r"(?=\S)\X")  # with its combining accents
UNIT = regex.compile(rf"{_LETTER}[{_LETTER}\p{{M}}\p{{GCB=Extend}}\u00ad\u200d]*|(?=\S)\X", regex.V1)
STARTS_WITH_LETTER = regex.compile(_LETTER, regex.V1)
_HAS_UNSPACED = regex.compile(f"[{UNSPACED}]")
_LONGEST_WORD = 16  # characters, in the lexicon


def infix_pattern(left: str, symbol: str, right: str) -> str | None:
    """Return the pattern of a symbol between two runs of letters or digits: `a-a` in "x-ray" and `0.0` in "3.14"."""
    is_symbol = not (symbol[0].isalnum() or STARTS_WITH_LETTER.match(symbol))
    if not (is_symbol and STARTS_WITH_LETTER.match(left) and STARTS_WITH_LETTER.match(right)):
        return None
    return ("0" if left[-1].isdigit() else "a") + symbol + ("0" if right[0].isdigit() else "a")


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

    def settings(self) -> dict[str, object]:
        """The constructor's arguments that differ from the default, to be stored in a model's config."""
        return {name: value for name, value in asdict(self).items() if value}

    def spans(self, text: str) -> np.ndarray:
        """Return where each word of the text starts and ends, as (words, 2). No word runs over a line's end."""
        matches = (CHARACTER if self.characters else UNIT).finditer(text)
        units = np.fromiter(chain.from_iterable(match.span() for match in matches), np.int32).reshape(-1, 2)
        starts_word = np.ones(len(units) + 1, bool)
        if self.infixes:
            self._join_infixes(text, units, starts_word)
        if self.lexicon:
            self._join_known_words(text, units.tolist(), starts_word)
        return units if starts_word.all() else np.stack([units[starts_word[:-1], 0], units[starts_word[1:], 1]], 1)

    def split(self, text: str) -> list[Span]:
        return [(start, end) for start, end in self.spans(text).tolist()]

    def split_word(self, word: str) -> list[Span]:
        """Return the parts of a given word that a tagger labels: the word, or its characters in an unspaced script."""
        return self.split(word) if not self.lexicon and _HAS_UNSPACED.search(word) else [(0, len(word))]

    def known_word_starts(self, text: str, spans: np.ndarray) -> np.ndarray:
        """Return a flag for each of these smaller words: False where the lexicon joins it to the one before."""
        starts_word = np.ones(len(spans), bool)
        self._join_known_words(text, spans.tolist(), starts_word)
        return starts_word

    @cached_property
    def _known_words(self) -> frozenset[str]:
        return frozenset(self.lexicon.split())

    @cached_property
    def _symbols(self) -> frozenset[str]:
        return frozenset(pattern[1:-1] for pattern in self.infixes)

    def _join_infixes(self, text: str, units: np.ndarray, starts_word: np.ndarray) -> None:
        touches_next = units[:-1, 1] == units[1:, 0]
        between = np.flatnonzero(touches_next[:-1] & touches_next[1:]) + 1
        bounds = units[between - 1, 0], units[between, 0], units[between, 1], units[between + 1, 1]
        for at, left, start, end, right in zip(*(each.data for each in (between, *bounds)), strict=True):
            if (symbol := text[start:end]) in self._symbols:
                pattern = infix_pattern(text[left:start], symbol, text[end:right])
                if split := self.infixes.get(pattern or ""):
                    starts_word[at], starts_word[at + 1] = split[1] == " ", split[-2] == " "

    def _join_known_words(self, text: str, units: Sequence[Sequence[int]], starts_word: np.ndarray) -> None:
        at = 0
        while at < len(units):
            candidates = range(min(at + _LONGEST_WORD, len(units)) - 1, at, -1)
            last = next((i for i in candidates if text[units[at][0] : units[i][1]] in self._known_words), at)
            starts_word[at + 1 : last + 1] = False
            at = last + 1
