"""Which format a file is in: by its ending, or by its first lines where that says too little."""

import re
from itertools import islice
from pathlib import Path

from ...config.reading import ReadOptions
from .columns import TEXT_NAMES
from .conll import looks_like_conll, read_conll
from .corpora import DOC_TAG, read_fasta, read_paragraphs, read_wikiextractor
from .json_files import read_json, read_jsonl
from .lines import inner_name, read_pieces
from .records import plain_name

READERS = {"json": read_json, "jsonl": read_jsonl, "conll": read_conll}
READERS |= {"fasta": read_fasta, "wikiextractor": read_wikiextractor, "paragraphs": read_paragraphs}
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
_RESIDUES = re.compile(r"[A-Za-z*.-]+")


def _is_fasta(lines: list[str]) -> bool:
    letters = [line for line in lines if line[0] not in ">;"]
    return lines[0][0] == ">" and all(map(_RESIDUES.fullmatch, letters)) and max(map(len, letters), default=0) >= 20


def _may_be_a_table(lines: list[str]) -> bool:
    """Which CoNLL is not: it has a header, a title without tabs, or quotes around its cells."""
    rows = [line for line in lines if not line.startswith(("#", "-DOCSTART-"))]
    headed = {*TEXT_NAMES, "label"} & set(map(plain_name, lines[0].split("\t")[1:] or [""]))
    return bool(headed) or len({"\t" in row for row in rows}) > 1 or all(row[0] == row[-1] == '"' for row in rows)


def format_of(path: Path, options: ReadOptions, labelled: bool) -> str:
    with path.open("rb") as file:
        parquet = file.read(5) == b"PAR1\x15"
    named = options.file_format or ("parquet" if parquet else _ENDINGS.get(Path(inner_name(path)).suffix.lower()))
    if named not in (None, "text", "tsv", "jsonl") or options.file_format in ("text", "tsv"):
        return str(named)
    head = list(islice(read_pieces(path, options.encoding, 1 << 16), _HEAD_LINES))
    if not (lines := [line.strip() for _, line in head if line.strip()]):
        return named or "text"
    if named == "jsonl":
        return "json" if lines[0] in ("[", "{") or lines[0].startswith(("[{", '["')) else named
    as_table = options.text_column or options.delimiter or options.quoting or options.header_line is not None
    if labelled and not as_table and not _may_be_a_table(lines) and looks_like_conll(head):
        return "conll"
    if named != "tsv" and DOC_TAG.fullmatch(lines[0]):
        return "wikiextractor"
    if named != "tsv" and _is_fasta(lines):
        return "fasta"
    return named or ("jsonl" if re.match(r'\{\s*"', lines[0]) else "text")
