"""The sources that a user names, as parts that yield records; and which format each file is in."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Protocol
from zipfile import BadZipFile

from ..errors import UsageError, as_usage_error
from ..options.base import ReadOptions
from ..utils.paths import InMemory, Paths, as_list, file_digest, matches
from .conll import read_conll
from .json_files import is_annotated_pair, parse_json_lines, read_json, read_jsonl, starts_json_lines
from .lines import COMPRESSED_ENDINGS, Line, Record, StandardInput, inner_name, read_lines, read_pieces
from .tables import Table, find_table, spreadsheet_lines
from .text_formats import (
    DOC_TAG,
    read_brat,
    read_document,
    read_fasta,
    read_fasttext,
    read_label_and_text,
    read_paragraphs,
    read_pubtator,
    read_text,
    read_wikiextractor,
)

_ENDINGS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".conll", ".conllu", ".conllup", ".cupt", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas"), "fasta"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "spreadsheet"),
    ".csv": "csv",
    ".json": "json",
    ".ann": "brat",
    ".pubtator": "pubtator",
}
_HEAD_LINES = 400
_PIECE = 1 << 16
_RESIDUES = re.compile(r"[A-Za-z*.-]+")
_NUCLEOTIDES = set("ACGTUN")


def _is_surely_fasta(lines: list[str]) -> bool:
    """Each `>` line is followed by what can only be a protein or a nucleic acid. In a message, `>` starts a quote."""
    lines = [line for line in lines if line[0] != ";"] or [";"]
    sequences = [line for line in lines if line[0] != ">"]
    if lines[0][0] != ">" or not all(map(_RESIDUES.fullmatch, sequences)):
        return False
    if any(first[0] == second[0] == ">" for first, second in pairwise(lines)):
        return False
    residues = [re.sub(r"[*.-]", "", line) for line in sequences]
    longest, letters = max(map(len, residues), default=0), set("".join(residues).upper())
    is_protein = len(letters) >= 10 and (longest >= 50 or "".join(residues).isupper())
    return longest >= 20 and (is_protein or (len(letters) >= 3 and letters <= _NUCLEOTIDES))


def _json_format(lines: list[str], named: str | None) -> str:
    """Return `jsonl` if the first line is a whole record, and `json` if it is an array of them or only starts one."""
    first = None
    with suppress(ValueError, RecursionError):
        first = json.loads(lines[0], strict=False)
    is_record = isinstance(first, dict | str) or is_annotated_pair(first) or re.match(r"\[\s*\d", lines[0])
    is_long = len(lines[0]) > _PIECE // 2 and lines[0][0] == "{"  # too long to check
    return "jsonl" if (is_record or is_long) and (lines[1:] or named != "json") else "json"


def format_of(path: Path, options: ReadOptions) -> str:
    named = options.file_format or _ENDINGS.get(Path(inner_name(path)).suffix.lower())
    if options.file_format or named not in (None, "text", "json", "jsonl", "fasta"):
        return str(named)
    with path.open("rb") as file:
        if file.read(5) == b"PAR1\x15":  # Spark names its parts without an ending
            return "parquet"
    head = groupby(islice(read_pieces(path, options.encoding, _PIECE), _HEAD_LINES), lambda line: line[0])
    if not (lines := [line for _, pieces in head if (line := next(pieces)[1].strip())]):
        return named or "text"
    if named in ("json", "jsonl"):
        return _json_format(lines, named)
    if named == "fasta":  # `.fa` and `.fas` are also the endings of Persian text
        is_fasta = any(line[0] == ">" for line in lines) and all(line.isascii() or line[0] in ">;" for line in lines)
        return named if is_fasta else "text"
    if DOC_TAG.fullmatch(lines[0]):
        return "wikiextractor"
    is_json = not named and all(line[0] == "{" for line in lines) and _json_format(lines, named) == "jsonl"
    return "fasta" if _is_surely_fasta(lines) else "jsonl" if is_json else "text"


# The start of a file's first line, the tool's format, and what to do instead.
_SIGNATURES = (
    (r"#FORMAT=WebAnno TSV", "WebAnno TSV", "export the project from INCEpTION or WebAnno as CoNLL 2002"),
    (r"\s*# de\.tudarmstadt\.ukp\.", "WebAnno TSV 2", "export the project from INCEpTION or WebAnno as CoNLL 2002"),
    (r'<\?xml.*\s*<xmi:XMI\b|\{\s*"%(TYPES|HEADER)"', "a UIMA CAS", "export the project from INCEpTION as CoNLL 2002"),
    (r"(?i)(%.*\s+)*@relation\s+\S+\s+(%.*\s+)*@attribute\s", "Weka's ARFF", "save it from Weka as CSV"),
)
_SIGNATURE_LINES, _HEAD_CHARACTERS = 20, 500


def refuse_known_tools(path: Path, encoding: str | None) -> None:
    pieces = zip(range(_SIGNATURE_LINES), read_pieces(path, encoding, _HEAD_CHARACTERS), strict=False)
    head = "".join(piece for _, (_, piece) in pieces)
    for signature, name, remedy in _SIGNATURES:
        if re.match(signature, head):
            raise UsageError(f"{path} is {name}, which has no reader here; {remedy}")


# `datasets`, pandas and pyarrow take a second to import, so they are imported only where a source needs them.


def _read_parquet(path: Path, encoding: str | None) -> Iterator[Record]:
    from .datasets import read_parquet

    return read_parquet(path, encoding)


TABLE_FORMATS = {"csv", "tsv", "spreadsheet"}
_NOT_DATA = re.compile(
    r"\..*|~\$.*|_SUCCESS|__MACOSX|Thumbs\.db|desktop\.ini|(annotation|visual|tools|kb_shortcuts)\.conf"
)
_READERS: dict[str, Callable[[Path, str | None], Iterator[Record]]] = {
    "json": read_json,
    "jsonl": read_jsonl,
    "parquet": _read_parquet,
    "fasta": read_fasta,
}
_READERS |= {"wikiextractor": read_wikiextractor, "paragraphs": read_paragraphs, "text": read_text}
_READERS |= {"document": read_document, "brat": read_brat, "pubtator": read_pubtator}
_TRIED_READERS = {"conll": read_conll, "fasttext": read_fasttext, "text": read_label_and_text}


class Part(Protocol):
    """One file, or one split of a dataset. `str` gives its name."""

    format: str

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        """Start a new pass over the records, and count in `skipped` what it leaves out."""

    def digest(self) -> str:
        """Return a string that changes whenever the content does."""


@dataclass
class FilePart:
    path: Path
    options: ReadOptions
    labelled: bool = False
    every_row: bool = False  # for `predict`, which answers each record: see `Table.records`
    format: str = ""  # by default from the options or the ending
    is_named: bool = True  # False for a format that is only tried, whose reader then asks for more evidence

    def __post_init__(self) -> None:
        if not self.path.is_file():
            raise UsageError(f"{self.path} is not a regular file; it is read more than once, so save it to disk first")
        if not self.format:
            self.format = format_of(self.path, self.options)
            if self.format not in ("parquet", "spreadsheet", "document") and self.options.file_format != "text":
                refuse_known_tools(self.path, self.options.encoding)

    def __str__(self) -> str:
        return str(self.path)

    def candidates(self) -> list["FilePart"]:
        """Return this file in each format that labelled data with its ending may have."""
        formats = ["text", "tsv", "conll", "fasttext", "pubtator"] if self.format == "text" else [self.format, "conll"]
        is_table = self.format in ("csv", "tsv") and not self.options.table_flags
        has_choice = not self.options.file_format and (is_table or self.format == "text")
        return [replace(self, format=name, is_named=False) for name in formats] if has_choice else [self]

    def digest(self) -> str:
        files = [self.path, *([self.path.with_suffix(".txt")] if self.format == "brat" else [])]
        return ":".join([self.format, *map(file_digest, files)])

    def table(self) -> Table | None:
        """Return how a CSV or TSV file is written, or None if it is empty."""
        return find_table(self.path, read_lines(self.path, self.options.encoding), self.options, self.format)

    def _table_records(self, skipped: Counter[str]) -> Iterator[Record]:
        lines: Iterable[Line]
        if self.format == "spreadsheet":
            lines = list(spreadsheet_lines(self.path, self.options.sheet))
            table = find_table(self.path, lines, replace(self.options, delimiter=",", quoting="csv"), "csv")
        else:
            table, lines = self.table(), read_lines(self.path, self.options.encoding, keep_ends=True)
        if table:
            yield from table.records(lines, skipped, self.labelled or self.every_row, self.every_row)

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        path, name = self.path, self.format
        if name in TABLE_FORMATS:
            found = self._table_records(skipped)
        elif name in _TRIED_READERS and (self.labelled or name != "text"):
            found = _TRIED_READERS[name](path, self.options.encoding, self.is_named)
        else:
            found = _READERS[name](path, self.options.encoding)
        source = f"{self}, {'row' if name in ('parquet', 'json', 'spreadsheet') else 'line'}"
        keeps_empty = not self.every_row or name != "jsonl"
        return (Record(*record[:3], source) for record in found if record.values or keeps_empty)


def _splits(name: str, found: object, origin: str) -> tuple[list[Part], list[Part]]:
    """Return the training split of a dataset, and its validation split if it has one."""
    from .datasets import DatasetPart

    if not isinstance(found, Mapping):
        return [DatasetPart(name, found, origin)], []
    if "train" not in found and len(found) != 1:
        raise UsageError(f"{name} has no split called train, only {list(found)}")
    train = "train" if "train" in found else next(iter(found))
    validation = [split for split in ("validation", "valid", "dev") if split in found and split != train]
    parts: list[Part] = [DatasetPart(f"{name}/{split}", found[split], origin) for split in (train, *validation)]
    return parts[:1], parts[1:2]


def _saved_splits(folder: Path) -> tuple[list[Part], list[Part]]:
    import datasets
    import pyarrow as pa

    with as_usage_error(f"{folder} is not a whole saved dataset", pa.ArrowException, KeyError, ValueError, OSError):
        return _splits(str(folder), datasets.load_from_disk(str(folder)), "disk")


def _is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def _parts_at(path: Path, options: ReadOptions, labelled: bool) -> list[Part]:
    if not path.is_dir():
        is_brat = path.suffix in (".txt", ".ann") and all(path.with_suffix(x).is_file() for x in (".txt", ".ann"))
        return [FilePart(path.with_suffix(".ann" if labelled else ".txt") if is_brat else path, options, labelled)]
    if _is_saved(path):
        return _saved_splits(path)[0]
    visible = [p for p in sorted(path.iterdir()) if not _NOT_DATA.fullmatch(p.name)]
    return [part for inner in visible for part in _parts_at(inner, options, labelled)]


def file_parts(
    paths: Paths | InMemory, options: ReadOptions, validation: bool = False, labelled: bool = False
) -> list[Part]:
    """Every file that the paths name, in sorted order within a folder or a glob, and each once."""
    if isinstance(paths, InMemory):
        return _splits(paths.label, paths.value, "memory")[0]
    parts: dict[str, Part] = {}
    for name in as_list(paths):
        with as_usage_error(f"{name} cannot be read", OSError, BadZipFile):
            found = [part for path in matches(name) for part in _parts_at(Path(path), options, labelled)]
        if not found:
            raise UsageError(f"{name} holds no file")
        parts |= {os.path.realpath(str(part)): part for part in found}
    if options.table_flags and not (validation or labelled or TABLE_FORMATS & {p.format for p in parts.values()}):
        raise UsageError(f"--{options.table_flags[0]} is for tables, and no file is one; add --file_format csv")
    return list(parts.values())


def saved_validation_parts(paths: Paths | InMemory) -> list[Part]:
    """The validation splits of those paths that are saved datasets, or of a `DatasetDict` in memory."""
    if isinstance(paths, InMemory):
        return _splits(paths.label, paths.value, "memory")[1]
    return [part for name in as_list(paths) if _is_saved(Path(name)) for part in _saved_splits(Path(name))[1]]


def hub_parts(name: str, config: str | None, streaming: bool, **hub: object) -> tuple[list[Part], list[Part]]:
    """The training and validation splits of what `datasets.load_dataset` finds."""
    import datasets

    if _is_saved(Path(name)):
        return _saved_splits(Path(name))
    with as_usage_error(f"the dataset {name} could not be loaded", Exception):  # each builder has errors of its own
        return _splits(name, datasets.load_dataset(name, config, streaming=streaming, **hub), "hub")


class PipedPart:
    """Without a `file_format`, the lines are JSON if the first is a JSON object. Making one waits for that line."""

    def __init__(self, options: ReadOptions) -> None:
        if options.file_format not in (None, "text", "jsonl") or options.table_flags:
            raise UsageError("standard input takes lines of text or of JSON; save any other format as a file")
        lines = read_lines(StandardInput(), options.encoding)
        first = next(lines, None)
        self._lines = chain([first] if first else [], lines)
        self.format = options.file_format or ("jsonl" if first and starts_json_lines(first[1]) else "text")

    def __str__(self) -> str:
        return str(StandardInput())

    def digest(self) -> str:
        raise UsageError("standard input cannot be read twice; save it as a file")

    def records(self, skipped: Counter[str]) -> Iterator[Record]:
        if self.format == "jsonl":
            found = (record for record in parse_json_lines(self._lines, StandardInput()) if record.values)
        else:
            found = (Record(number, {"text": line}) for number, line in self._lines)
        return (record._replace(source=f"{self}, line") for record in found)


def stored_characters(part: Part) -> float:
    """Estimate the size of a part's text without reading it."""
    if path := getattr(part, "path", None):
        return os.path.getsize(path) * (3 if path.suffix.lower() in (*COMPRESSED_ENDINGS, ".parquet") else 1)
    dataset = getattr(part, "dataset", None)
    table = getattr(dataset, "data", None)
    if isinstance(dataset, Sized) and not hasattr(table, "nbytes"):
        return 0  # a list or a DataFrame is quick to count
    return math.inf if table is None else table.nbytes  # a stream does not tell its size
