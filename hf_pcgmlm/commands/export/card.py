"""The card of an export: its source's, with a snippet that runs the export."""

import re
from pathlib import Path

from transformers import PreTrainedConfig

from pcgmlm_runtime.description import MODULES
from pcgmlm_runtime.files import ONNX_FILE

from ...model.io.loading import ModelSource, local_file
from ...reports.cards import CARD, CURVE
from ...reports.usage import IMPORT_LINE, TRUNCATES, onnx_usage
from ...utils.atomic import sealed

_FRONT_MATTER = re.compile(r"(?:\ufeff?---\r?\n.*?\n---\r?\n)?", re.DOTALL)
_OUR_USAGE = re.compile(r"^```python\n.*?(?=^## Evaluation results$)", re.DOTALL | re.MULTILINE)


def write_card(
    source: ModelSource, folder: Path, config: PreTrainedConfig, form: str, package: str | None = None
) -> None:
    """Add the card and its plot to an exported model. `form` completes "This is an export of that model ..."."""
    path, needs_snippet = local_file(source, CARD), package or (folder / ONNX_FILE).exists()
    if path is None and not needs_snippet:
        return
    content = path.read_bytes() if path else b""
    card = content.decode(errors="surrogateescape").replace(IMPORT_LINE, "").replace("A pcg-bert model", "A bert model")
    if needs_snippet:
        usage = "\n\n".join(onnx_usage(config, TRUNCATES in card, package, (folder / MODULES).exists())) + "\n\n"
        generated = _OUR_USAGE.search(card) if sealed(content) == content else None  # else it may hold the user's words
        start, end = generated.span() if generated else [len(_FRONT_MATTER.findall(card)[0])] * 2
        card = card[:start] + usage + card[end:]
    card += f"\nThis is an export of {'that' if path else 'a'} model {form}.\n\n"
    (folder / CARD).write_bytes(sealed(card.encode(errors="surrogateescape")))
    if curve := local_file(source, CURVE):
        (folder / CURVE).write_bytes(curve.read_bytes())
