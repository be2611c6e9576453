import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.packing import Packer, numbered_rows, passages
from ..data.preview import preview
from ..data.reading.documents import Tally, describe, read_documents
from ..data.reading.options import ReadOptions, option
from ..data.reading.sources import file_parts
from ..display import printable
from ..model.loading import open_tokenizer
from ..training.settings import OBJECTIVES, MaskingSettings, build, check_at_least, check_choice
from .flags import Parser
from .mask_page import SHARE_NAMES, page, percent
from .output import names_files

_COLOURS = {"mask": "1;34", "random": "1;31", "itself": "1;32", "special": "2"}


@dataclass(frozen=True)
class MaskSettings:
    seed: int = option(42, "Of the masks.")
    epoch: int = option(0, "The epoch whose masks to show.")
    objective: str = option("mlm", "t5 shows span corruption.")
    max_seq_length: int = option(128, "A longer document goes on in another row.")
    rows: int = option(10, "How many rows to list. The shares are measured on all.")
    html: str | None = option(None, "Also write a self-contained page to this file.")
    color: str = option("auto", "always, never, or auto: on a terminal, unless NO_COLOR is set.")

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        check_choice("color", self.color, ("auto", "always", "never"))
        check_at_least(self, rows=0)


def configure(parser: Parser) -> None:
    parser.add_argument("tokenizer", help="A directory, or a name on the Hub.")
    parser.add_argument("text", nargs="+", help="Texts, or files.")
    parser.add_settings(MaskSettings, MaskingSettings, ReadOptions)


def _documents(arguments: list[str], read: ReadOptions, tally: Tally) -> Iterator[Any]:
    for argument in arguments:
        yield from (
            read_documents(file_parts(argument, read), read.text_column, tally) if names_files(argument) else [argument]
        )


def run(options: dict[str, Any]) -> dict[str, Any]:
    settings, masking, read = (build(options, kind) for kind in (MaskSettings, MaskingSettings, ReadOptions))
    if masking.final_mlm_probability is not None:
        raise ValueError("mask shows one rate; give mlm_probability, not final_mlm_probability")
    tokenizer, tally = open_tokenizer(options["tokenizer"]), Tally()
    collator = masking.collator(tokenizer, settings.objective, seed=settings.seed)
    collator.set_epoch(settings.epoch)
    packer = Packer(tokenizer, settings.max_seq_length, line_by_line=True)
    result = preview(collator, numbered_rows(packer, passages(_documents(options["text"], read, tally))), settings.rows)
    if not result["row_count"]:
        raise ValueError("the text is empty: it gives no token")
    tally.skipped["without any token"] = packer.without_tokens
    recipe = {name: value for name, value in vars(masking).items() if value is not None}
    result["settings"] = {"tokenizer": options["tokenizer"], "seed": settings.seed, "epoch": settings.epoch, **recipe}
    result["skipped"] = dict(+tally.skipped)
    if settings.html:
        Path(settings.html).write_text(page(result), encoding="utf-8")
    on_terminal = sys.__stdout__ is not None and sys.__stdout__.isatty() and not os.environ.get("NO_COLOR")
    return {**result, "color": settings.color == "always" or (settings.color == "auto" and on_terminal)}


def lines(result: dict[str, Any]) -> Iterator[str]:
    def paint(text: str, fate: str) -> str:
        return f"\033[{_COLOURS[fate]}m{text}\033[0m" if result["color"] and fate in _COLOURS else text

    for row in result["rows"]:
        cells = (c["token"] if c["fate"] in ("plain", "special") else f"{{{c['shown']} > {c['token']}}}" for c in row)
        yield " ".join(paint(printable(text), cell["fate"]) for text, cell in zip(cells, row, strict=True))
        yield ""
    listed = f"{len(result['rows']):,} of {result['row_count']:,} rows listed"
    yield f"A picked token is written {{shown > label}}. {listed}; skipped {describe(result['skipped'])}."
    yield f"{'':<22}{'measured':>9}{'expected':>10}"
    for what, share in result["shares"].items():
        figures = (
            f"{percent(share['measured']):>9}{percent(share['expected']):>10}   {share['count']:,} of {share['of']:,}"
        )
        yield paint(f"{SHARE_NAMES[what]:<22}", what) + figures
