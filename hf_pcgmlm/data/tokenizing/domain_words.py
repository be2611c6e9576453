"""Adding a domain's words to a tokenizer, each as one token."""

import copy
from collections import Counter
from collections.abc import Sequence

import regex
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from .encoder import TextEncoder

_WORD = regex.compile(r"(?<!\w)\p{L}[\p{L}\p{M}\p{N}]{2,}(?!\w)")


def pieces_of(tokenizer: PreTrainedTokenizerBase, words: Sequence[str]) -> list[list[int]]:
    return TextEncoder(tokenizer).encode([f" {word.strip()}" for word in words])


def saving_most(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str], count: int) -> list[str]:
    """The words that would save the most tokens in these texts."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    normal = map(normalizer.normalize_str, texts) if normalizer else texts
    seen = Counter(word for text in normal for word in _WORD.findall(text))
    words = [word for word, times in seen.items() if times > 1]
    saved = {word: seen[word] * (len(ids) - 1) for word, ids in zip(words, pieces_of(tokenizer, words), strict=True)}
    return sorted((word for word in words if saved[word] > 0), key=lambda word: (-saved[word], word))[:count]


def with_words(tokenizer: PreTrainedTokenizerBase, words: Sequence[str]) -> PreTrainedTokenizerBase:
    """A copy in which each of the words is one token where it stands alone, and every other is split as before."""
    extended, encoder = copy.deepcopy(tokenizer), TextEncoder(tokenizer)
    known = tokenizer.get_vocab()
    # A word that is spelt like a piece would take that piece's id, and with it a meaning of its own.
    new = [w for w, ids in zip(words, pieces_of(tokenizer, words), strict=True) if len(ids) > 1 and w not in known]
    lstrip = encoder.encode([" a"]) != encoder.encode(["a"])  # byte-level tokens include the space before them
    extended.add_tokens([AddedToken(word, single_word=True, lstrip=lstrip, normalized=True) for word in new])
    for word in new[:1]:
        probe = f"one {word}, two three"
        found, before = TextEncoder(extended).encode([probe])[0], encoder.encode([probe])[0]
        start, size = len(encoder.encode(["one"])[0]), len(pieces_of(tokenizer, [word])[0])
        if found[:start] + found[start + 1 :] != before[:start] + before[start + size :]:
            raise UsageError(f"add_tokens would change how a {type(tokenizer).__name__} splits other words; drop it")
    return extended
