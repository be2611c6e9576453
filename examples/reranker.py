"""Train a retriever and its reranker with sentence-transformers, on JSON lines with a `question` and its `text`.

python examples/reranker.py MODEL TRAIN_JSONL TEST_JSONL

The reranker learns from the wrong answers that the retriever ranks highest, since those are the ones that it will meet.
Its score is added to the retriever's, with a weight that is chosen on training questions that neither has learnt.
"""

import sys

import numpy as np
from bm25 import bm25_scores
from datasets import Dataset, load_dataset
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import set_seed

import hf_pcgmlm  # noqa: F401  registers our BERT

LENGTH, WRONG, RERANKED = 128, 3, 10
SETTINGS = {"learning_rate": 5e-4, "warmup_steps": 0.1, "per_device_train_batch_size": 32, "save_strategy": "no"}

name, train_file, test_file = sys.argv[1:]
labelled, test = (load_dataset("json", data_files=file, split="train") for file in (train_file, test_file))
train, validation = labelled.select_columns(["question", "text"]).train_test_split(0.15, seed=0).values()
texts = list(dict.fromkeys([*labelled["text"], *test["text"]]))  # the collection that is searched
set_seed(0)

retriever = SentenceTransformer(name)
retriever.max_seq_length = min(LENGTH, retriever.max_seq_length)
args = SentenceTransformerTrainingArguments("retriever", batch_sampler="no_duplicates", **SETTINGS)
SentenceTransformerTrainer(retriever, args, train, loss=MultipleNegativesRankingLoss(retriever)).train()
retriever.save_pretrained("retriever")
vectors = retriever.encode(texts, normalize_embeddings=True)


def retrieve(records):
    """Each question's similarity to each text."""
    return retriever.encode(list(records["question"]), normalize_embeddings=True) @ vectors.T


pairs, learnt = [], set(train["text"])
for record, scores in zip(train, retrieve(train), strict=True):
    wrong = [texts[i] for i in np.argsort(-scores) if texts[i] in learnt and texts[i] != record["text"]][:WRONG]
    pairs += [{**record, "text": text, "label": float(text == record["text"])} for text in [record["text"], *wrong]]
reranker = CrossEncoder(name, num_labels=1, max_length=retriever.max_seq_length)
args = CrossEncoderTrainingArguments("reranker", num_train_epochs=2, **SETTINGS)
CrossEncoderTrainer(reranker, args, Dataset.from_list(pairs), loss=BinaryCrossEntropyLoss(reranker)).train()
reranker.save_pretrained("reranker")


def both_scores(records):
    """The retriever's scores, and for its best texts the reranker's, from 0 to 1."""
    first = retrieve(records)
    second = np.zeros_like(first)
    for question, row, best in zip(records["question"], second, np.argsort(-first)[:, :RERANKED], strict=True):
        row[best] = reranker.predict([(question, texts[i]) for i in best], show_progress_bar=False)
    return first, second


def mean_reciprocal_rank(records, scores):
    right = scores[range(len(records)), [texts.index(text) for text in records["text"]]]
    return np.mean(1 / (scores >= right[:, None]).sum(1))


first, second = both_scores(validation)
weight = max([0, 0.03, 0.1, 0.3, 1, 3], key=lambda weight: mean_reciprocal_rank(validation, first + weight * second))
first, second = both_scores(test)
found = {"BM25": bm25_scores(test["question"], texts), "retriever": first, "reranked": first + weight * second}
print(f"The reranker's weight is {weight}. Mean reciprocal rank among {len(texts):,} texts:")
print(", ".join(f"{name} {mean_reciprocal_rank(test, scores):.3f}" for name, scores in found.items()))
