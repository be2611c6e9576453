"""Sentence embeddings by mean pooling, and how alike each text is to the first.

python examples/embeddings.py sentence-transformers/all-MiniLM-L6-v2 "A cat sleeps." "A kitten naps." "Stocks fell."
"""

import sys

import torch
from transformers import AutoTokenizer

from hf_pcgmlm import PCGBertModel

name, *texts = sys.argv[1:]
batch = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
with torch.no_grad():
    hidden = PCGBertModel.from_pretrained(name, add_pooling_layer=False)(**batch).last_hidden_state  # (B, T, D)
vectors = torch.nn.functional.normalize((hidden * batch["attention_mask"][..., None]).sum(1))
for similarity, text in zip(vectors @ vectors[0], texts, strict=True):
    print(f"{similarity:.4f} {text!r}")
