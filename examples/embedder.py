"""Train a sentence embedder with sentence-transformers, on CSV files of two sentences and a score from 0 to 5.

python examples/embedder.py MODEL TRAIN_CSV DEV_CSV
"""

import sys

from bm25 import bm25_scores
from datasets import load_dataset
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator
from sentence_transformers.sentence_transformer.losses import CosineSimilarityLoss

import hf_pcgmlm  # noqa: F401  registers our BERT

name, train_file, dev_file = sys.argv[1:]
files, columns = {"train": train_file, "dev": dev_file}, ["first", "second", "score"]
pairs = load_dataset("csv", data_files=files, column_names=columns, na_filter=False)
pairs = pairs.map(lambda pair: {"score": pair["score"] / 5})
judge = EmbeddingSimilarityEvaluator(*(list(pairs["dev"][column]) for column in columns))

model = SentenceTransformer(name)  # the mean of the tokens' states
before = judge(model)["spearman_cosine"]
args = SentenceTransformerTrainingArguments(
    "embedder", learning_rate=1e-3, warmup_steps=0.1, per_device_train_batch_size=32, save_strategy="no"
)
SentenceTransformerTrainer(model, args, pairs["train"], loss=CosineSimilarityLoss(model)).train()
model.save_pretrained("embedder")

first, second, scores = (list(pairs["dev"][column]) for column in columns)
both = bm25_scores(first + second, first + second)
baseline = both.diagonal(len(first)) / (both.diagonal()[: len(first)] * both.diagonal()[len(first) :] + 1e-9) ** 0.5
after = judge(model)["spearman_cosine"]
print(f"Spearman {before:.3f} before, {after:.3f} after; BM25, normalized: {spearmanr(baseline, scores)[0]:.3f}")
