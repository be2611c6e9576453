"""Train a reranker with sentence-transformers, on JSON lines with a `question` and the `text` that answers it.

python examples/reranker.py MODEL TRAIN_JSONL TEST_JSONL
"""

import random
import sys

from datasets import Dataset, load_dataset
from sentence_transformers import CrossEncoder, CrossEncoderTrainer, CrossEncoderTrainingArguments
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from transformers import set_seed

import hf_pcgmlm  # noqa: F401  registers our BERT

name, train_file, test_file = sys.argv[1:]
train, test = (load_dataset("json", data_files=file, split="train").to_list() for file in (train_file, test_file))
set_seed(0)


def candidates(record, records, wrong):
    """The right text first."""
    return [record["text"], *(other["text"] for other in random.sample([r for r in records if r is not record], wrong))]


def mean_reciprocal_rank(model):
    ranks = ([hit["corpus_id"] for hit in model.rank(question, texts[::-1])].index(9) + 1 for question, texts in trials)
    return sum(1 / rank for rank in ranks) / len(trials)


trials = [(record["question"], candidates(record, test, 9)) for record in test]
pairs = [
    {"question": record["question"], "text": text, "label": float(place == 0)}
    for record in train
    for place, text in enumerate(candidates(record, train, 3))
]
model = CrossEncoder(name, num_labels=1, max_length=64)
before = mean_reciprocal_rank(model)
args = CrossEncoderTrainingArguments(
    "reranker", learning_rate=5e-4, warmup_steps=0.1, per_device_train_batch_size=32, save_strategy="no"
)
CrossEncoderTrainer(model, args, Dataset.from_list(pairs), loss=BinaryCrossEntropyLoss(model)).train()
model.save_pretrained("reranker")
print(f"MRR among ten texts {before:.3f} before, {mean_reciprocal_rank(model):.3f} after")
