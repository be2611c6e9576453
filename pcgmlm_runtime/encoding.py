"""A model's input for whole texts, for pairs of texts, and for a tagger's words."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np

from .arrays import flattened, lengths_of, offsets_of
from .chunks import Chunking, Sequences
from .errors import TextError
from .tokenizer import Template, Tokenizer
from .words import Span, WordSplitter

TRUNCATED = "ends of long texts"  # how a count of truncated texts is reported
POOLED_LENGTH = 128  # tokens. In a short chunk one sentence stands out, so a classifier learns to find it
_POOLED_OVERLAP = 0.125
GROUP_TEXTS, _GROUP_CHARACTERS = 2048, 1 << 18
_WORDS_AT_ONCE = 1 << 14  # that exist as Python strings
Item = TypeVar("Item")


class Input(NamedTuple):
    text: str
    pair: str | None = None
    words: Sequence[Span] | None = None  # for a tagger, where the text has been split already


@dataclass
class EncodedTexts(Sequences):
    truncated: int = 0  # how many of the texts lost their ends


@dataclass
class EncodedWords(Sequences):
    """A tagger's input, with the words of all its texts one after another."""

    spans: np.ndarray = field(kw_only=True)  # (words, 2): each word's start and end in its own text
    word_offsets: np.ndarray = field(kw_only=True)  # (texts + 1,): where each text's words start
    # The place in `ids` of the token that carries each word's tag, or -1 if it has none. Neighbours may share one.
    first_tokens: np.ndarray = field(kw_only=True)


def in_groups(items: Iterable[Item], characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Divide items into groups of a bounded size, each of which is encoded, and sorted into batches, at once."""
    group, size = list[Item](), 0
    for item in items:
        group.append(item)
        size += characters(item)
        if len(group) == GROUP_TEXTS or size >= _GROUP_CHARACTERS:
            yield group
            group, size = [], 0
    if group:
        yield group


def groups_of(inputs: Sequence[Input]) -> Iterator[slice]:
    """Yield where each group of `in_groups` lies."""
    for numbers in in_groups(range(len(inputs)), lambda at: len(inputs[at].text) + len(inputs[at].pair or "")):
        yield slice(numbers[0], numbers[-1] + 1)


def with_special_tokens(
    ids: np.ndarray, lengths: np.ndarray, prefix: list[int], suffix: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Put special tokens around each run of `lengths` ids. Also returns the offsets of the sequences."""
    offsets = offsets_of(lengths + len(prefix) + len(suffix))
    whole, is_text = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], bool)
    places = [offsets[:-1] + k for k in range(len(prefix))] + [offsets[1:] + k for k in range(-len(suffix), 0)]
    for place, token in zip(places, prefix + suffix, strict=True):
        whole[place], is_text[place] = token, False
    whole[is_text] = ids
    return whole, offsets


def _truncated(bodies: list[np.ndarray], room: int, keeps_end: bool) -> list[np.ndarray]:
    """Cut one text or a pair to `room` tokens. The longer of a pair is cut first, as the `tokenizers` library does."""
    sizes = [room]
    if len(bodies) == 2:
        shorter = min(*map(len, bodies), room // 2)
        sizes = [room - shorter, shorter] if len(bodies[0]) > len(bodies[1]) else [shorter, room - shorter]
    return [body[len(body) - size :] if keeps_end else body[:size] for body, size in zip(bodies, sizes, strict=True)]


def _chunking(bodies: list[np.ndarray], template: Template, max_length: int, index: int) -> Chunking:
    """Cut the longer text into chunks. Each also holds the whole of a pair's shorter text."""
    sizes = list(map(len, bodies))
    size, longer = sum(sizes) + template.size, sizes.index(max(sizes))
    if 4 * (size - sizes[longer]) > 3 * max_length:
        raise TextError(index, f"both texts are too long for {max_length} tokens; pass --truncate")
    first = sum(map(len, template.special_ids[: longer + 1])) + sum(sizes[:longer])
    length = max_length if sum(sizes[1:]) else min(max_length, POOLED_LENGTH)
    return Chunking.of(size, first, first + sizes[longer], length, _POOLED_OVERLAP)


def _join_one_by_one(
    inputs: Sequence[Input], bodies: list[np.ndarray], tokenizer: Tokenizer, max_length: int, truncate: bool
) -> EncodedTexts:
    """Join each input's one or two `bodies` with their special tokens, and cut those that are too long."""
    runs, types, lengths, chunkings, truncated, remaining = [], [], [], {}, 0, iter(bodies)
    for index, each in enumerate(inputs):
        template = tokenizer.pair if each.pair else tokenizer.single
        own = [next(remaining) for _ in template.text_types]
        if sum(map(len, own)) + template.size > max_length:
            if truncate:
                own = _truncated(own, max_length - template.size, tokenizer.truncates_left)
                truncated += 1
            else:
                chunkings[index] = _chunking(own, template, max_length, index)
        runs.append(np.array(template.special_ids[0], np.int32))
        types.append(np.array(template.special_types[0], np.int8))
        for number, body in enumerate(own):
            runs += [body, np.array(template.special_ids[number + 1], np.int32)]
            types.append(np.full(len(body), template.text_types[number], np.int8))
            types.append(np.array(template.special_types[number + 1], np.int8))
        lengths.append(sum(map(len, own)) + template.size)
    return EncodedTexts(
        np.concatenate(runs), offsets_of(np.array(lengths)), np.concatenate(types), chunkings, truncated
    )


def encode_texts(inputs: Sequence[Input], tokenizer: Tokenizer, max_length: int, truncate: bool) -> EncodedTexts:
    """Encode texts or pairs for a classifier. A long one is read in chunks, unless it is to be truncated."""
    texts = [text for each in inputs for text in ((each.text, each.pair) if each.pair else (each.text,))]
    if truncate:
        texts = [tokenizer.beginning(text, 2 * max_length) for text in texts]
    (ids, lengths), template = tokenizer.encode_long_texts(texts), tokenizer.single
    has_types = any(template.text_types) or any(map(any, template.special_types))
    if len(texts) == len(inputs) and lengths.max(initial=0) + template.size <= max_length and not has_types:
        return EncodedTexts(*with_special_tokens(ids, lengths, *template.special_ids))
    return _join_one_by_one(inputs, np.split(ids, lengths.cumsum()[:-1]), tokenizer, max_length, truncate)


def _find_words(
    inputs: Sequence[Input], joined: str, starts: np.ndarray, splitter: WordSplitter
) -> tuple[np.ndarray, np.ndarray]:
    """Return the spans of all words in the joined text, and where each text's words start among them."""
    if all(each.words is None for each in inputs):
        spans = splitter.spans(joined)
        return spans, np.searchsorted(spans[:, 0], starts)
    own = [splitter.spans(each.text) if each.words is None else np.array(each.words, np.int32) for each in inputs]
    moved = [each.reshape(-1, 2) + start for each, start in zip(own, starts[:-1].astype(np.int32), strict=True)]
    return np.concatenate(moved), offsets_of(lengths_of(moved))


def _tokens_of_words(joined: str, spans: np.ndarray, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Encode each word by itself. Returns all ids, and each word's number of them."""
    ids, sizes = [], []
    for first in range(0, len(spans) or 1, _WORDS_AT_ONCE):
        encoded = tokenizer.encode_words([joined[a:b] for a, b in spans[first : first + _WORDS_AT_ONCE].tolist()])
        ids.append(flattened(encoded))
        sizes.append(lengths_of(encoded))
    return np.concatenate(ids), np.concatenate(sizes)


def _first_overlapping(words: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return for each word's span the number of the first token whose span overlaps it, or -1."""
    filled = np.flatnonzero(tokens[:, 0] < tokens[:, 1])
    if not len(filled):
        return np.full(len(words), -1)
    found = np.searchsorted(np.maximum.accumulate(tokens[filled, 1]), words[:, 0], "right")
    numbers = filled[np.minimum(found, len(filled) - 1)]
    overlaps = (found < len(filled)) & (tokens[numbers, 0] < words[:, 1]) & (words[:, 0] < words[:, 1])
    return np.where(overlaps, numbers, -1)


def encode_words(
    inputs: Sequence[Input], tokenizer: Tokenizer, splitter: WordSplitter, max_length: int, words_alone: bool
) -> EncodedWords:
    """Encode texts for a tagger: each word by itself if `words_alone`, and else each text as a whole."""
    texts = [each.text for each in inputs]
    joined, text_starts = "\n".join(texts), offsets_of(lengths_of(texts) + 1)
    spans, word_offsets = _find_words(inputs, joined, text_starts, splitter)
    word_counts = word_offsets[1:] - word_offsets[:-1]
    if words_alone or tokenizer.backend is None:  # a tokenizer that is written in Python gives no offsets
        ids, sizes = _tokens_of_words(joined, spans, tokenizer)
        token_offsets = offsets_of(sizes)
        lengths, first_tokens = np.diff(token_offsets[word_offsets]), np.where(sizes > 0, token_offsets[:-1], -1)
    else:
        ids, lengths, token_spans = tokenizer.encode_with_spans(texts)
        first_tokens = _first_overlapping(spans, token_spans)

    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    ids, offsets = with_special_tokens(ids, lengths, prefix, suffix)
    specials_before = np.arange(len(inputs)) * len(prefix + suffix) + len(prefix)
    first_tokens += specials_before.repeat(word_counts) * (first_tokens >= 0)
    spans -= text_starts[:-1].astype(np.int32).repeat(word_counts)[:, None]
    chunkings = {}
    for index in np.flatnonzero(lengths + len(prefix + suffix) > max_length).tolist():
        last = len(prefix) + int(lengths[index])
        chunkings[index] = Chunking.of(last + len(suffix), len(prefix), last, max_length)
    return EncodedWords(
        ids, offsets, None, chunkings, spans=spans, word_offsets=word_offsets, first_tokens=first_tokens
    )
