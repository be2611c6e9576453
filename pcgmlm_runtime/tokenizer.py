"""From texts to token ids, with the `tokenizers` library, and the special tokens that go around them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from .arrays import flattened, lengths_of, offsets_of
from .errors import as_usage_error
from .words import WordSplitter

_PIECE_CHARACTERS = 1 << 14  # The library needs hundreds of bytes for each character, so a long text is cut up first.
_CALL_CHARACTERS = 1 << 16  # that it gets at once
_CACHED_CHARACTERS = 1 << 20  # of the words whose ids are kept
_LAST_WORD_GAP = re.compile(r".*\S(?= \S)", re.DOTALL)  # a cut there changes no token


@dataclass(frozen=True)
class Template:
    """The special tokens around one text or a pair: `[CLS] text [SEP] text [SEP]` has three runs of them."""

    special_ids: list[list[int]]  # before each text, and after the last
    special_types: list[list[int]]  # their token type ids
    text_types: list[int]

    @classmethod
    def of(cls, ids: list[int], types: list[int], is_special: list[int], texts: int) -> "Template":
        """Read it off an encoding of that many copies of one text."""
        places = [place for place, flag in enumerate(is_special) if not flag]
        size = len(places) // texts
        starts = [places[number * size] for number in range(texts)] if size else [len(ids) // 2] * texts
        gaps = list(zip([0, *(start + size for start in starts)], [*starts, len(ids)], strict=True))
        text_types = [types[start] if size else 0 for start in starts]
        return cls([ids[a:b] for a, b in gaps], [types[a:b] for a, b in gaps], text_types)

    @property
    def size(self) -> int:
        return sum(map(len, self.special_ids))


def _pieces(text: str) -> Iterator[str]:
    """Cut a long text before a space between two words. A piece without one is cut where it must be."""
    start = 0
    while len(text) - start > _PIECE_CHARACTERS:
        gap = _LAST_WORD_GAP.match(text, start, start + _PIECE_CHARACTERS)
        end = gap.end() if gap else start + _PIECE_CHARACTERS
        yield text[start:end]
        start = end
    yield text[start:]


def _calls(texts: Iterable[str]) -> Iterator[tuple[list[str], list[int]]]:
    """Yield the pieces of the texts, as many at a time as the library gets, with the number of each one's text."""
    pieces, owners, size = list[str](), list[int](), 0
    for number, text in enumerate(texts):
        for piece in _pieces(text) if len(text) > _PIECE_CHARACTERS else (text,):
            pieces.append(piece)
            owners.append(number)
            if (size := size + len(piece)) >= _CALL_CHARACTERS:
                yield pieces, owners
                pieces, owners, size = [], [], 0
    yield pieces, owners


class Tokenizer:
    """Encodes without special tokens or truncation. A literal `[SEP]` in a text is read as ordinary text.

    Args:
        backend: a tokenizer of the `tokenizers` library, which this object may change. A subclass that has none
            overrides `encode_texts` and `_template`.
        roles: the ids of the tokens `unk`, `cls` and `sep`, where the tokenizer has them.
        truncates_left: whether truncation keeps the end of a text.
    """

    def __init__(self, backend: Any, roles: dict[str, int | None], truncates_left: bool = False) -> None:
        self.backend, self.unknown_id, self.truncates_left = backend, roles["unk"], truncates_left
        if backend is not None:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = True
        self.single = self._template(1)
        self.prefix, self.suffix = self.single.special_ids  # of a sequence that is built from words or documents
        if not self.single.size and roles["cls"] is not None and roles["sep"] is not None:
            self.prefix, self.suffix = [roles["cls"]], [roles["sep"]]
        self._word_ids, self._cached_characters = dict[str, list[int]](), 0

    @classmethod
    def from_file(cls, path: Path, settings: dict[str, Any]) -> "Tokenizer":
        """Open a tokenizer.json, with the `settings` of the tokenizer_config.json beside it."""
        with as_usage_error(f"{path} cannot be read", Exception):  # `tokenizers` raises bare Exceptions
            backend = tokenizers.Tokenizer.from_file(str(path))
        tokens = {role: settings.get(f"{role}_token") for role in ("unk", "cls", "sep")}
        names = {role: token.get("content") if isinstance(token, dict) else token for role, token in tokens.items()}
        roles = {role: backend.token_to_id(name) if name else None for role, name in names.items()}
        if roles["unk"] is None and (name := getattr(backend.model, "unk_token", None)):
            roles["unk"] = backend.token_to_id(name)
        return cls(backend, roles, settings.get("truncation_side") == "left")

    def _template(self, texts: int) -> Template:
        probe = f"a {self.backend.decode([self.backend.get_vocab_size() // 2])}"  # some vocabularies lack an "a"
        found = self.backend.encode(*[probe] * texts)
        return Template.of(found.ids, found.type_ids, found.special_tokens_mask, texts)

    @cached_property
    def pair(self) -> Template:
        return self._template(2)

    @cached_property
    def default_splitter(self) -> WordSplitter:
        """A tagger's words are characters if each letter is a token and spaces are ignored, as in ESM's tokenizer."""
        joined, spaced = self.encode_texts(["MKV", "M K V"])
        return WordSplitter(characters=joined == spaced and len(set(joined)) == 3)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_long_texts(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of all texts in one array, and each text's number of them. A text may have any length."""
        ids, lengths = [], np.zeros(len(texts), np.int64)
        for pieces, owners in _calls(texts):
            encoded = self.encode_texts(pieces)
            ids.append(flattened(encoded))
            np.add.at(lengths, owners, lengths_of(encoded))
        return np.concatenate(ids), lengths

    def encode_with_spans(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Also return each token's start and end, as (tokens, 2), in the texts as joined by one character."""
        ids, spans, lengths, characters = [], [], np.zeros(len(texts), np.int64), 0
        for pieces, owners in _calls(texts):
            encodings = self.backend.encode_batch(pieces, add_special_tokens=False)
            sizes, starts = lengths_of(encodings), characters + offsets_of(lengths_of(pieces))
            ids.append(flattened([encoding.ids for encoding in encodings]))
            own = flattened([*chain.from_iterable(encoding.offsets for encoding in encodings)]).reshape(-1, 2)
            spans.append(own + (starts[:-1] + owners).astype(np.int32).repeat(sizes)[:, None])
            np.add.at(lengths, owners, sizes)
            characters = starts[-1]
        return np.concatenate(ids), lengths, np.concatenate(spans)

    def beginning(self, text: str, tokens: int) -> str:
        """Return enough of a long text to give that many tokens, so that truncation need not encode the rest."""
        if len(text) <= _PIECE_CHARACTERS or self.truncates_left:
            return text
        characters = 0
        for piece in _pieces(text):
            characters += len(piece)
            if (tokens := tokens - len(self.encode_texts([piece])[0])) < 0:
                break
        return text[:characters]

    def encode_words(self, words: Sequence[str]) -> list[list[int]]:
        """Return the ids of each word. In training and in prediction alike, a word is encoded alone, after a space."""
        if self._cached_characters > _CACHED_CHARACTERS:  # a new dict, because another thread may be reading the old
            self._word_ids, self._cached_characters = {}, 0
        known = self._word_ids
        if new := list(set(words).difference(known)):
            known.update(zip(new, self.encode_texts([word and f" {word}" for word in new]), strict=True))
            self._cached_characters += sum(map(len, new))
        return list(map(known.__getitem__, words))


def input_names_in_transformers(tokenizer: Tokenizer, settings: dict[str, Any]) -> list[str] | None:
    """Return the inputs that transformers would make for a model, or None if it might find other tokens than we do.

    Its generic class runs tokenizer.json as it is. Its other classes build a tokenizer anew from the `settings`.
    """
    kind, backend = str(settings.get("tokenizer_class")).removesuffix("Fast"), tokenizer.backend
    if kind in ("TokenizersBackend", "PreTrainedTokenizer"):
        return settings.get("model_input_names", [])
    flags = {"do_lower_case": True, "strip_accents": None, "tokenize_chinese_chars": True} | settings
    normalizer = tokenizers.normalizers.BertNormalizer(
        True, *(flags[name] for name in ("tokenize_chinese_chars", "strip_accents", "do_lower_case"))
    )
    stored = repr(backend.normalizer), repr(backend.pre_tokenizer), tokenizer.pair.text_types, tokenizer.pair.size
    is_bert = kind == "BertTokenizer" and stored == (repr(normalizer), "BertPreTokenizer()", [0, 1], 3)
    return settings.get("model_input_names", ["token_type_ids"]) if is_bert else None
