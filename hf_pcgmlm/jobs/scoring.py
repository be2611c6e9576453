"""The pseudo-log-likelihood of texts and of files' documents: what `pcgmlm score` runs."""

from collections.abc import Sequence
from typing import Any

from ..data.reading.documents import Tally, check_not_empty, located_documents
from ..data.reading.options import ReadOptions
from ..data.reading.sources import file_parts
from ..paths import Source
from .inference import TextTooLong, pseudo_log_likelihood
from .models import open_pretrained


def score_texts(
    model: Source, texts: Sequence[Source], within_word: bool, batch_size: int, **reading: Any
) -> tuple[list[dict[str, Any]], dict[str, dict[str, int]]]:
    """A string is a text, and a `Path` a file of them. Returns each text with its score, and what each file skipped."""
    read, skipped = ReadOptions(**reading), {}
    located: list[tuple[str, Any]] = []
    for text in texts:
        if isinstance(text, str):
            located.append(("the text", text))
            continue
        parts, tally = file_parts(text, read), Tally()
        located += [(part.where(at), found) for part, at, found in located_documents(parts, read.text_column, tally)]
        check_not_empty(parts, tally)
        if +tally.skipped:
            skipped[str(text)] = dict(tally.skipped)
    places, documents = zip(*located, strict=True)
    try:
        scores = pseudo_log_likelihood(*open_pretrained(model), documents, within_word, batch_size=batch_size)
    except TextTooLong as error:
        raise ValueError(f"{places[error.index]} {error.problem}") from error
    return [{"text": text, "score": score} for text, score in zip(documents, scores, strict=True)], skipped
