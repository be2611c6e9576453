"""From sources to a tokenizer and rows on disk, in memory that does not grow with the text, and cached."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import chain, compress, pairwise
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import tokenizers
from filelock import FileLock
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from ...config.reading import ReadOptions
from ...errors import UsageError
from ...utils.atomic import publish, writing
from ..collators.flattening import LENGTHS
from ..reading.documents import Document, ReadCounts, names_of, read_documents
from ..reading.sources import Part
from ..tokenizing.coverage import Sampler, loss_warnings, measure
from ..tokenizing.kinds import TokenizerSpec, train_tokenizer
from ..tokenizing.vocabulary import special_ids
from .holdout import Survey, choose
from .packing import PASSAGE_CHARS, Packer, TextEncoder, passages

SAMPLE_CHARS = 1 << 24  # how much text trains a tokenizer, and how much of a stream is looked at beforehand
_CACHE_FORMAT = 2
_MANY_UNKNOWN = 0.05
_SCHEMA = pa.schema({"input_ids": pa.list_(pa.int32()), "mask_key": pa.int64()})


@dataclass(frozen=True)
class CorpusSpec:
    """All that decides the rows, besides the text and a given tokenizer."""

    read: ReadOptions
    length: int
    line_by_line: bool = False
    held_out_share: float = 0.05
    streaming: bool = False
    tokenizer: TokenizerSpec | None = None  # to train where none is given
    fit_documents: bool = False
    sources: tuple[int, ...] = ()  # of text that is mixed by weight, how many parts each source has
    held_sources: tuple[int, ...] = ()  # likewise of validation files that are also scored one by one

    def packer(self, tokenizer: Any) -> Packer:
        return Packer(tokenizer, self.length, self.line_by_line, self.fit_documents)

    def passages(self, parts: Sequence[Part], tally: ReadCounts | None = None) -> Iterator[Document]:
        most = max(PASSAGE_CHARS, 32 * self.length * self.fit_documents)  # so that no document that fits a row is cut
        return passages(read_documents(parts, self.read.text_column, tally or ReadCounts()), most)

    def surveyed(self, parts: Sequence[Part], tally: ReadCounts | None = None) -> Iterator[Document]:
        """The passages that are prepared ahead: all, or the head of a stream."""
        size = 0
        for passage in self.passages(parts, tally):
            yield passage
            if self.streaming and (size := size + len(passage)) >= SAMPLE_CHARS:
                return


def grouped(parts: Sequence[Part], sizes: Sequence[int]) -> list[Sequence[Part]]:
    ends = np.cumsum([0, *(sizes or [len(parts)])])
    return [parts[start:end] for start, end in pairwise(ends)]


class Corpus:
    """A prepared corpus in the cache."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_text())
        self.token_counts = np.load(folder / "counts.npy")
        self.held_out = np.load(folder / "held_out.npy")

    def rows(self, name: str) -> datasets.Dataset | None:
        """Of `train`, `validation`, or one of several sources of either, such as `train-1`."""
        return datasets.Dataset.from_file(str(self.folder / f"{name}.arrow")) if self.summary["rows"][name] else None

    def trained_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.folder / "tokenizer")


def write_rows(packer: Packer, documents: Iterable[Document], path: Path, fingerprint: Any) -> int:
    """Pack documents into an Arrow file. The rows and their keys are those of `numbered_examples`."""
    count, ids, lengths = 0, hashlib.sha256(), hashlib.sha256()
    schema = _SCHEMA.append(pa.field(LENGTHS, pa.list_(pa.int32()))) if packer.fit else _SCHEMA
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for rows in packer.pack(documents):
            column = pa.ListArray.from_arrays(rows.offsets.astype(np.int32), rows.ids)
            writer.write_batch(
                pa.record_batch(
                    [column, np.arange(count, count + len(column)), rows.lengths][: len(schema)], schema=schema
                )
            )
            count += len(column)
            ids.update(rows.ids.astype("<i4").tobytes())
            lengths.update(np.diff(rows.offsets).astype("<i4").tobytes())
    fingerprint.update(ids.digest() + lengths.digest())
    return count


def _progress(passages: Iterable[Document], what: str, total: int | None = None) -> Iterator[Document]:
    with tqdm(desc=what, total=total, unit=" chars", unit_scale=True, delay=1, leave=False, disable=None) as bar:
        for passage in passages:
            bar.update(len(passage))
            yield passage


def _tokenizer_digest(tokenizer: Any) -> str:
    if tokenizer is None:
        return "trained"
    backend = TextEncoder(tokenizer).backend  # without the truncation and padding of the last call
    state = (
        backend.to_str()
        if backend
        else repr((type(tokenizer), sorted(tokenizer.get_vocab().items()), tokenizer.init_kwargs))
    )
    return hashlib.sha256((state + repr(tokenizer.special_tokens_map)).encode()).hexdigest()


def _cache_key(train: Sequence[Part], validation: Sequence[Part], tokenizer: Any, plan: CorpusSpec) -> str:
    key = hashlib.sha256(
        repr((_CACHE_FORMAT, tokenizers.__version__, asdict(plan), _tokenizer_digest(tokenizer))).encode()
    )
    for parts in (*grouped(train, plan.sources), validation):
        contents = plan.surveyed(parts) if plan.streaming and parts else (part.digest() for part in parts)
        for content in contents:
            key.update(repr(content).encode())
        key.update(b"|")
    return key.hexdigest()[:32]


def tokenizer_for(texts: Iterable[Document], total: int, spec: TokenizerSpec) -> Any:
    """Trained on an even sample of the text, where there is more than `SAMPLE_CHARS` of it."""
    sampler = Sampler(total, SAMPLE_CHARS)
    if not all(isinstance(text, str) for text in sampler.watch(_progress(texts, "Sampling for the tokenizer", total))):
        raise UsageError("the rows are token ids, so no tokenizer can be trained; name theirs with --tokenizer_name")
    return train_tokenizer(sampler.texts, spec)


def _build(train: Sequence[Part], validation: Sequence[Part], tokenizer: Any, plan: CorpusSpec, folder: Path) -> None:
    tally, held_tally = ReadCounts(), ReadCounts()
    sources = grouped(train, plan.sources)
    surveys = [Survey.of(_progress(plan.surveyed(parts, tally), "Reading")) for parts in sources]
    survey = Survey(*(np.concatenate([getattr(each, name) for each in surveys]) for name in ("hashes", "sizes")))
    if validation:
        held_out = np.unique(Survey.of(plan.surveyed(validation, held_tally)).hashes)
    else:
        held_out = choose(survey, plan.held_out_share)
    is_held = np.isin(survey.hashes, held_out)
    if is_held.all():
        raise UsageError(f"all of {names_of(train)} is also in the validation text; give other text, or none")
    if validation:
        tally.skipped["also in the validation text"] = int(is_held.sum())
    total = int(survey.sizes[~is_held].sum(dtype=np.int64))

    def split(held: bool) -> list[Iterator[Document]]:
        """Each source's passages that are held out, or that are not."""
        flags = (np.isin(each.hashes, held_out) == held for each in surveys)
        return [compress(plan.surveyed(parts), keep) for parts, keep in zip(sources, flags, strict=True)]

    trained = tokenizer is None
    if trained and plan.tokenizer:
        tokenizer = tokenizer_for(chain(*split(held=False)), total, plan.tokenizer)
        tokenizer.save_pretrained(folder / "tokenizer")
    fingerprint, sampler, rows, tokens = hashlib.sha256(), Sampler(total), {}, list[int]()
    packer, held_packer = plan.packer(tokenizer), plan.packer(tokenizer)
    for number, (parts, kept) in enumerate(zip(sources, split(held=False), strict=True)):
        name, kept = f"train-{number}" if plan.sources else "train", sampler.watch(_progress(kept, "Tokenizing", total))
        rows[name] = write_rows(packer, kept, folder / f"{name}.arrow", fingerprint)
        tokens.append(int(packer.counts.sum()) - sum(tokens))
        if not rows[name]:
            raise UsageError(f"{names_of(parts)} gives no token to train on with this tokenizer")
    held = plan.surveyed(validation) if validation else chain(*split(held=True))
    rows["validation"] = validation_rows = write_rows(held_packer, held, folder / "validation.arrow", fingerprint)
    for number, parts in enumerate(grouped(validation, plan.held_sources) if plan.held_sources else ()):
        path = folder / f"validation-{number}.arrow"
        rows[path.stem] = write_rows(plan.packer(tokenizer), plan.surveyed(parts), path, hashlib.sha256())

    tally.skipped["without any token"] = packer.without_tokens + held_packer.without_tokens
    counts = packer.counts + held_packer.counts
    summary: dict[str, Any] = {
        "documents": tally.documents + held_tally.documents,
        "text_columns": sorted(tally.columns | held_tally.columns),
        "skipped": dict(tally.skipped + held_tally.skipped),
        "tokens": int(counts.sum()),
        "train_tokens": int(packer.counts.sum()),
        "validation_tokens": int(held_packer.counts.sum()),
        "validation_characters": held_packer.characters,
        "train_framing": packer.framing,
        "train_rows": packer.rows,
        "rows": rows,
        "source_tokens": tokens,
        "validation_rows": validation_rows,
        "vocab_size": len(tokenizer),
        "unknown_share": unknown_share(counts, tokenizer),
        "head_of_stream_only": bool(
            plan.streaming and max(each.sizes.sum(dtype=np.int64) for each in surveys) >= SAMPLE_CHARS
        ),
        "fingerprint": fingerprint.hexdigest()[:32],
    }
    found = measure(tokenizer, sampler.texts)
    summary["warnings"] = loss_warnings(found, trained) + tokenizer_warnings(summary["unknown_share"])
    summary |= {name: found[name] for name in ("lost_share", "marks_share")}
    summary["learnable_tokens"] = int(np.delete(packer.counts, special_ids(tokenizer)).sum())
    if not validation_rows and plan.held_out_share:
        summary["warnings"].append(
            "there is too little text to hold any out: all of it trains, and nothing is evaluated"
        )
    (folder / "summary.json").write_text(json.dumps(summary))
    np.save(folder / "counts.npy", packer.counts)
    np.save(folder / "held_out.npy", held_out)


def unknown_share(counts: np.ndarray, tokenizer: Any) -> float:
    unknown = tokenizer.unk_token_id
    return 0.0 if unknown is None else float(counts[unknown] / max(1, counts.sum()))


def tokenizer_warnings(share: float) -> list[str]:
    message = (
        f"{share:.1%} of the tokens are unknown to the tokenizer, which does not suit this text; use or train another"
    )
    return [message] if share > _MANY_UNKNOWN else []


def cache_folder(cache_dir: str | None, key: str) -> Path:
    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE, "pcgmlm", key).absolute()


def prepare(
    train: Sequence[Part],
    validation: Sequence[Part],
    tokenizer: Any,
    plan: CorpusSpec,
    cache_dir: str | None = None,
    overwrite: bool = False,
) -> Corpus:
    """The cache is keyed by the files' content, so a changed file is never served from it."""
    key = _cache_key(train, validation, tokenizer, plan)
    folder = cache_folder(cache_dir, key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if overwrite or not folder.exists():
            staged = folder.with_suffix(".partial")
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            try:
                with writing(folder, staged, "; free some room, or choose another --cache_dir"):
                    _build(train, validation, tokenizer, plan, staged)
                if _cache_key(train, validation, tokenizer, plan) != key:
                    raise UsageError(f"{names_of([*train, *validation])} changed while it was being read; run again")
                publish(staged, folder)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
        return Corpus(folder)
