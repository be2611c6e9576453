"""The pseudo-log-likelihood of texts and of files' documents: what `pcgmlm score` runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ...config.reading import ReadOptions
from ...data.reading.columns import cell, column_names, find_column
from ...data.reading.documents import ReadCounts, as_text, check_not_empty, located_documents, sampled
from ...data.reading.sources import file_parts
from ...errors import UsageError
from ...utils.paths import Paths, Source
from ..build.pretrained import load_pretrained
from .fill import TextTooLong, pseudo_log_likelihood

_GROUPS = ("group", "linguistics_term", "UID")  # the first of these columns that a file of pairs has
_TIE = 1e-4  # nats: the same tokens in another batch may differ by rounding


def _scores(model: Source, located: list[tuple[str, Any]], within_word: bool, batch_size: int) -> list[float]:
    places, texts = zip(*located, strict=True)
    try:
        return pseudo_log_likelihood(*load_pretrained(model), texts, within_word, batch_size=batch_size)
    except TextTooLong as error:
        raise UsageError(f"{places[error.index]} {error.problem}") from error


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
        parts, tally = file_parts(text, read), ReadCounts()
        located += [(part.where(at), found) for part, at, found in located_documents(parts, read.text_column, tally)]
        check_not_empty(parts, tally)
        if +tally.skipped:
            skipped[str(text)] = dict(tally.skipped)
    scores = _scores(model, located, within_word, batch_size)
    return [{"text": text, "score": score} for (_, text), score in zip(located, scores, strict=True)], skipped


def score_pairs(
    model: Source, files: Paths, within_word: bool = False, *, batch_size: int = 32, **reading: Any
) -> dict[str, Any]:
    """Run `pcgmlm score --pairs`: the share of pairs in which `sentence_good` scores above `sentence_bad`."""
    parts, tally = file_parts(files, ReadOptions(**reading)), ReadCounts()
    located, groups = [], []
    for part in parts:
        sample, records = sampled(part, tally)
        sides = [
            find_column(sample, f"sentence_{side}", part, "a renamed column") for side in ("good", "bad") if sample
        ]
        group = next((name for name in _GROUPS if name in column_names(sample)), "")
        for record in records:
            texts = [as_text(cell(record.values, side) or "", part, record) for side in sides]
            if any(texts) and not all(texts):
                raise UsageError(f"{part.where(record)}: one sentence of the pair is missing")
            located += [(part.where(record), text) for text in texts if text]
            groups += [str(cell(record.values, group) or "")] if any(texts) else []
            tally.skipped["empty"] += not any(texts)
    tally.documents = len(groups)
    check_not_empty(parts, tally)
    scores, wins = _scores(model, located, within_word, batch_size), defaultdict(list)
    for name, good, bad in zip(groups, scores[::2], scores[1::2], strict=True):
        wins[name].append(good > bad + _TIE)
    shares = {name: {"pairs": len(won), "accuracy": sum(won) / len(won)} for name, won in sorted(wins.items()) if name}
    accuracy = sum(map(sum, wins.values())) / len(groups)
    return {"pairs": len(groups), "accuracy": accuracy, "groups": shares, "skipped": dict(+tally.skipped)}
