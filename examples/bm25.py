"""BM25, the word-matching baseline that embedder.py and reranker.py are scored beside."""

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer  # installed with sentence-transformers


def bm25_scores(queries, texts, k1=1.2, b=0.75):
    """Each query's score for each text."""
    words = CountVectorizer()
    weights = (counts := words.fit_transform(texts)).tocoo().astype(float)
    lengths, containing = np.asarray(counts.sum(1)).ravel(), np.bincount(weights.col)
    rarity = np.log(1 + (len(texts) - containing + 0.5) / (containing + 0.5))
    damping = k1 * (1 - b + b * lengths / lengths.mean())
    weights.data = rarity[weights.col] * weights.data * (k1 + 1) / (weights.data + damping[weights.row])
    return (words.transform(queries) @ weights.T).toarray()
