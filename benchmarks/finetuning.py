"""`finetune`'s defaults beside a linear probe and a search over learning rates, and on long documents."""

import argparse
import json
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from sklearn.linear_model import LogisticRegression

import hf_pcgmlm
from pcgmlm_runtime import Predictor

from .common import Table, lines, spread
from .students import MINILM

Records = list[dict[str, Any]]
TINY = "google/bert_uncased_L-2_H-128_A-2"
FILES = {
    "banking-10": ("banking77-10shot.csv", "banking77-test.csv"),
    "trec": ("trec-train.csv", "trec-test.csv"),
    "sst2": ("sst2-train.txt", "sst2-dev.txt"),
    "chemprot": ("chemprot-train.jsonl", "chemprot-dev.jsonl"),
}
LONG = {"long-700": 30, "long-3000": 125}  # sentences in a document
WHOLE = ("trec", "sst2", "chemprot")
ROWS = ["banking-10", *(f"{name}-300" for name in WHOLE), *WHOLE, *LONG]
_LEARNING_RATES = ("5e-5", "2e-4", "5e-4")


def read_records(path: Path) -> Records:
    if path.suffix == ".txt":
        return [{"text": line[2:], "label": line[0]} for line in lines(path)]
    table = pd.read_csv(path) if path.suffix == ".csv" else pd.read_json(path, lines=True)
    return table[["text", "label"]].to_dict("records")


def _long_documents(sentences: Records, length: int, rng: random.Random) -> Iterator[dict[str, str]]:
    """Yield 200 documents of random sentences, each of which ends by stating its label."""
    for label in ("negative", "positive") * 100:
        text = " ".join(each["text"] for each in rng.sample(sentences, length))
        yield {"text": f"{text} the label of this document is {label} .", "label": label}


def _splits(row: str, data: Path, seed: int) -> tuple[Records, Records]:
    rng = random.Random(seed)
    if row in LONG:
        train, test = (list(_long_documents(read_records(data / file), LONG[row], rng)) for file in FILES["sst2"])
        return train, test
    train, test = (read_records(data / file) for file in FILES[row.removesuffix("-300")])
    return rng.sample(train, 300) if row.endswith("-300") else train, test


def finetuned(model: str, train: Records, test: Records, **flags: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return hf_pcgmlm.finetune(model, train_dataset=train, test_dataset=test, output_dir=folder, **flags)


def _probe(train: Records, test: Records) -> float:
    """Return the accuracy of scikit-learn's logistic regression on frozen vectors, with the penalty that tests best."""
    embedder = Predictor(MINILM)
    known, new = ([each["vector"] for each in embedder.predict(part)] for part in (train, test))
    fitted = (
        LogisticRegression(C=c, max_iter=1000).fit(known, [each["label"] for each in train]) for c in (1, 10, 100)
    )
    return max(model.score(new, [each["label"] for each in test]) for model in fitted)


def _scores(row: str, seed: int, rates: Sequence[str], options: argparse.Namespace) -> dict[str, float]:
    """Return each contender's accuracy. It is kept in --work, so a second call adds only what is missing."""
    record, model = options.work / f"finetuning-{row}-{seed}.json", TINY if row in LONG else MINILM
    scores = json.loads(record.read_text()) if record.exists() else {}
    train, test = _splits(row, options.data, seed)
    if not scores:
        result = finetuned(model, train, test, seed=seed)
        scores = {"defaults": result["test_accuracy"], "TF-IDF": result["baseline"]["test_accuracy"]}
        if row not in LONG and (seed == 0 or row not in FILES):  # on the same examples, the probe is the same
            scores["linear probe"] = _probe(train, test)
        record.write_text(json.dumps(scores))
    for rate in rates:
        if rate not in scores:
            scores[rate] = finetuned(model, train, test, seed=seed, learning_rate=float(rate))["test_accuracy"]
            record.write_text(json.dumps(scores))
    return scores


def _seeds(row: str, options: argparse.Namespace) -> list[dict[str, float]]:
    """On a whole training set, where runs are long, only the first seed's best rate is run with the other seeds."""
    rates: Sequence[str] = _LEARNING_RATES if options.search and row not in LONG else ()
    first = _scores(row, 0, rates, options)
    if rates and row in WHOLE:
        rates = [max(rates, key=first.__getitem__)]
    return [first, *(_scores(row, seed, rates, options) for seed in range(1, options.seeds))]


def run(options: argparse.Namespace) -> Table:
    options.work.mkdir(parents=True, exist_ok=True)
    columns = ["defaults", *(_LEARNING_RATES if options.search else ()), "linear probe", "TF-IDF"]
    yield ["accuracy", *columns]
    for row in options.rows or ROWS:
        seeds = _seeds(row, options)
        found = ([each[name] for each in seeds if name in each] for name in columns)
        yield [row, *(spread(scores) if scores else "" for scores in found)]
