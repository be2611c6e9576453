"""Packing documents into sequences of token ids, with no token dropped."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NotRequired, TypedDict

import numpy as np
from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.encoding import with_special_tokens

from ...errors import UsageError
from ...model.layout import best_fit
from ...readers.documents import Document
from ..tokenizing.encoder import TextEncoder

PASSAGE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 19
_FITTED_AT_ONCE = 4096  # documents that are fitted into sequences together


class PackedSequence(TypedDict):
    input_ids: np.ndarray
    mask_key: int  # the sequence's number, so that equal sequences get different masks
    seq_lengths: NotRequired[list[int]]


def passages(documents: Iterable[Document], max_chars: int = PASSAGE_CHARS) -> Iterator[Document]:
    """Cut long documents at whitespace. That bounds the tokenizer's memory, and lets part of a book be held out."""
    for document in documents:
        start = 0
        while isinstance(document, str) and len(document) - start > max_chars:
            end = start + max_chars
            cut = next((at for space in " \n" if (at := document.rfind(space, start + 1, end)) > 0), end)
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


@dataclass
class Block:
    """Sequences with their special tokens, concatenated."""

    ids: np.ndarray  # int32
    offsets: np.ndarray  # one more than there are sequences
    lengths: list[list[int]] | None = None  # of the documents in each sequence, if it holds several

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(np.split(self.ids, self.offsets[1:-1]))


class Packer:
    """Concatenates documents and cuts them into sequences of `length` tokens, counting what goes by.

    With `line_by_line`, each document gets sequences of its own. With `fit`, those are then packed together by best
    fit. `workers` is the number of threads that tokenize; by default, the tokenizers library uses every core.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        length: int,
        line_by_line: bool,
        fit: bool = False,
        workers: int | None = None,
    ) -> None:
        self.encoder = TextEncoder(tokenizer, serial=bool(workers))
        self.line_by_line = line_by_line or fit
        self.length, self.fit, self.threads = length, fit, workers or 2
        self.room = length - len(self.encoder.prefix) - len(self.encoder.suffix)
        if self.room < 1:
            raise UsageError(f"max_seq_length {length} leaves no room for text between the special tokens")
        self.counts = np.zeros(len(tokenizer), np.int64)  # by token id, without the added special tokens
        self.without_tokens = self.characters = self.special_tokens = self.rows = 0

    def _with_special_tokens(self, tokens: np.ndarray, sizes: list[int]) -> Block:
        """Cut runs of tokens of these sizes into sequences, and add the special tokens to each."""
        widths = [min(self.room, size - at) for size in sizes for at in range(0, size, self.room)]
        ids, offsets = with_special_tokens(tokens, np.array(widths), self.encoder.prefix, self.encoder.suffix)
        self.special_tokens += len(ids) - len(tokens)
        return Block(ids, offsets)

    def _encoded(self, documents: Iterable[Document]) -> Iterator[tuple[list[Document], list[list[int]]]]:
        """Yield batches with their ids, in order. Threads tokenize the next batches while Python reads and packs."""
        with ThreadPoolExecutor(self.threads) as pool:
            pending = []
            for batch in _batches(documents):
                pending.append((batch, pool.submit(self.encoder.encode, batch)))
                if len(pending) > self.threads:
                    done, future = pending.pop(0)
                    yield done, future.result()
            yield from ((batch, future.result()) for batch, future in pending)

    def pack(self, documents: Iterable[Document]) -> Iterator[Block]:
        for block in self._fit(documents) if self.fit else self._cut(documents):
            self.rows += len(block.offsets) - 1
            yield block

    def _fit(self, documents: Iterable[Document]) -> Iterator[Block]:
        blocks = self._cut(documents)
        for block in blocks:
            pending = list(block)
            while len(pending) < _FITTED_AT_ONCE and (more := next(blocks, None)):
                pending += more
            bins = best_fit(list(map(len, pending)), self.length)
            lengths = [[len(pending[i]) for i in indices] for indices in bins]
            ids = np.concatenate([pending[i] for indices in bins for i in indices])
            yield Block(ids, np.cumsum([0, *map(sum, lengths)]), lengths)

    def _cut(self, documents: Iterable[Document]) -> Iterator[Block]:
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
                tokens, tail = np.split(tokens, sizes)
            if len(tokens):
                yield self._with_special_tokens(tokens, sizes)
        if len(tail):
            yield self._with_special_tokens(tail, [len(tail)])


def numbered_examples(packer: Packer, documents: Iterable[Document]) -> Iterator[PackedSequence]:
    """The packed documents, as examples for a collator."""
    sequences = ((block, at, ids) for block in packer.pack(documents) for at, ids in enumerate(block))
    for number, (block, at, ids) in enumerate(sequences):
        example = PackedSequence(input_ids=ids.copy(), mask_key=number)
        yield {**example, "seq_lengths": block.lengths[at]} if block.lengths else example
