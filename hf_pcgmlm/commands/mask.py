"""What a masking recipe does to some text: what `pcgmlm mask` runs."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.files import Source

from ..data.collators.mlm import PCGMLMCollator
from ..data.collators.t5 import PCGSpanCorruptionCollator
from ..data.corpus.packing import PackedSequence, Packer, numbered_examples, passages
from ..data.tokenizing.vocabulary import Vocabulary
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..model.checkpoint import Checkpoint
from ..options.base import ReadOptions
from ..options.pretraining import PreviewOptions
from ..readers.documents import Document, ReadCounts, read_documents
from ..readers.sources import file_parts
from ..reports.mask_page import TITLE, page
from ..reports.result import RunResult
from ..training.objectives import objective_named
from ..utils.atomic import writing


def _documents(texts: Sequence[Source], read: ReadOptions, tally: ReadCounts) -> Iterator[Document]:
    for text in texts:
        yield from [text] if isinstance(text, str) else read_documents(file_parts(text, read), read.text_column, tally)


def preview_masks(
    tokenizer: PreTrainedTokenizerBase | Source | RunResult, texts: Source | Sequence[Source], **options: object
) -> dict[str, Any]:
    """Show what a masking recipe does to a text. Runs `pcgmlm mask`.

    Args:
        tokenizer: a tokenizer, its folder, or its name on the Hub.
        texts: one text or several. A string is a text, and a `Path` is a file of texts.
        **options: the command's flags, such as `span_mask`, `rows` or `html`.

    Returns:
        A dict with the first sequences token by token under `rows`, and the measured and expected `shares` of all.

    Examples:
        >>> preview_masks("ckpt", "Some text to mask.", whole_word_mask=True)["shares"]
    """
    settings = PreviewOptions.of(options)
    read, html = settings.read, Path(settings.html or "").expanduser()
    if html.is_file() and html.stat().st_size and TITLE.encode() not in html.read_bytes():
        raise UsageError(f"{html} exists and is not a page that mask wrote; choose another --html")
    if settings.final_mlm_probability is not None or settings.eval_mlm_probability is not None:
        raise UsageError(
            "mask shows one mask rate; give mlm_probability, not final_mlm_probability or eval_mlm_probability"
        )
    tokenizer = Checkpoint.open(tokenizer).tokenizer
    collator = objective_named(settings.objective).collator(tokenizer, settings.masking, seed=settings.seed)
    collator.set_epoch(settings.epoch)
    packer, tally = Packer(tokenizer, settings.max_seq_length, line_by_line=True), ReadCounts()
    documents = _documents([texts] if isinstance(texts, str | os.PathLike) else texts, read, tally)
    result = preview(collator, numbered_examples(packer, passages(documents)), settings.rows)
    if not result["row_count"]:
        raise UsageError("the text is empty: it gives no token")
    tally.skipped["without any token"] = packer.without_tokens
    recipe = {name: value for name, value in settings.masking.items() if value is not None}
    result["settings"] = {"tokenizer": tokenizer.name_or_path, "seed": settings.seed, "epoch": settings.epoch, **recipe}
    result["skipped"] = dict(+tally.skipped)
    if settings.html:
        with writing(html):
            html.write_text(page(result), encoding="utf-8")
    return result


_CORRUPTIONS = ("mask", "random", "itself")


class PreviewToken(TypedDict):
    token: str
    shown: str  # what the model gets
    label: int
    fate: str  # "special", "plain", or one of the corruptions


def _aligned_spans(inputs: np.ndarray, targets: np.ndarray, sentinels: np.ndarray) -> np.ndarray:
    """T5's inputs with each sentinel repeated for the length of its span, which aligns them with the original."""
    marks = [*np.flatnonzero(np.isin(targets, sentinels)), len(targets) - 1]
    sizes = np.ones(len(inputs), int)
    sizes[np.isin(inputs, sentinels)] = np.diff(marks) - 1
    return np.repeat(inputs, sizes)


def _expected(collator: PCGMLMCollator | PCGSpanCorruptionCollator, vocabulary: Vocabulary) -> dict[str, float]:
    if isinstance(collator, PCGSpanCorruptionCollator):
        return {"picked": collator.noise_density, "mask": 1.0, "random": 0.0, "itself": 0.0}
    regular = collator.random_from == "regular"
    chance = collator.random_replace_prob / (len(vocabulary.regular) if regular else vocabulary.size)  # of any one id
    mask = collator.mask_replace_prob + (0 if regular else chance)
    itself = max(0.0, 1 - collator.mask_replace_prob - collator.random_replace_prob) + chance
    return {"picked": collator.mlm_probability, "mask": mask, "random": max(0.0, 1 - mask - itself), "itself": itself}


def preview(collator: Any, examples: Iterator[PackedSequence], most_rows: int) -> dict[str, Any]:
    """Measure the shares on all of the examples, and list the first `most_rows` of them token by token."""
    vocabulary, counts = Vocabulary(collator.tokenizer), Counter[str]()
    is_t5 = isinstance(collator, PCGSpanCorruptionCollator)
    mask_ids = vocabulary.sentinels if is_t5 else [vocabulary.mask_id]
    to_tokens = collator.tokenizer.convert_ids_to_tokens
    listed: list[list[PreviewToken]] = []
    while chunk := list(islice(examples, 64)):
        batch = collator.numpy_call([{**each, "attention_mask": np.ones_like(each["input_ids"])} for each in chunk])
        for index, example in enumerate(chunk):
            ids, real = example["input_ids"], batch["attention_mask"][index] != 0
            inputs, labels = batch["input_ids"][index, real], batch["labels"][index]
            if is_t5:
                inputs = _aligned_spans(inputs, labels[labels != IGNORE], vocabulary.sentinels)
            labels = np.where(np.isin(inputs, mask_ids), ids, IGNORE) if is_t5 else labels[real]
            conditions = [vocabulary.is_special[ids], labels == IGNORE, np.isin(inputs, mask_ids), inputs != ids]
            fates = np.select(conditions, ["special", "plain", "mask", "random"], "itself").tolist()
            counts.update(fates, rows=1)
            if len(listed) < most_rows:
                cells = zip(to_tokens(ids.tolist()), to_tokens(inputs.tolist()), labels.tolist(), fates, strict=True)
                listed.append([PreviewToken(token=t, shown=s, label=label, fate=f) for t, s, label, f in cells])
    selected = sum(counts[fate] for fate in _CORRUPTIONS)
    tallies = {"picked": (selected, selected + counts["plain"]), **{f: (counts[f], selected) for f in _CORRUPTIONS}}
    expected = _expected(collator, vocabulary)
    shares = {
        what: {"count": count, "of": total, "measured": count / total if total else None, "expected": expected[what]}
        for what, (count, total) in tallies.items()
    }
    return {"rows": listed, "row_count": counts["rows"], "shares": shares}
