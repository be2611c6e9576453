"""On Banking77: whether self-training hurts where the text is unlike the examples, and what soft labels are worth."""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import pandas as pd
from sklearn.linear_model import LogisticRegression

from hf_pcgmlm.commands.distill.data import sentences_of
from hf_pcgmlm.commands.distill.fitting import fit_head, frozen_teacher
from hf_pcgmlm.model.checkpoint import Checkpoint
from hf_pcgmlm.options.classifiers import DistillOptions
from hf_pcgmlm.readers.labelled.examples import Example
from pcgmlm_runtime import Predictor

from .common import Table, spread
from .finetuning import TINY, Records, finetuned, read_records
from .students import MINILM, WIKIPEDIA

_SHOTS, _TEXTS = 10, 3000  # labelled examples of each class; texts that a teacher labels
_LARGEST_TO_SMALLEST = 20  # of uneven classes


def _by_class(records: Records) -> dict[str, Records]:
    classes = defaultdict[str, Records](list)
    for record in records:
        classes[record["label"]].append(record)
    return classes


def _splits(data: Path, rng: random.Random) -> tuple[Records, Records, Records]:
    """Return ten examples of each class, the rest of the training set, and the test set."""
    train, test = (read_records(data / f"banking77-{split}.csv") for split in ("train", "test"))
    rng.shuffle(train)
    classes = _by_class(train).values()
    return [x for each in classes for x in each[:_SHOTS]], [x for each in classes for x in each[_SHOTS:]], test


def _thinned(records: Records, shares: dict[str, float]) -> Records:
    return [x for name, each in _by_class(records).items() for x in each[: round(shares[name] * len(each))]]


def _teacher_accuracy(few: Records, texts: list[str], test: Records, data: Path) -> float:
    """Fit MiniLM's head as `distill` does, with the time to self-train on all of the texts."""
    options = DistillOptions.of({"train_file": [str(data / "banking77-10shot.csv")], "seed": 0})  # for its classes
    teacher = frozen_teacher(Checkpoint(MINILM), options)
    assert teacher is not None
    train, scored = ([Example("", each["text"], None, each["label"]) for each in part] for part in (few, test))
    fit_head(teacher, train, {}, [Example("", text, None, "") for text in texts], seconds=3600)
    return teacher.scores(teacher.outcomes(scored))["accuracy"]


def _with_uneven_classes(data: Path, seed: int) -> list[float]:
    few, rest, test = _splits(data, rng := random.Random(seed))
    shares = {name: _LARGEST_TO_SMALLEST ** -rng.random() for name in _by_class(few)}
    texts, test = [each["text"] for each in _thinned(rest, shares)], _thinned(test, shares)
    return [_teacher_accuracy(few, some, test, data) for some in (texts, [])]


def _with_wikipedia(data: Path, seed: int) -> list[float]:
    few, rest, test = _splits(data, rng := random.Random(seed))
    articles = pd.read_json(data / WIKIPEDIA, lines=True, nrows=200)["text"]
    others = [sentence for article in articles for sentence in sentences_of(article)]
    texts = [each["text"] for each in rng.sample(rest, _TEXTS)] + rng.sample(others, _TEXTS)
    return [_teacher_accuracy(few, some, test, data) for some in (texts, [])]


def _with_probabilities(data: Path, seed: int) -> list[float]:
    """The teacher is scikit-learn's logistic regression on MiniLM's vectors."""
    few, rest, test = _splits(data, rng := random.Random(seed))
    texts, embedder = [each["text"] for each in rng.sample(rest, _TEXTS)], Predictor(MINILM)
    known, new = ([each["vector"] for each in embedder.predict(part)] for part in (few, texts))
    teacher = LogisticRegression(C=100, max_iter=1000).fit(known, [each["label"] for each in few])
    soft = [dict(zip(teacher.classes_.tolist(), row, strict=True)) for row in teacher.predict_proba(new).tolist()]
    sets = (
        [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
        for labels in (soft, teacher.predict(new).tolist())
    )
    return [finetuned(TINY, train, test, seed=seed)["test_accuracy"] for train in sets]


ROWS = {
    "self-training, with uneven classes": _with_uneven_classes,
    "self-training, with half of the text from Wikipedia": _with_wikipedia,
    "probabilities in place of labels": _with_probabilities,
}


def run(options: argparse.Namespace) -> Table:
    yield ["accuracy", "with it", "without it"]
    for name, measure in ROWS.items():
        seeds = [measure(options.data, seed) for seed in range(options.seeds)]
        yield [name, *map(spread, zip(*seeds, strict=True))]
