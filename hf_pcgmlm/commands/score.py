"""The pseudo-log-likelihood of texts and of files' documents: what `pcgmlm score` runs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypedDict

from pcgmlm_runtime.files import Source

from ..config.reading import ReadOptions
from ..data.reading.columns import cell, column_names, find_column
from ..data.reading.documents import ReadCounts, as_text, check_not_empty, read_documents, sampled
from ..data.reading.records import plain_name
from ..data.reading.sources import file_parts
from ..errors import UsageError
from ..model.io.loading import ModelSource
from ..utils.paths import Paths
from .common.objects import Data, Model, as_data, as_models, restoring_process_state
from .common.pretrained import load_pretrained
from .fill import pseudo_log_likelihood

_GROUPS = ("group", "linguisticsterm", "uid")  # the first of these columns that a file has groups its pairs
_SIDES = ("sentence_good", "sentence_bad")
_TIE = 1e-4  # nats: the same tokens in another batch may differ by rounding


class GroupAccuracy(TypedDict):
    pairs: int
    accuracy: float


class PairScores(GroupAccuracy):
    groups: dict[str, GroupAccuracy]
    skipped: dict[str, int]


def score_texts(
    model: ModelSource, texts: Sequence[Source], within_word: bool, batch_size: int, **reading: Any
) -> tuple[list[dict[str, object]], dict[str, dict[str, int]]]:
    """A string is a text, and a `Path` a file of them. Returns each text with its score, and what each file skipped."""
    read, skipped = ReadOptions(**reading), {}
    found: list[Any] = []
    for text in texts:
        if isinstance(text, str):
            found.append(text)
            continue
        parts, counts = file_parts(text, read), ReadCounts()
        found += read_documents(parts, read.text_column, counts)
        if +counts.skipped:
            skipped[str(text)] = dict(counts.skipped)
    scores = pseudo_log_likelihood(*load_pretrained(model), found, within_word, batch_size=batch_size)
    return [{"text": text, "score": score} for text, score in zip(found, scores, strict=True)], skipped


@restoring_process_state()
def score_pairs(
    model: Model, files: Paths | Data, within_word: bool = False, *, batch_size: int = 32, **reading: Any
) -> PairScores:
    """Measure how often a masked LM prefers the acceptable sentence of a minimal pair, as `pcgmlm score --pairs` does.

    Args:
        model: a folder, a name on the Hub, a model object or an earlier result.
        files: tables with the columns `sentence_good` and `sentence_bad`, and optionally `group`.
        within_word: see `pseudo_log_likelihood`.
        batch_size: how many masked copies run at once.
        **reading: the flags that say how to read the files, such as `delimiter`.

    Returns:
        The number of `pairs` and their `accuracy`, the same for each of the `groups`, and what was `skipped`.

    Examples:
        >>> accuracy = score_pairs("ckpt", "blimp.jsonl")["accuracy"]
    """
    (source,) = as_models([model], reading)
    parts, counts = file_parts(as_data(files), ReadOptions(**reading)), ReadCounts()
    sentences, groups, wins = list[str](), [], defaultdict(list)
    for part in parts:
        sample, records = sampled(part, counts)
        sides = [find_column(sample, name, part, "a renamed column") for name in _SIDES if sample]
        group = next((name for name in _GROUPS if name in map(plain_name, column_names(sample))), "")
        for record in records:
            texts = [as_text(cell(record.values, side) or "", record) for side in sides]
            if any(texts) and not all(texts):
                raise UsageError(f"{record.where}: one sentence of the pair is missing")
            sentences += filter(None, texts)
            groups += [str(cell(record.values, group) or "")] if any(texts) else []
            counts.skipped["empty"] += not any(texts)
    counts.documents = len(groups)
    check_not_empty(parts, counts)
    scores = pseudo_log_likelihood(*load_pretrained(source), sentences, within_word, batch_size=batch_size)
    for name, good, bad in zip(groups, scores[::2], scores[1::2], strict=True):
        wins[name].append(good > bad + _TIE)
    by_group = {name: GroupAccuracy(pairs=len(w), accuracy=sum(w) / len(w)) for name, w in sorted(wins.items()) if name}
    accuracy = sum(map(sum, wins.values())) / len(groups)
    return {"pairs": len(groups), "accuracy": accuracy, "groups": by_group, "skipped": dict(+counts.skipped)}
