"""The masked-LM metric for `evaluate.load(hf_pcgmlm.MASKED_LM_METRIC)`.

`evaluate` copies this file out of the package, so its imports are absolute.
"""

import datasets
import evaluate
import numpy as np
import torch
from numpy.typing import ArrayLike

from hf_pcgmlm.errors import UsageError
from hf_pcgmlm.masking.recipe import IGNORE
from hf_pcgmlm.training.objectives import MetricSums, token_scores


def _tensor(values: ArrayLike) -> torch.Tensor:
    return values.detach() if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))


class MaskedLM(evaluate.Metric):
    """Loss, perplexity, and top-1 and top-5 accuracy over the labels other than -100."""

    def _info(self) -> evaluate.MetricInfo:
        # What is stored for a label is its loss and its rank, not a vocabulary's worth of logits.
        stored = {"predictions": datasets.List(datasets.Value("float64")), "references": datasets.Value("int64")}
        return evaluate.MetricInfo(
            description="Loss, perplexity, and top-1 and top-5 accuracy of a masked LM, weighted by token.",
            citation="",
            inputs_description="predictions: logits of shape (..., vocab). references: labels of shape (...).",
            features=datasets.Features(stored),
        )

    def add_batch(self, *, predictions: ArrayLike = (), references: ArrayLike = (), **kwargs: object) -> None:
        """Add logits of shape (..., vocab) and their labels."""
        logits, labels = _tensor(predictions), _tensor(references)
        if logits.shape[:-1] != labels.shape:
            raise UsageError(f"logits of shape {tuple(logits.shape)} do not go with labels of {tuple(labels.shape)}")
        logits, labels = logits[labels != IGNORE], labels[labels != IGNORE].long()
        if len(outside := labels[(labels < 0) | (labels >= logits.shape[-1])]):
            raise UsageError(f"the label {int(outside[0])} lies outside the {logits.shape[-1]} logits")
        scores = torch.stack(token_scores(logits, labels.to(logits.device)), 1).tolist()
        # An entry that is always ignored keeps a batch without labels from being empty, which `evaluate` cannot store.
        super().add_batch(predictions=[[0.0, 0.0], *scores], references=[IGNORE, *labels.tolist()], **kwargs)

    def add(self, *, prediction: ArrayLike = (), reference: ArrayLike = (), **kwargs: object) -> None:
        """Add one example's logits and labels."""
        self.add_batch(predictions=_tensor(prediction)[None], references=_tensor(reference)[None], **kwargs)

    def _compute(self, predictions: list[list[float]], references: list[int]) -> dict[str, float]:
        scores = np.array(predictions[:])[np.array(references[:]) != IGNORE]
        sums = MetricSums()
        sums.add_scores(scores[:, 0], scores[:, 1])
        return sums.report()
