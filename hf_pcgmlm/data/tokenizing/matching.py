"""Spelling the tokens of one vocabulary with those of another, whatever the kinds of the two tokenizers."""

from transformers import PreTrainedTokenizerBase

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
