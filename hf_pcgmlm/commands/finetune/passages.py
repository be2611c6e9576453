"""Short extra examples that show a classifier where to look in long documents.

One sentence among thousands of tokens gives so weak a gradient that a model memorizes a small training set before it
finds that sentence. Counting finds it at once.
"""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array

from pcgmlm_runtime.encoding import POOLED_LENGTH

from ...data.windows import WINDOWS
from ...tasks.base import Task

_LONG = 4 * POOLED_LENGTH  # tokens
_LEAST_CHI_SQUARED = 25  # which one of 30,000 tokens reaches by chance less than once in 50 data sets
_MOST_LABELS = 100  # the commonest are looked at


def _chi_squared(sequences: list[dict], task: Task, num_labels: int) -> np.ndarray:
    """Return for each token id how strongly its presence in a document goes with any one label."""
    targets = torch.stack([task.targets(each["labels"], num_labels) for each in sequences])
    targets = (targets if targets.is_floating_point() else F.one_hot(targets)).view(len(sequences), -1).double()
    labels = targets[:, targets.sum(0).argsort(descending=True, stable=True)[:_MOST_LABELS]].numpy()
    distinct = [np.unique(each["input_ids"]) for each in sequences]
    ids, starts = np.concatenate(distinct), np.cumsum([0, *map(len, distinct)])
    presence, counts = csr_array((np.ones(len(ids)), ids, starts)), np.bincount(ids)
    covariances = presence.T @ ((labels - labels.mean(0)) / (labels.std(0) + 1e-12))
    return (covariances**2).max(1) / (counts * (1 - counts / len(sequences)) + 1) * (counts >= 5)


def key_passages(sequences: list[dict], task: Task, num_labels: int) -> list[dict]:
    """Return a window of each long text, around its token that tells the most about the labels, if one does."""
    long = [each for each in sequences if len(each["input_ids"]) > _LONG]
    scores, passages, room = _chi_squared(sequences, task, num_labels) if long else np.zeros(0), [], POOLED_LENGTH - 2
    for number, each in enumerate(long):
        own = scores[each["input_ids"][1:-1]]
        if own.max() >= _LEAST_CHI_SQUARED:  # the token takes another place in each window, as it will later
            start = 1 + int(np.clip(own.argmax() - 8 - 37 * number % (room - 16), 0, len(own) - room))
            inputs = {name: x for name, x in each.items() if name not in (WINDOWS, "labels")}
            cut = {name: [x[0], *x[start : start + room], x[-1]] for name, x in inputs.items()}
            passages.append({**cut, "labels": each["labels"]})
    return passages
