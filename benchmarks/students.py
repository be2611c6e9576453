"""Students beside their teachers. Every run is kept in --work, so a second call adds only the seeds that it lacks."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

import hf_pcgmlm
from hf_pcgmlm.commands.distill.progress import PROGRESS_FILE, Progress
from pcgmlm_runtime import Predictor

from .common import Table, in_fresh_process, lines, spread

MINILM, CASED, NER = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased", "dslim/bert-base-NER"
BIOMED, WIKIPEDIA = "biomed-train.jsonl.gz", "wikipedia-train.jsonl.gz"


@dataclass(frozen=True)
class Row:
    teacher: str
    budget: str
    metric: str  # a key of the student's scores, of its agreement, or of `search_scores`
    files: dict[str, str]  # distill's flags, and their files
    tuning: dict[str, Any] = field(default_factory=dict)  # finetune's flags, if the teacher is trained beforehand
    flags: dict[str, Any] = field(default_factory=dict)  # distill's, where the row is not about its defaults
    labels_once: bool = False  # whether later seeds continue from the first one's labelling, and are charged its time
    by_default: bool = True  # whether it runs without --rows


def _files(text: str, train: str, test: str) -> dict[str, str]:
    return {"unlabelled_file": text, "train_file": train, "test_file": test}


def _banking(**labelled: str) -> dict[str, str]:
    return {"unlabelled_file": "banking77-texts.txt", "test_file": "banking77-test.csv", **labelled}


_TWO_EPOCHS = {"num_train_epochs": 2, "learning_rate": 1e-4}
_SMALL_BATCHES = {"num_train_epochs": 3, "per_device_train_batch_size": 16}
_NCBI = _files(BIOMED, "ncbi-disease-train.tsv", "ncbi-disease-dev.tsv")
_BC5CDR = _files(BIOMED, "bc5cdr-train.tsv", "bc5cdr-dev.tsv")
ROWS = {
    "bc5cdr": Row(CASED, "15m", "test_entity_f1", _BC5CDR, _TWO_EPOCHS),
    "bc5cdr-whole": Row(CASED, "1h", "test_entity_f1", _BC5CDR),
    "ncbi": Row(CASED, "5m", "test_entity_f1", _NCBI, _TWO_EPOCHS),
    "ncbi-vocabulary": Row(CASED, "5m", "test_entity_f1", _NCBI, _TWO_EPOCHS, {"vocab_size": 16000}),
    "chemprot": Row(
        "google-bert/bert-base-uncased",
        "20m",
        "test_accuracy",
        _files(BIOMED, "chemprot-train.jsonl", "chemprot-last.jsonl"),
        _SMALL_BATCHES | {"learning_rate": 7e-5},
    ),
    "swahili": Row(
        "FacebookAI/xlm-roberta-base",
        "20m",
        "test_entity_f1",
        _files("swahili-news.jsonl.gz", "swahili-ner-train.txt", "swahili-ner-dev.txt"),
        _SMALL_BATCHES,
    ),
    "sick": Row(
        MINILM, "5m", "test_accuracy", {"train_file": "sick-train.csv", "test_file": "sick-dev.csv"}, _SMALL_BATCHES
    ),
    "ner": Row(NER, "10m", "entity_f1", {"unlabelled_file": WIKIPEDIA}),
    "ner-hour": Row(NER, "1h", "entity_f1", {"unlabelled_file": WIKIPEDIA}, labels_once=True),
    "ner-two-cores": Row(NER, "10m", "entity_f1", {"unlabelled_file": WIKIPEDIA}, labels_once=True, by_default=False),
    "stsb": Row(
        MINILM,
        "30m",
        "test_spearman",
        {"unlabelled_file": WIKIPEDIA, "test_file": "stsb-with-header.csv"},
        labels_once=True,
    ),
    "cranfield": Row(MINILM, "5m", "ndcg", {"unlabelled_file": "cranfield-texts.txt"}),
    "banking-10": Row(MINILM, "5m", "test_accuracy", _banking(train_file="banking77-10shot.csv")),
    "banking-5": Row(MINILM, "5m", "test_accuracy", _banking(train_file="banking77-5shot.csv")),
    "banking-names": Row(MINILM, "5m", "test_accuracy", _banking(labels="banking77-names.txt")),
    "trec-10": Row(MINILM, "5m", "test_accuracy", _files("trec-texts.txt", "trec-10shot.csv", "trec-test.csv")),
}


def _json_lines(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, lines(path)))


def write_derived_files(data: Path, work: Path) -> None:
    banking, trec = (pd.read_csv(data / f"{name}-train.csv") for name in ("banking77", "trec"))
    trec.groupby("label").head(10).to_csv(work / "trec-10shot.csv", index=False)
    derived = {
        "banking77-texts.txt": [" ".join(text.split()) for text in banking["text"]],
        "banking77-names.txt": sorted(set(banking["label"])),
        "trec-texts.txt": list(trec["text"]),
        "cranfield-texts.txt": [each["text"] for each in _json_lines(data / "cranfield-corpus.jsonl")],
        "stsb-with-header.csv": ["text,text_pair,label", *lines(data / "stsb-dev.csv")],
        "chemprot-last.jsonl": lines(data / "chemprot-dev.jsonl")[809:],  # settings were chosen on the others
    }
    for name, content in derived.items():
        (work / name).write_text("\n".join(content) + "\n", encoding="utf-8")


def search_scores(teacher: str, student: Path, data: Path) -> dict[str, float]:
    """Return nDCG@10 on Cranfield for each model, for the student's queries on the teacher's index, and for BM25."""
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.metrics import ndcg_score

    documents, queries = (_json_lines(data / f"cranfield-{name}.jsonl") for name in ("corpus", "queries"))
    documents = [each for each in documents if each["text"].strip()]
    relevant = np.array([[int(each["id"]) in query["relevant"] for each in documents] for query in queries])
    texts = [[each["text"] for each in part] for part in (queries, documents)]

    def vectors(model: str | Path) -> list[np.ndarray]:
        return [np.array([answer["vector"] for answer in Predictor(model).predict(part)]) for part in texts]

    (large_queries, large_index), (small_queries, small_index) = vectors(teacher), vectors(student)
    counter = CountVectorizer().fit(texts[1])
    asked, counts = (counter.transform(part).toarray() for part in texts)
    having, lengths = (counts > 0).sum(0), counts.sum(1, keepdims=True)
    saturated = counts * 2.2 / (counts + 1.2 * (0.25 + 0.75 * lengths / lengths.mean()))
    similarities = {
        "teacher_ndcg": large_queries @ large_index.T,
        "ndcg": small_queries @ small_index.T,
        "on the teacher's index": small_queries @ large_index.T,
        "BM25": asked @ (saturated * np.log(1 + (len(counts) - having + 0.5) / (having + 0.5))).T,
    }
    return {name: float(ndcg_score(relevant, scores, k=10)) for name, scores in similarities.items()}


def _train_teacher(row: Row, files: dict[str, Path], folder: Path) -> None:
    flags = {"train_file": files["train_file"], "validation_split_percentage": 0, **row.tuning}
    hf_pcgmlm.finetune(row.teacher, **flags, output_dir=folder, resume_from_checkpoint="auto")


@contextmanager
def _labelled_once(record: Path, folder: Path, seed: int) -> Iterator[None]:
    """Keep a run's progress from the end of its labelling in `record`, or have the run continue from that.

    No seed changes which texts are labelled, so a later seed would only repeat the same work.
    """
    if record.exists():
        done = json.loads(record.read_text())
        done["options"]["seed"] = seed
        folder.mkdir(exist_ok=True)
        (folder / PROGRESS_FILE).write_text(json.dumps(done))
    save = Progress.save

    def save_and_keep(progress: Progress, **results: object) -> None:
        save(progress, **results)
        if "taught_texts" in results and not record.exists():
            record.write_text(json.dumps(progress.done))

    with patch.object(Progress, "save", save_and_keep):
        yield


def _distill(name: str, teacher: str, files: dict[str, Path], seed: int, folder: Path, data: Path) -> dict[str, Any]:
    """Each run pays for all of its labels: it has a cache of its own, or is charged the time that they took."""
    row = ROWS[name]
    cache = folder.with_name(f"{name if row.labels_once else folder.name}-cache")
    with _labelled_once(cache / "progress.json", folder, seed) if row.labels_once else nullcontext():
        flags = {"budget": row.budget, "seed": seed, "cache_dir": cache, **row.flags}
        result = dict(hf_pcgmlm.distill(teacher, **files, **flags, output_dir=folder))
    return result | {"search": search_scores(teacher, folder, data) if name == "cranfield" else {}}


def _result(name: str, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    row, work, record = ROWS[name], options.work, options.work / f"{name}-{seed}.json"
    if not record.exists():
        files = {flag: (work if (work / file).exists() else options.data) / file for flag, file in row.files.items()}
        teacher = work / f"{name.partition('-')[0]}-teacher" if row.tuning else row.teacher
        if row.tuning and not (Path(teacher) / "README.md").exists():
            in_fresh_process(_train_teacher, row, files, teacher)
        result = in_fresh_process(_distill, name, str(teacher), files, seed, work / f"{name}-{seed}", options.data)
        record.write_text(json.dumps(result, default=str))
    return json.loads(record.read_text())


def _cells(name: str, results: list[dict[str, Any]]) -> list[str]:
    def scores(of: Callable[[dict[str, Any]], dict[str, float]], key: str = ROWS[name].metric) -> str:
        return spread([of(each)[key] for each in results]) if key in of(results[0]) else ""

    both = results[0]["teacher"], results[0]["student"]
    others = {key: scores(lambda run: run["search"], key) for key in ("on the teacher's index", "BM25")}
    others["TF-IDF"] = scores(lambda run: run["baseline"])
    return [
        name,
        ROWS[name].budget,
        scores(lambda run: run["teacher"]["scores"]) or scores(lambda run: run["search"], "teacher_ndcg"),
        scores(lambda run: run["agreement"] | run["student"]["scores"] | run["search"]),
        "; ".join(f"{key} {value}" for key, value in others.items() if value),
        ", ".join(f"{each['parameters'] / 1e6:.1f}M" for each in both),
        ", ".join(f"{each['texts_per_second']:,.0f}" for each in both),
    ]


def run(options: argparse.Namespace) -> Table:
    options.work.mkdir(parents=True, exist_ok=True)
    write_derived_files(options.data, options.work)
    yield ["task", "budget", "teacher", "student", "beside them", "parameters", "texts per second"]
    for name in options.rows or [name for name, row in ROWS.items() if row.by_default]:
        yield _cells(name, [_result(name, seed, options) for seed in range(options.seeds)])
