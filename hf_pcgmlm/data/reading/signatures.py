"""Known tools' formats that have no reader here. A general reader would take them for something else."""

import re
from pathlib import Path

from ...errors import UsageError
from .lines import read_pieces

# The start of a file's first line, the tool's format, and what to do instead.
_SIGNATURES = (
    (r"#FORMAT=WebAnno TSV", "WebAnno TSV", "export the project from INCEpTION or WebAnno as CoNLL 2002"),
    (r"\s*# de\.tudarmstadt\.ukp\.", "WebAnno TSV 2", "export the project from INCEpTION or WebAnno as CoNLL 2002"),
    (r'<\?xml.*\s*<xmi:XMI\b|\{\s*"%(TYPES|HEADER)"', "a UIMA CAS", "export the project from INCEpTION as CoNLL 2002"),
    (r"(?i)(%.*\s+)*@relation\s+\S+\s+(%.*\s+)*@attribute\s", "Weka's ARFF", "save it from Weka as CSV"),
)
_HEAD_LINES, _HEAD_CHARACTERS = 20, 500


def refuse_known_tools(path: Path, encoding: str | None) -> None:
    pieces = zip(range(_HEAD_LINES), read_pieces(path, encoding, _HEAD_CHARACTERS), strict=False)
    head = "".join(piece for _, (_, piece) in pieces)
    for signature, name, remedy in _SIGNATURES:
        if re.match(signature, head):
            raise UsageError(f"{path} is {name}, which has no reader here; {remedy}")
