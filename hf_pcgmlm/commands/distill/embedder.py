"""A sentence embedder as a teacher or a trained student, and the task of learning its vectors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pcgmlm_runtime.encoding import Input

from ...data.labelled.cells import as_number
from ...data.labelled.examples import Example
from ...data.labelled.layout import Hints
from ...errors import UsageError, as_usage_error
from ...model.io.loading import ModelSource
from ...tasks.regression import Regression
from .labeller import Labeller

_LEAST_CORRELATION = 0.1  # of a student that has learnt something
_SCALE = 10.0  # of the cosines, before the softmax


class Embedding(Regression):
    """A student learns to pick each text's vector among the teacher's for a batch, as the teacher's own would.

    Under a squared error, a small model would keep a text's topic and lose what tells it from similar texts.
    """

    name, pipeline = "embedding", "feature-extraction"

    def __init__(self, centre: Tensor | float = 0.0) -> None:
        self.centre = centre  # the teacher's mean vector, which tells no texts apart

    def soft_targets(self, logits: Tensor) -> Tensor:
        return F.normalize(logits - self.centre, dim=-1)

    def summed_loss(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        own, teachers = (_SCALE * vectors @ targets.T for vectors in (logits, targets))
        return F.cross_entropy(own, teachers.softmax(-1), reduction="sum") * targets.shape[1]


class Embedder(Labeller):
    """A model of sentence-transformers. Its labelled examples are pairs of texts with a similarity."""

    embeds = True

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        with as_usage_error(f"the embedder {source} cannot be opened with sentence-transformers", Exception):
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(str(source), device=str(device)).float()
        self.tokenizer, self.task, self.precision = self.model.tokenizer, Embedding(), "float32"
        self.names, self.hints = ["value"], Hints("regression")

    def _outputs(self, examples: Sequence[Example]) -> list[Tensor]:
        return self._answers([example.as_input() for example in examples])

    def _answers(self, inputs: Sequence[Input]) -> list[Tensor]:
        texts = [each.text for each in inputs]
        return list(self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False).float().cpu())

    def _correlations(self, found: Tensor, expected: Sequence[float] | Tensor) -> dict[str, float]:
        metrics = self.task.metrics(np.column_stack([np.arange(len(found)), found.numpy(), np.asarray(expected)]))
        return {name: value for name, value in metrics.items() if name != "mse"}

    def scores(self, examples: Sequence[Example]) -> dict[str, float]:
        if examples[0].pair is None:
            raise UsageError("an embedder is scored on pairs of texts with a similarity; give --text_pair_column")
        sides = examples, [replace(each, text=each.pair or "") for each in examples]
        one, other = (torch.stack(self.outputs(side)) for side in sides)
        return self._correlations(F.cosine_similarity(one, other), [as_number(each.label) or 0.0 for each in examples])

    def agreement(self, examples: Sequence[Example], teachers: Sequence[Tensor]) -> tuple[dict[str, float], list[str]]:
        """Correlate the two models' distances between all pairs of these texts."""
        own, other = (torch.pdist(F.normalize(torch.stack([*each]))) for each in (self.outputs(examples), teachers))
        found = self._correlations(own, other)
        warning = "the student's distances between texts hardly follow its teacher's; give it more text"
        return found, [warning] if found["pearson"] < _LEAST_CORRELATION else []
