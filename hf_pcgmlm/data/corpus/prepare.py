"""Preparing a corpus: from its sources to a tokenizer and sequences in the cache, without holding it in memory."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import NotRequired, TypedDict

import datasets
import numpy as np
import pyarrow as pa
import tokenizers
from filelock import FileLock
from tqdm.auto import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ...errors import UsageError, as_usage_error
from ...options.base import ReadOptions
from ...readers.documents import Document, ReadCounts, names_of, read_documents
from ...readers.sources import Part
from ...utils.atomic import publish, writing
from ..collators.padding import LENGTHS
from ..tokenizing.encoder import Sampler, TextEncoder, loss_warnings, measure, tokenizer_warnings, unknown_share
from ..tokenizing.kinds import TokenizerSpec, train_tokenizer
from ..tokenizing.trim import share_split_differently, trim_tokenizer
from ..tokenizing.vocabulary import special_ids
from .packing import PASSAGE_CHARS, Packer, passages
from .passages import Survey, choose, interleaved_passages

SAMPLE_CHARS = 1 << 24  # how much text trains a tokenizer, and how much of a stream is prepared ahead
_CACHE_FORMAT = 2
_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "mask_key": pa.int64()})


@dataclass(frozen=True)
class CorpusSpec:
    """Everything that decides the sequences, besides the text and a given tokenizer. It is part of the cache key."""

    read: ReadOptions
    length: int
    line_by_line: bool = False
    held_out_share: float = 0.05
    streaming: bool = False
    tokenizer: TokenizerSpec | None = None  # the tokenizer to train, if none is given
    fit_documents: bool = False
    sources: tuple[int, ...] = ()  # the number of parts in each source, if sources are mixed by weight
    validation_sources: tuple[int, ...] = ()  # the same for validation files that are also scored one by one
    trim_to: int | None = None  # the most tokens to keep of a given tokenizer
    interleaves: bool = False  # whether the passages come from all over the sources, and not in their order
    prepared_characters: int | None = None  # of a stream; by default `SAMPLE_CHARS`

    @property
    def head_size(self) -> int:
        return self.prepared_characters or SAMPLE_CHARS

    def packer(self, tokenizer: PreTrainedTokenizerBase, workers: int | None = None) -> Packer:
        return Packer(tokenizer, self.length, self.line_by_line, self.fit_documents, workers)

    def passages(self, parts: Sequence[Part], tally: ReadCounts | None = None) -> Iterator[Document]:
        max_chars = max(PASSAGE_CHARS, 32 * self.length * self.fit_documents)  # a document that fits is never cut
        if self.interleaves:
            return interleaved_passages(parts, self.read.text_column, max_chars, tally or ReadCounts())
        return passages(read_documents(parts, self.read.text_column, tally or ReadCounts()), max_chars)

    def surveyed(self, parts: Sequence[Part], tally: ReadCounts | None = None) -> Iterator[Document]:
        """The passages that are prepared ahead: all of them, or the first that a stream gives."""
        size = 0
        for passage in self.passages(parts, tally):
            yield passage
            if self.streaming and (size := size + len(passage)) >= self.head_size:
                return


class CorpusSummary(TypedDict):
    """What preparation found. Token counts leave out the added special tokens, and a "row" is a sequence."""

    documents: int
    text_columns: list[str]
    skipped: dict[str, int]
    tokens: int
    train_tokens: int
    validation_tokens: int
    validation_characters: int
    train_framing: int  # the special tokens that were added to the training sequences
    train_rows: int
    rows: dict[str, int]  # by split
    source_tokens: list[int]
    validation_rows: int
    vocab_size: int
    unknown_share: float
    head_of_stream_only: bool
    stream_tokens: NotRequired[int]  # an estimate for all of a stream's training text, from the share that was prepared
    fingerprint: str
    warnings: list[str]
    lost_share: float
    marks_share: float
    learnable_tokens: int
    split_differently: NotRequired[float]  # after trimming: the share of the old tokens, in a sample of the text


def grouped(parts: Sequence[Part], sizes: Sequence[int]) -> list[Sequence[Part]]:
    """Split the parts into consecutive groups of these sizes, or into one group."""
    ends = np.cumsum([0, *(sizes or [len(parts)])])
    return [parts[start:end] for start, end in pairwise(ends)]


class Corpus:
    """A prepared corpus in the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: CorpusSummary = json.loads((folder / "summary.json").read_text())
        self.token_counts = np.load(folder / "counts.npy")
        self.held_out = np.load(folder / "held_out.npy")

    def rows(self, name: str) -> datasets.Dataset | None:
        """The sequences of `train`, of `validation`, or of one of several sources of either, such as `train-1`."""
        return datasets.Dataset.from_file(str(self.folder / f"{name}.arrow")) if self.summary["rows"][name] else None

    def trained_tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.folder / "tokenizer")


def _write_sequences(packer: Packer, documents: Iterable[Document], path: Path) -> tuple[int, bytes]:
    """Write the examples that `numbered_examples` would give to an Arrow file. Returns their number and digest."""
    count, ids, lengths = 0, hashlib.sha256(), hashlib.sha256()
    schema = _SCHEMA.append(pa.field(LENGTHS, pa.list_(pa.int32()))) if packer.fit else _SCHEMA
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for block in packer.pack(documents):
            input_ids = pa.ListArray.from_arrays(block.offsets.astype(np.int32), block.ids)
            columns = [input_ids, np.arange(count, count + len(input_ids)), block.lengths]
            writer.write_batch(pa.record_batch(columns[: len(schema)], schema=schema))
            count += len(input_ids)
            ids.update(block.ids.astype("<i4").tobytes())
            lengths.update(np.diff(block.offsets).astype("<i4").tobytes())
    return count, ids.digest() + lengths.digest()


def _progress(passages: Iterable[Document], what: str, total: int | None = None) -> Iterator[Document]:
    with tqdm(desc=what, total=total, unit=" chars", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for passage in passages:
            bar.update(len(passage))
            yield passage


def _cache_key(train: Sequence[Part], validation: Sequence[Part], tokenizer_digest: str, spec: CorpusSpec) -> str:
    key = hashlib.sha256(repr((_CACHE_FORMAT, tokenizers.__version__, asdict(spec), tokenizer_digest)).encode())
    for parts in (*grouped(train, spec.sources), validation):
        contents = spec.surveyed(parts) if spec.streaming and parts else (part.digest() for part in parts)
        for content in contents:
            key.update(repr(content).encode())
        key.update(b"|")
    return key.hexdigest()[:32]


def tokenizer_for(texts: Iterable[Document], total: int, spec: TokenizerSpec) -> PreTrainedTokenizerBase:
    """Train a tokenizer on `total` characters of text, or on an even sample if that is more than `SAMPLE_CHARS`."""
    sampler = Sampler(total, SAMPLE_CHARS)
    if not all(isinstance(text, str) for text in sampler.watch(_progress(texts, "Sampling for the tokenizer", total))):
        raise UsageError("the data holds token ids, so no tokenizer can be trained; name theirs with --tokenizer_name")
    return train_tokenizer(sampler.texts, spec)


@contextmanager
def _without_tokenizers_pool() -> Iterator[None]:
    """Keep the tokenizers library off its own thread pool, which cannot be resized once it has been used."""
    previous = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        del os.environ["TOKENIZERS_PARALLELISM"]
        os.environ.update({} if previous is None else {"TOKENIZERS_PARALLELISM": previous})


def _survey(parts: Sequence[Part], spec: CorpusSpec, tally: ReadCounts) -> tuple[Survey, float | None]:
    """Read a source once. Also returns the share of it that was read, if that is known."""
    survey = Survey.of(_progress(spec.surveyed(parts, tally), "Reading"))
    return survey, tally.share_read if survey.sizes.sum(dtype=np.int64) >= spec.head_size else 1.0


def _final_tokenizer(
    given: PreTrainedTokenizerBase | None, spec: CorpusSpec, text: Iterator[Document], total: int, folder: Path
) -> PreTrainedTokenizerBase:
    """Return the given tokenizer, or save and return one that is trained or trimmed for the text."""
    if given is None:
        assert spec.tokenizer, "give a tokenizer, or the spec of one to train"
        tokenizer = tokenizer_for(text, total, spec.tokenizer)
    elif spec.trim_to:
        tokenizer = trim_tokenizer(given, _progress(text, "Counting tokens", total), spec.trim_to)
    else:
        return given
    if tokenizer is not given:
        tokenizer.save_pretrained(folder / "tokenizer")
    return tokenizer


def _build(
    train: Sequence[Part],
    validation: Sequence[Part],
    tokenizer: PreTrainedTokenizerBase | None,
    spec: CorpusSpec,
    folder: Path,
    workers: int | None,
) -> None:
    tally, eval_tally = ReadCounts(), ReadCounts()
    sources = grouped(train, spec.sources)
    surveys, shares = zip(*(_survey(parts, spec, tally) for parts in sources), strict=True)
    survey = Survey(np.concatenate([s.hashes for s in surveys]), np.concatenate([s.sizes for s in surveys]))
    if validation:
        held_out = np.unique(Survey.of(spec.surveyed(validation, eval_tally)).hashes)
        tally.skipped["also in the validation text"] = int(np.isin(survey.hashes, held_out).sum())
    else:
        held_out = choose(survey, spec.held_out_share)
    is_held_out = np.isin(survey.hashes, held_out)
    if is_held_out.all():
        raise UsageError(f"all of {names_of(train)} is also in the validation text; give other text, or none")
    total = int(survey.sizes[~is_held_out].sum(dtype=np.int64))

    def split(for_validation: bool) -> list[Iterator[Document]]:
        """The passages of each source that go to the validation set, or those that go to the training set."""
        flags = (np.isin(each.hashes, held_out) == for_validation for each in surveys)
        return [compress(spec.surveyed(parts), keep) for parts, keep in zip(sources, flags, strict=True)]

    given, tokenizer = tokenizer, _final_tokenizer(tokenizer, spec, chain(*split(for_validation=False)), total, folder)
    sampler, sizes, digests, source_tokens = Sampler(total), {}, {}, list[int]()
    packer, eval_packer = spec.packer(tokenizer, workers), spec.packer(tokenizer, workers)
    for number, (parts, documents) in enumerate(zip(sources, split(for_validation=False), strict=True)):
        name = f"train-{number}" if spec.sources else "train"
        documents = sampler.watch(_progress(documents, "Tokenizing", total))
        sizes[name], digests[name] = _write_sequences(packer, documents, folder / f"{name}.arrow")
        source_tokens.append(int(packer.counts.sum()) - sum(source_tokens))
        if not sizes[name]:
            raise UsageError(f"{names_of(parts)} gives no token to train on with this tokenizer")
    documents = spec.surveyed(validation) if validation else chain(*split(for_validation=True))
    sizes["validation"], digests["validation"] = _write_sequences(eval_packer, documents, folder / "validation.arrow")
    for number, parts in enumerate(grouped(validation, spec.validation_sources) if spec.validation_sources else ()):
        path = folder / f"validation-{number}.arrow"
        sizes[path.stem], _ = _write_sequences(spec.packer(tokenizer, workers), spec.surveyed(parts), path)

    tally.skipped["without any token"] = packer.without_tokens + eval_packer.without_tokens
    counts = packer.counts + eval_packer.counts
    coverage, unknown = measure(tokenizer, sampler.texts), unknown_share(counts, tokenizer)
    warnings = loss_warnings(coverage, trained=given is None) + tokenizer_warnings(unknown)
    if not sizes["validation"] and spec.held_out_share:
        warnings.append("there is too little text for a validation set: all of it trains, and nothing is evaluated")
    summary = CorpusSummary(
        documents=tally.documents + eval_tally.documents,
        text_columns=sorted(tally.columns | eval_tally.columns),
        skipped=dict(tally.skipped + eval_tally.skipped),
        tokens=int(counts.sum()),
        train_tokens=int(packer.counts.sum()),
        validation_tokens=int(eval_packer.counts.sum()),
        validation_characters=eval_packer.characters,
        train_framing=packer.special_tokens,
        train_rows=packer.rows,
        rows=sizes,
        source_tokens=source_tokens,
        validation_rows=sizes["validation"],
        vocab_size=len(tokenizer),
        unknown_share=unknown,
        head_of_stream_only=spec.streaming and any(s.sizes.sum(dtype=np.int64) >= spec.head_size for s in surveys),
        fingerprint=hashlib.sha256(b"".join(digests.values())).hexdigest()[:32],
        warnings=warnings,
        lost_share=coverage["lost_share"],
        marks_share=coverage["marks_share"],
        learnable_tokens=int(np.delete(packer.counts, special_ids(tokenizer)).sum()),
    )
    if spec.streaming and all(shares):
        summary["stream_tokens"] = round(sum(x / (share or 1) for x, share in zip(source_tokens, shares, strict=True)))
    if spec.trim_to:
        summary["split_differently"] = share_split_differently(given, tokenizer, sampler.texts)
    (folder / "summary.json").write_text(json.dumps(summary))
    np.save(folder / "counts.npy", packer.counts)
    np.save(folder / "held_out.npy", held_out)


def cache_folder(cache_dir: str | None, key: str) -> Path:
    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "pcgmlm", key).absolute()


def prepare(
    train: Sequence[Part],
    validation: Sequence[Part],
    tokenizer: PreTrainedTokenizerBase | None,
    spec: CorpusSpec,
    cache_dir: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
) -> Corpus:
    """Open the corpus in the cache, which is keyed by the files' content, or build it there on `workers` threads."""
    tokenizer_digest = "trained" if tokenizer is None else TextEncoder(tokenizer).digest()
    key = _cache_key(train, validation, tokenizer_digest, spec)
    folder = cache_folder(cache_dir, key)
    with as_usage_error("cannot create the cache folder; choose another --cache_dir", OSError):
        folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")), _without_tokenizers_pool() if workers else nullcontext():
        if overwrite or not folder.exists():
            staged = folder.with_suffix(".partial")
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            try:
                with writing(folder, "; free some space, or choose another --cache_dir"):
                    _build(train, validation, tokenizer, spec, staged, workers)
                if _cache_key(train, validation, tokenizer_digest, spec) != key:
                    raise UsageError(f"{names_of([*train, *validation])} changed while it was being read; run again")
                publish(staged, folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
        return Corpus(folder)
