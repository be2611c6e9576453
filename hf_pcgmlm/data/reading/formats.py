"""Which format a file is in: by a flag or its ending, and by its first lines only where they leave no doubt."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby, islice, pairwise
from pathlib import Path

from ...config.reading import ReadOptions
from .columns import TEXT_NAMES, WORD_NAMES
from .conll import is_header, looks_like_conll, read_conll
from .corpora import DOC_TAG, read_fasta, read_paragraphs, read_wikiextractor
from .json_files import is_annotated_pair, read_json
from .lines import Line, inner_name, read_pieces
from .records import Record, plain_name

READERS: dict[str, Callable[[Path, str | None], Iterator[Record]]] = {
    "json": read_json,
    "conll": read_conll,
    "fasta": read_fasta,
    "wikiextractor": read_wikiextractor,
    "paragraphs": read_paragraphs,
}
_ENDINGS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".conll", ".conllu", ".conllup", ".cupt", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fna", ".ffn", ".fas"), "fasta"),
    ".csv": "csv",
    ".json": "json",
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


def _may_be_fasta(lines: list[str]) -> bool:
    """`.fa` and `.fas` are also the endings of Persian text."""
    return any(line[0] == ">" for line in lines) and all(line.isascii() or line[0] in ">;" for line in lines)


def _parsed(line: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(line, strict=False)
    return None


def _are_json_lines(head: list[Line]) -> bool:
    """Every line starts an object, and the first is a whole one, or is too long to check."""
    starts = [next(pieces)[1].lstrip() for _, pieces in groupby(head, lambda line: line[0])]
    first, *others = filter(None, starts)
    is_object = isinstance(_parsed(first), dict) or (len(first) > _PIECE // 2 and first.startswith('{"'))
    return is_object and all(line[0] == "{" for line in others)


def _may_be_a_table(lines: list[str], is_tsv: bool) -> bool:
    """Which CoNLL is not: it has a header, a title without tabs, or quotes around its cells."""
    rows = [line for line in lines if not line.startswith(("#", "-DOCSTART-"))]
    first = lines[0].split("\t")
    has_names = not {*TEXT_NAMES, *WORD_NAMES, "label"}.isdisjoint(map(plain_name, first[1:]))
    has_header = has_names and (is_tsv or not is_header(first))
    has_header |= is_tsv and any(is_header(line.split("\t")) for line in lines[1:30])  # below a title
    return has_header or len({"\t" in row for row in rows}) > 1 or all(row[0] == row[-1] == '"' for row in rows)


def format_of(path: Path, options: ReadOptions, labelled: bool) -> str:
    """`labelled` says that the file holds labels, which is the only case in which it is tested for CoNLL."""
    with path.open("rb") as file:
        parquet = file.read(5) == b"PAR1\x15"
    named = options.file_format or ("parquet" if parquet else _ENDINGS.get(Path(inner_name(path)).suffix.lower()))
    if named not in (None, "text", "tsv", "jsonl", "fasta") or options.file_format in ("text", "tsv", "fasta"):
        return str(named)
    head = list(islice(read_pieces(path, options.encoding, _PIECE), _HEAD_LINES))
    if not (lines := [line.strip() for _, line in head if line.strip()]):
        return named or "text"
    if named == "jsonl":
        is_one_value = lines[0] in ("[", "{") or lines[0].startswith(("[{", '["', '[["'))
        return "json" if is_one_value and not is_annotated_pair(_parsed(lines[0])) else named
    if named == "fasta":
        return named if _may_be_fasta(lines) else "text"
    as_table = options.text_column or options.delimiter or options.quoting or options.header_line is not None
    if labelled and not as_table and not _may_be_a_table(lines, named == "tsv") and looks_like_conll(head):
        return "conll"
    if named != "tsv" and DOC_TAG.fullmatch(lines[0]):
        return "wikiextractor"
    if named != "tsv" and _is_surely_fasta(lines):
        return "fasta"
    return named or ("jsonl" if _are_json_lines(head) else "text")
