"""Adding a domain's words to a tokenizer, each as one token."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypedDict

import regex
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from .encoder import TextEncoder

_WORD = regex.compile(r"(?<!\w)\p{L}[\p{L}\p{M}\p{N}]{2,}(?!\w)")


class AddedWords(TypedDict):
    """What became of each word that was asked for."""

    added: int
    known: int  # these already were one token
    skipped: dict[str, int]  # by reason


def pieces_of(tokenizer: PreTrainedTokenizerBase, words: Sequence[str]) -> list[list[int]]:
    """The ids of each word where it follows a space."""
    return TextEncoder(tokenizer).encode([f" {word.strip()}" for word in words])


def _normalizer(tokenizer: PreTrainedTokenizerBase) -> Callable[[str], str]:
    if not tokenizer.is_fast:
        return str.lower if getattr(tokenizer, "do_lower_case", False) else str
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer.normalize_str if normalizer else str


def saving_most(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], count: int) -> list[str]:
    """The `count` words that would save the most tokens in these documents."""
    seen = Counter(word for text in map(_normalizer(tokenizer), texts) for word in _WORD.findall(text))
    words = [word for word, times in seen.items() if times > 1]
    saved = {word: seen[word] * (len(ids) - 1) for word, ids in zip(words, pieces_of(tokenizer, words), strict=True)}
    return sorted((word for word in words if saved[word] > 0), key=lambda word: (-saved[word], word))[:count]


def _extended(tokenizer: PreTrainedTokenizerBase, words: Sequence[str], **matching: bool) -> PreTrainedTokenizerBase:
    extended = copy.deepcopy(tokenizer)
    extended.add_tokens([AddedToken(word, normalized=True, **matching) for word in words])
    return extended


def _matching_rule(tokenizer: PreTrainedTokenizerBase) -> dict[str, bool]:
    """The settings of `AddedToken` with which a word is one token, and the words around it are split as before."""
    encode = TextEncoder(tokenizer).encode
    if not tokenizer.is_fast and encode(["AG"]) == encode(["A G"]) != [[tokenizer.unk_token_id]]:
        return {"single_word": False}  # a protein has no words, so a motif must match anywhere in it
    word, left, right = "qzxjq", "one", "two three"
    inside = f"a{word}a"
    includes_space = encode([" a"]) != encode(["a"])  # as byte-level tokens do
    for lstrip in (includes_space, not includes_space):
        rule = {"single_word": True, "lstrip": lstrip}
        extended = _extended(tokenizer, [word], **rule)
        before, after, unchanged = encode([left, f" {right}", inside])
        expected = [[*before, extended.convert_tokens_to_ids(word), *after], unchanged]
        if TextEncoder(extended).encode([f"{left} {word} {right}", inside]) == expected:
            return rule
    raise UsageError(f"add_tokens would change how a {type(tokenizer).__name__} splits other words; drop it")


def add_whole_words(
    tokenizer: PreTrainedTokenizerBase, words: Sequence[str]
) -> tuple[PreTrainedTokenizerBase, AddedWords]:
    """Copy a tokenizer, so that each of the words is one token where it stands alone. Other words are split as before.

    Words that the tokenizer's normalizer makes equal, such as "Asthma" and "asthma" in an uncased one, get one id.
    """
    normalize, vocabulary = _normalizer(tokenizer), tokenizer.get_vocab()
    seen, new, known, skipped = set(), [], 0, Counter[str]()
    for word, ids in zip(words, pieces_of(tokenizer, words), strict=True):
        normal = normalize(word)
        content = normal if normalize(normal) == normal else word  # the tokenizer normalizes an added token again
        if not ids or not normal.strip():
            skipped["without any token"] += 1
        elif normal in seen:
            skipped["repeated"] += 1
        elif len(ids) == 1 and ids != [tokenizer.unk_token_id]:
            known += 1
        elif content in vocabulary:  # it would take that token's id, and with it another meaning
            skipped["spelled like another token"] += 1
        else:
            new.append(content)
        seen.add(normal)
    extended = _extended(tokenizer, new, **_matching_rule(tokenizer)) if new else copy.deepcopy(tokenizer)
    return extended, AddedWords(added=len(new), known=known, skipped=dict(skipped))
