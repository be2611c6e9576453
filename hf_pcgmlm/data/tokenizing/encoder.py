"""From documents to token ids, as the tokenizer itself would give them."""

import hashlib
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.tokenizer import Template, Tokenizer

from ..reading.documents import Document
from .vocabulary import check_ids


class TextEncoder(Tokenizer):
    """The runtime's tokenizer for any tokenizer of transformers, also one that is written in Python.

    `backend` is a private copy of its Rust tokenizer, or None. With `serial`, only the calling thread does the work.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, serial: bool = False) -> None:
        self.tokenizer, self.serial = tokenizer, serial
        is_fast = getattr(tokenizer, "is_fast", False)
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()) if is_fast else None
        roles = {role: getattr(tokenizer, f"{role}_token_id") for role in ("unk", "cls", "sep")}
        super().__init__(backend, roles, tokenizer.truncation_side == "left")

    def _template(self, texts: int) -> Template:
        if self.backend is not None:
            return super()._template(texts)
        found = self.tokenizer(*["a"] * texts, return_special_tokens_mask=True, return_token_type_ids=True)
        return Template.of(found["input_ids"], found["token_type_ids"], found["special_tokens_mask"], texts)

    def __reduce__(self) -> tuple[type, tuple[PreTrainedTokenizerBase, bool]]:
        return TextEncoder, (self.tokenizer, self.serial)  # a pickled backend forgets `encode_special_tokens`

    def digest(self) -> str:
        """A hash of everything that decides the ids."""
        tokenizer = self.tokenizer
        if self.backend is not None:
            state = self.backend.to_str()
        else:
            vocabulary = sorted(tokenizer.get_vocab().items()), tokenizer.added_tokens_decoder
            state = repr((type(tokenizer), vocabulary, tokenizer.init_kwargs))
        return hashlib.sha256((state + repr(tokenizer.special_tokens_map)).encode()).hexdigest()

    def _strip_special_tokens(self, ids: list[int]) -> list[int]:
        check_ids(np.array(ids), len(self.tokenizer), "an example of the data")
        ids = [i for i in ids if i != self.tokenizer.pad_token_id]
        ids = ids[len(self.prefix) :] if ids[: len(self.prefix)] == self.prefix else ids
        return ids[: -len(self.suffix)] if self.suffix and ids[-len(self.suffix) :] == self.suffix else ids

    def _encode_in_python(self, text: str) -> list[int]:
        """Cut through each literal special token, which then is ordinary text.

        In Python, `split_special_tokens` would also switch off added tokens, and ESM's splitting into residues.
        """
        special = "|".join(map(re.escape, self.tokenizer.all_special_tokens))
        cuts = [match.start() + 1 for match in re.finditer(special, text) if match[0]]
        parts = (text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
        tokens = [token for part in parts for token in self.tokenizer.tokenize(part)]
        return self.tokenizer.convert_tokens_to_ids(tokens)

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        if self.backend is None:
            return list(map(self._encode_in_python, texts))
        # A batch runs on the library's thread pool, whose size is fixed at first use. A batch of one stays on ours.
        batches, encode = [[text] for text in texts] if self.serial else [texts], super().encode_texts
        return [ids for batch in batches for ids in encode(batch)]

    def encode(self, documents: Sequence[Document]) -> list[list[int]]:
        """The ids of each document. One that already is a list of ids only loses its padding and special tokens."""
        encoded = iter(self.encode_texts([document for document in documents if isinstance(document, str)]))
        return [next(encoded) if isinstance(each, str) else self._strip_special_tokens(each) for each in documents]
