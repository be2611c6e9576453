"""From documents to token ids, as the tokenizer itself would give them."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from tokenizers import Tokenizer
from transformers import BatchEncoding, PreTrainedTokenizerBase

from ..reading.documents import Document
from .vocabulary import check_ids


class TextEncoder:
    """Encodes without special tokens or truncation. A literal `[SEP]` in a document is read as ordinary text.

    `prefix` and `suffix` are the special ids that the tokenizer puts around a sequence. `backend` is a private copy of
    its Rust tokenizer, or None if it is written in Python. With `serial`, only the calling thread does the work.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, serial: bool = False) -> None:
        self.tokenizer, self.serial = tokenizer, serial
        self.backend = None
        if getattr(tokenizer, "is_fast", False):
            self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            self.backend.no_truncation()
            self.backend.no_padding()
            self.backend.encode_special_tokens = True
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, flags = probe["input_ids"], probe["special_tokens_mask"]
        start = flags.index(0) if 0 in flags else len(ids) // 2
        self.prefix = ids[:start]
        self.suffix = [i for i, is_special in zip(ids[start:], flags[start:], strict=True) if is_special]
        if not self.prefix + self.suffix and None not in (tokenizer.cls_token_id, tokenizer.sep_token_id):
            self.prefix, self.suffix = [tokenizer.cls_token_id], [tokenizer.sep_token_id]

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

    def _encode_texts(self, texts: list[str]) -> Iterator[list[int]]:
        if self.backend is None:
            return map(self._encode_in_python, texts)
        # A batch runs on the library's thread pool, whose size is fixed at first use. A batch of one stays on ours.
        batches = [[text] for text in texts] if self.serial else [texts]
        encode = self.backend.encode_batch_fast
        return (encoding.ids for batch in batches for encoding in encode(batch, add_special_tokens=False))

    def model_inputs(self, text: str, pair: str | None = None, truncate_to: int | None = None) -> BatchEncoding:
        """What the tokenizer gives for one text or a pair, special tokens and token types included."""
        options = {"truncation": truncate_to is not None, "max_length": truncate_to, "verbose": False}
        if self.backend is not None:
            return self.tokenizer(text, pair, split_special_tokens=True, **options)
        pair_ids = self._encode_in_python(pair) if pair else None
        return self.tokenizer.prepare_for_model(self._encode_in_python(text), pair_ids, **options)

    def encode(self, documents: Sequence[Document]) -> list[list[int]]:
        """The ids of each document. One that already is a list of ids only loses its padding and special tokens."""
        encoded = self._encode_texts([document for document in documents if isinstance(document, str)])
        return [next(encoded) if isinstance(each, str) else self._strip_special_tokens(each) for each in documents]
