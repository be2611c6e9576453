"""Documents to framed rows of token ids, with no token dropped."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from ...errors import UsageError
from ...utils.bin_packing import best_fit
from ..collators.flattening import LENGTHS
from ..reading.documents import Document
from ..tokenizing.vocabulary import check_ids

PASSAGE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 19
_WAITING_TEXTS = 4096  # that are fitted into rows together


def passages(documents: Iterable[Document], most: int = PASSAGE_CHARS) -> Iterator[Document]:
    """Long texts cut before a blank, which bounds the tokenizer's memory and lets part of a book be held out."""
    for document in documents:
        start = 0
        while isinstance(document, str) and len(document) - start > most:
            end = start + most
            cut = next((at for blank in " \n" if (at := document.rfind(blank, start + 1, end)) > 0), end)
            yield document[start:cut]
            start = cut
        yield document[start:] if start else document


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document) + 64) >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class TextEncoder:
    """Text to ids without framing or truncation. `[SEP]` in a user's text is read as text."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.backend = None
        if getattr(tokenizer, "is_fast", False):
            self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
            self.backend.no_truncation()
            self.backend.no_padding()
            self.backend.encode_special_tokens = True
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, flags = probe["input_ids"], probe["special_tokens_mask"]
        lead = flags.index(0) if 0 in flags else len(ids) // 2
        self.prefix, self.suffix = ids[:lead], [i for i, flag in zip(ids[lead:], flags[lead:], strict=True) if flag]
        if not self.prefix + self.suffix and None not in (tokenizer.cls_token_id, tokenizer.sep_token_id):
            self.prefix, self.suffix = [tokenizer.cls_token_id], [tokenizer.sep_token_id]

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return TextEncoder, (self.tokenizer,)  # a pickled backend forgets `encode_special_tokens`

    def _unframed(self, ids: list[int]) -> list[int]:
        check_ids(np.array(ids), len(self.tokenizer), "a row of the data")
        ids = [i for i in ids if i != self.tokenizer.pad_token_id]
        ids = ids[len(self.prefix) :] if ids[: len(self.prefix)] == self.prefix else ids
        return ids[: -len(self.suffix)] if self.suffix and ids[-len(self.suffix) :] == self.suffix else ids

    def encode(self, documents: Sequence[Document]) -> list[list[int]]:
        texts = [document for document in documents if isinstance(document, str)]
        if self.backend is not None:
            encoded = (encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False))
        else:
            encoded = (
                self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts
            )
        return [next(encoded) if isinstance(document, str) else self._unframed(document) for document in documents]


@dataclass
class Rows:
    """Framed rows end to end."""

    ids: np.ndarray  # int32
    offsets: np.ndarray  # one more than there are rows
    lengths: list[list[int]] | None = None  # of the texts in each, where a row holds several

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(np.split(self.ids, self.offsets[1:-1]))


class Packer:
    """Cuts the stream of tokens into rows of `length`, or each document into rows of its own if `line_by_line`.

    With `fit`, those rows of single documents are then fitted together into rows that are nearly full.
    """

    def __init__(self, tokenizer: Any, length: int, line_by_line: bool, fit: bool = False) -> None:
        self.encoder, self.line_by_line, self.length, self.fit = (
            TextEncoder(tokenizer),
            line_by_line or fit,
            length,
            fit,
        )
        self.room = length - len(self.encoder.prefix) - len(self.encoder.suffix)
        if self.room < 1:
            raise UsageError(f"max_seq_length {length} leaves no room for text between the framing tokens")
        self.counts = np.zeros(len(tokenizer), np.int64)  # of the text's tokens, without the framing
        self.without_tokens = self.characters = self.framing = self.rows = 0

    def _frame(self, tokens: np.ndarray, sizes: list[int]) -> Rows:
        """Split runs of tokens of these sizes into framed rows."""
        prefix, suffix = self.encoder.prefix, self.encoder.suffix
        widths = [min(self.room, size - at) for size in sizes for at in range(0, size, self.room)]
        offsets = np.cumsum([0, *(width + len(prefix) + len(suffix) for width in widths)])
        ids, is_text = np.empty(offsets[-1], np.int32), np.ones(offsets[-1], bool)
        places = [offsets[:-1] + k for k in range(len(prefix))] + [offsets[1:] + k for k in range(-len(suffix), 0)]
        for place, token in zip(places, prefix + suffix, strict=True):
            ids[place], is_text[place] = token, False
        ids[is_text] = tokens
        self.framing += len(ids) - len(tokens)
        return Rows(ids, offsets)

    def _encoded(self, documents: Iterable[Document]) -> Iterator[tuple[list[Document], list[list[int]]]]:
        """The tokenizer works on the next batch while Python reads and packs."""
        with ThreadPoolExecutor(2) as pool:
            pending = []
            for batch in _batches(documents):
                pending.append((batch, pool.submit(self.encoder.encode, batch)))
                if len(pending) > 2:
                    done, future = pending.pop(0)
                    yield done, future.result()
            yield from ((batch, future.result()) for batch, future in pending)

    def _fitted(self, texts: list[np.ndarray]) -> Rows:
        rows = best_fit(list(map(len, texts)), self.length)
        lengths = [[len(texts[i]) for i in row] for row in rows]
        return Rows(
            np.concatenate([texts[i] for row in rows for i in row]), np.cumsum([0, *map(sum, lengths)]), lengths
        )

    def pack(self, documents: Iterable[Document]) -> Iterator[Rows]:
        for rows in self._fit(documents) if self.fit else self._cut(documents):
            self.rows += len(rows.offsets) - 1
            yield rows

    def _fit(self, documents: Iterable[Document]) -> Iterator[Rows]:
        waiting: list[np.ndarray] = []
        for rows in self._cut(documents):
            waiting += rows
            if len(waiting) >= _WAITING_TEXTS:
                yield self._fitted(waiting)
                waiting = []
        if waiting:
            yield self._fitted(waiting)

    def _cut(self, documents: Iterable[Document]) -> Iterator[Rows]:
        tail = np.empty(0, np.int32)
        for batch, encoded in self._encoded(documents):
            sizes = [len(ids) for ids in encoded]
            tokens = np.fromiter(chain.from_iterable(encoded), np.int32, sum(sizes))
            self.counts += np.bincount(tokens, minlength=len(self.counts))
            self.without_tokens += sizes.count(0)
            self.characters += sum(len(document) for document in batch if isinstance(document, str))
            if not self.line_by_line and all(isinstance(document, str) for document in batch):
                tokens = np.concatenate([tail, tokens])
                sizes = [len(tokens) // self.room * self.room]
                tokens, tail = tokens[: sizes[0]], tokens[sizes[0] :]
            if len(tokens):
                yield self._frame(tokens, sizes)
        if len(tail):
            yield self._frame(tail, [len(tail)])


def numbered_examples(packer: Packer, documents: Iterable[Document]) -> Iterator[dict[str, Any]]:
    """Examples for a collator. A row's number is its `mask_key`, so that equal rows get different masks."""
    rows = (
        {"input_ids": row.copy(), **({LENGTHS: block.lengths[at]} if block.lengths else {})}
        for block in packer.pack(documents)
        for at, row in enumerate(block)
    )
    return ({**row, "mask_key": number} for number, row in enumerate(rows))
