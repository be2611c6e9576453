"""What a masking recipe does to some text: what `pcgmlm mask` runs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from pcgmlm_runtime.files import Source

from ..config.options import PREVIEW_OPTIONS, MaskingOptions, PreviewOptions, build, check_known
from ..config.reading import ReadOptions
from ..data.collators.preview import preview
from ..data.corpus.packing import Packer, numbered_examples, passages
from ..data.reading.documents import Document, ReadCounts, read_documents
from ..data.reading.sources import file_parts
from ..errors import UsageError
from ..model.io.loading import load_tokenizer
from ..objectives import objective_named
from ..reports.mask_page import TITLE, page
from ..utils.atomic import writing
from .common.objects import as_source
from .common.result import RunResult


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
    check_known(options, *PREVIEW_OPTIONS)
    settings, masking = build(options, PreviewOptions), build(options, MaskingOptions)
    read, html = build(options, ReadOptions), Path(settings.html or "").expanduser()
    if html.is_file() and html.stat().st_size and TITLE.encode() not in html.read_bytes():
        raise UsageError(f"{html} exists and is not a page that mask wrote; choose another --html")
    if masking.final_mlm_probability is not None or masking.eval_mlm_probability is not None:
        raise UsageError(
            "mask shows one mask rate; give mlm_probability, not final_mlm_probability or eval_mlm_probability"
        )
    tokenizer = load_tokenizer(as_source(tokenizer))
    collator = objective_named(settings.objective).collator(tokenizer, vars(masking), seed=settings.seed)
    collator.set_epoch(settings.epoch)
    packer, tally = Packer(tokenizer, settings.max_seq_length, line_by_line=True), ReadCounts()
    documents = _documents([texts] if isinstance(texts, str | os.PathLike) else texts, read, tally)
    result = preview(collator, numbered_examples(packer, passages(documents)), settings.rows)
    if not result["row_count"]:
        raise UsageError("the text is empty: it gives no token")
    tally.skipped["without any token"] = packer.without_tokens
    recipe = {name: value for name, value in vars(masking).items() if value is not None}
    result["settings"] = {"tokenizer": tokenizer.name_or_path, "seed": settings.seed, "epoch": settings.epoch, **recipe}
    result["skipped"] = dict(+tally.skipped)
    if settings.html:
        with writing(html):
            html.write_text(page(result), encoding="utf-8")
    return result
