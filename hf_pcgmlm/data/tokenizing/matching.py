"""Relating two vocabularies: spelling one's tokens with the other's, and adding a domain's words to one."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypedDict

import regex
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from ...errors import UsageError
from .encoder import TextEncoder
from .vocabulary import special_ids

_ROLES = {  # each special token, and those of another tokenizer that may stand for it
    "bos": ("bos", "cls"),
    "eos": ("eos", "sep"),
    "cls": ("cls", "bos"),
    "sep": ("sep", "eos"),
    "unk": ("unk",),
    "pad": ("pad",),
    "mask": ("mask",),
}
_PART_OF_A_CHARACTER = "\ufffd"  # what some bytes of a character decode to


def role_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int | None]:
    """The id that plays each role, such as "cls". BERT's [CLS] also is its "bos", and RoBERTa's <s> its "cls"."""
    found = {role: [getattr(tokenizer, f"{name}_token_id") for name in names] for role, names in _ROLES.items()}
    return {role: next((i for i in ids if i is not None), None) for role, ids in found.items()}


def ignores_case(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.tokenize("The A") == tokenizer.tokenize("the a")


def _spellings(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Each token as it reads in a text: with a space before it if it begins a word. A special token is empty."""
    tokens, special = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))), set(special_ids(tokenizer))
    as_text, anchor = tokenizer.convert_tokens_to_string, "a"  # at the start of a text, a decoder drops the space
    return ["" if i in special or not token else as_text([anchor, token])[1:] for i, token in enumerate(tokens)]


def _longest_matches(text: str, ids: dict[str, int]) -> list[int]:
    """Spell the rest of a word with the longest pieces that continue a word, or else with those that begin one."""
    pieces = []
    while text:
        forms = ((end, form + text[:end]) for end in range(len(text), 0, -1) for form in ("", " "))
        end, piece = next(((end, ids[form]) for end, form in forms if form in ids), (1, None))
        pieces += [] if piece is None else [piece]
        text = text[end:]
    return pieces


def old_pieces(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> list[list[int]]:
    """For each id of `new`, the ids of `old` that spell its token: one for a shared token, and none if it cannot."""
    old_vocabulary, new_tokens = old.get_vocab(), new.convert_ids_to_tokens(list(range(len(new))))
    if all(token in old_vocabulary for token in new_tokens):  # as after trimming
        return [[old_vocabulary[token]] for token in new_tokens]
    old_spellings, spellings = _spellings(old), _spellings(new)
    ids = {text: i for i, text in reversed(list(enumerate(old_spellings))) if _PART_OF_A_CHARACTER not in text}
    lowers = ignores_case(old)
    special, old_roles = set(special_ids(old)), role_ids(old)
    by_role = {i: old_id for role, i in role_ids(new).items() if (old_id := old_roles[role]) is not None}

    pieces = []
    for i, (token, text, encoded) in enumerate(
        zip(new_tokens, spellings, TextEncoder(old).encode(spellings), strict=True)
    ):
        same = old_vocabulary.get(token)
        if i in by_role:
            found = [by_role[i]]
        elif same is not None and old_spellings[same] == text:
            found = [same]
        elif not text or _PART_OF_A_CHARACTER in text:
            found = []
        elif text in ids:
            found = [ids[text]]
        elif text.startswith(" "):
            found = [piece for piece in encoded if piece not in special and old_spellings[piece].strip()]
        else:
            found = _longest_matches(text.lower() if lowers else text, ids)
        pieces.append(found)
    return pieces


def is_unrelated(old: PreTrainedTokenizerBase, new: PreTrainedTokenizerBase) -> bool:
    """Do most ids stand for other tokens? A tokenizer in which only some were renamed is still the model's own."""
    shared = old.get_vocab().items() & new.get_vocab().items()
    return 2 * len(shared) <= min(len(old), len(new))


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
