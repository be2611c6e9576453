"""TF-IDF with logistic regression: what a few lines of scikit-learn reach on the same examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from pcgmlm_runtime.settings import MULTI_LABEL, SINGLE_LABEL

from ..readers.labelled.examples import Example, text_of
from ..reports.summary import BASELINE, metric_name
from ..tasks.base import Task
from ..tasks.losses import LABELS

_SECONDS_PER_CHARACTER, _SECONDS_PER_CHARACTER_AND_LABEL = 4e-6, 1.5e-7  # of one core, roughly
_MOST_SECONDS, _BUDGET_SHARE = 120, 0.1
_CERTAIN = 30.0  # the logit of a label that all training examples have


def _logits(train: Sequence[Example], names: Sequence[str], scored: Sequence[Example]) -> np.ndarray:
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow to import
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_union

    vectorizer = make_union(
        TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), sublinear_tf=True),
    )
    known, new = vectorizer.fit_transform(list(map(text_of, train))), vectorizer.transform(list(map(text_of, scored)))
    logits = np.empty((len(scored), len(names)), np.float32)
    for column, name in enumerate(names):
        has_label = np.array([name in example.labels for example in train])
        if has_label.all() or not has_label.any():
            logits[:, column] = _CERTAIN if has_label.all() else -_CERTAIN
            continue
        model = LogisticRegression(C=30, solver="liblinear", dual=True, max_iter=1000, random_state=0)
        logits[:, column] = model.fit(known, has_label).decision_function(new)
    return logits


def baseline_scores(
    task: Task, train: Sequence[Example], scored: Mapping[str, Sequence[Example]], names: list[str], budget: float
) -> dict[str, float]:
    """Return the metrics on each scored set, under keys such as `test_accuracy`.

    There are none unless the task gives labels to whole texts, and fitting takes a small part of the budget's seconds.
    """
    every = [example for examples in scored.values() for example in examples]
    characters = sum(len(text_of(example)) for example in [*train, *every])
    seconds = characters * (_SECONDS_PER_CHARACTER + len(names) * _SECONDS_PER_CHARACTER_AND_LABEL)
    is_affordable = seconds <= min(_MOST_SECONDS, _BUDGET_SHARE * budget)
    if not (train and every and is_affordable and task.name in (SINGLE_LABEL, MULTI_LABEL)):
        return {}
    ids, scores = {name: i for i, name in enumerate(names)}, dict[str, float]()
    each_sets = torch.from_numpy(_logits(train, names, every)).split(list(map(len, scored.values())))
    for (split, examples), logits in zip(scored.items(), each_sets, strict=True):
        if examples:
            outcomes = task.outcomes(logits, [{LABELS: task.target(each, ids)} for each in examples], names)
            scores |= {f"{split}_{name}": value for name, value in task.metrics(outcomes).items()}
    return scores


def baseline_warnings(task: Task, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> list[str]:
    """Warn if the model does not beat the baseline on the test set, or without one on the validation set."""
    keys = [key for split in ("test", "eval") if (key := f"{split}_{task.headline_metric}") in baseline]
    if not keys or keys[0] not in metrics or metrics[keys[0]] > baseline[keys[0]] or metrics[keys[0]] == 1:
        return []
    remedy = "start from a stronger model, or give more examples"
    return [f"the model does not beat {BASELINE} in {metric_name(keys[0])}; {remedy}"]
