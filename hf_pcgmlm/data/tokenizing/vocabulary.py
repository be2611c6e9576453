"""What masking needs to know of a tokenizer: its special ids, and where its words begin."""

import json
import re
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np
import regex
from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.words import UNSPACED

from ...errors import UsageError
from ...masking.words import Spelling

# A setting of the tokenizers that we train. With "tokens", every token is a word by itself. With "letters", so is
# every piece of a script that is written without spaces.
WORD_RULE = "pcgmlm_words"
_UNSPACED_PIECE = regex.compile(rf"##(?!\p{{M}})[{UNSPACED}]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SENTINEL = re.compile(r"<extra_id_(\d+)>")


def special_ids(tok: PreTrainedTokenizerBase) -> list[int]:
    """List the ids that are never selected for masking.

    Args:
        tok: a transformers tokenizer.

    Returns:
        Every special id in ascending order, including `[UNK]`, `[MASK]` and added special tokens.

    Examples:
        >>> special_ids(AutoTokenizer.from_pretrained("google-bert/bert-base-uncased"))
        [0, 100, 101, 102, 103]
    """
    added = {i for i, token in tok.added_tokens_decoder.items() if token.special}
    return sorted(added.union(i for i in tok.all_special_ids if i is not None))


def spellings(tok: PreTrainedTokenizerBase, start: int = 0) -> list[str]:
    """Return the text of each token from this id on, as it would be written by itself."""
    return [tok.decode([i]).removeprefix("##") for i in range(start, len(tok))]


def check_ids(ids: np.ndarray, vocab: int, where: str = "input_ids") -> None:
    if ids.size and not (ids.min() >= 0 and ids.max() < vocab):
        bad = ids.min() if ids.min() < 0 else ids.max()
        raise UsageError(
            f"{where} holds the id {bad}, but the tokenizer has {vocab} tokens (ids 0 to {vocab - 1}); "
            "use the tokenizer that made these ids"
        )


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE writes printable bytes as themselves, and the others as U+0100 onwards."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    return {0x100 + i: byte for i, byte in enumerate(sorted(set(range(256)) - printable))}


def _after(table: np.ndarray, ids: np.ndarray) -> np.ndarray:
    continues = np.zeros(ids.shape, bool)
    continues[:, 1:] = table[ids[:, :-1]]
    return continues


class Vocabulary:
    """Lookup tables by token id, built once for a tokenizer."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.size = len(tokenizer)
        self.is_special = np.zeros(self.size, bool)
        self.is_special[special_ids(tokenizer)] = True
        self.regular = np.flatnonzero(~self.is_special)
        self.pad_id, self.mask_id, self.eos_id = tokenizer.pad_token_id, tokenizer.mask_token_id, tokenizer.eos_token_id
        boundary_ids = self.eos_id, tokenizer.bos_token_id, tokenizer.sep_token_id, tokenizer.cls_token_id
        self.pad_type_id = tokenizer.pad_token_type_id
        self.pad_is_only_padding = self.pad_id is not None and self.pad_id not in boundary_ids

    @cached_property
    def sentinels(self) -> np.ndarray:
        """The ids of `<extra_id_0>`, `<extra_id_1>`, ..."""
        found = ((_SENTINEL.fullmatch(token), i) for token, i in self.tokenizer.get_vocab().items())
        return np.array([i for _, i in sorted((int(match[1]), i) for match, i in found if match)], np.int64)

    @cached_property
    def is_sentinel(self) -> np.ndarray:
        return np.isin(np.arange(self.size), self.sentinels)

    @cached_property
    def continues_word(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function from (B, T) ids to flags: does this token belong to the word before it?"""
        tokens = [token or "" for token in self.tokenizer.convert_ids_to_tokens(list(range(self.size)))]
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        model = getattr(backend, "model", None)
        added = self.tokenizer.added_tokens_decoder
        steps = [] if backend is None else [backend.pre_tokenizer, backend.decoder]
        step_names = json.dumps([json.loads(step.__getstate__()) for step in steps if step is not None])

        rule = getattr(self.tokenizer, "init_kwargs", {}).get(WORD_RULE)
        if rule == "tokens":
            return partial(np.take, np.zeros(self.size, bool))
        if rule == "letters":
            tokens = ["" if _UNSPACED_PIECE.match(token) else token for token in tokens]
        prefix = getattr(model, "continuing_subword_prefix", None) or ("##" if model is None else None)
        if prefix and (model is not None or any(token.startswith(prefix) for token in tokens)):
            return partial(np.take, np.array([token.startswith(prefix) and token != prefix for token in tokens]))
        if suffix := getattr(model, "end_of_word_suffix", None):
            return partial(_after, np.array([not t.endswith(suffix) and i not in added for i, t in enumerate(tokens)]))
        if '"ByteLevel"' in step_names:
            alphabet = _byte_level_alphabet()
            spelt = [token.translate(alphabet).encode("latin-1", "replace") for token in tokens]
        elif any(token.startswith("▁") for token in tokens):
            spelt = [
                bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(token)) else token.replace("▁", " ").encode()
                for token in tokens
            ]
        elif type(model).__name__ == "WordLevel":
            return partial(np.take, np.zeros(self.size, bool))
        else:
            raise UsageError(
                f"this {type(self.tokenizer).__name__} does not mark where words begin; "
                "give each example a word_ids column, or mask single tokens"
            )
        for i in added:  # an added token is a word by itself
            spelt[i] = b""
        return Spelling(spelt).continues
