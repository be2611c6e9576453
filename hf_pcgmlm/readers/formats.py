"""Which format a file is in: by a flag or its ending, and by its first lines only where they leave no doubt."""

import json
import re
from contextlib import suppress
from itertools import groupby, islice, pairwise
from pathlib import Path

from ..errors import UsageError
from ..options.base import ReadOptions
from .json_files import is_annotated_pair
from .lines import inner_name, read_pieces
from .text_formats import DOC_TAG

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
