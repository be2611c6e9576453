"""A sentence embedder as a teacher or a student, and the task of learning its vectors."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput

from pcgmlm_runtime.encoding import Input

from ...errors import UsageError, as_usage_error
from ...model.checkpoint import Checkpoint
from ...model.untrained import UntrainedParts
from ...readers.labelled.cells import as_number
from ...readers.labelled.examples import Example
from ...readers.labelled.layout import Hints
from ...tasks.losses import SOFT_TARGETS, Loss, Targets
from ...tasks.sequence_classification import Regression
from .labeller import Labeller

_LEAST_CORRELATION = 0.1  # of a student that has learnt something
_SCALE = 10.0  # of the cosines, before the softmax


class InBatchCrossEntropy(Loss):
    """A student learns to pick each text's vector among the teacher's for a batch, as the teacher's own would.

    Under a squared error, a small model would keep a text's topic and lose what tells it from similar texts.
    """

    def summed(self, logits: Tensor, targets: Targets) -> Tensor:
        wanted = targets[SOFT_TARGETS]
        own, teachers = (_SCALE * vectors @ wanted.T for vectors in (logits, wanted))
        return F.cross_entropy(own, teachers.softmax(-1), reduction="sum")

    def count(self, targets: Targets) -> int:
        return len(targets[SOFT_TARGETS])


class VectorMatching(Regression):
    loss = InBatchCrossEntropy()
    name, pipeline = "embedding", "feature-extraction"

    def __init__(self, centre: Tensor | float = 0.0) -> None:
        self.centre = centre  # the teacher's mean vector, which tells no texts apart

    def soft_targets(self, logits: Tensor) -> Tensor:
        return F.normalize(logits - self.centre, dim=-1)


class Embedder(Labeller):
    """A model of sentence-transformers. Its labelled examples are pairs of texts with a similarity."""

    embeds = True

    def __init__(self, source: Checkpoint | str, device: torch.device) -> None:
        with as_usage_error(f"the embedder {source} cannot be opened with sentence-transformers", Exception):
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(str(source), device=str(device)).float()
        self.tokenizer, self.task, self.precision = self.model.tokenizer, VectorMatching(), "float32"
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


_HALF_WEIGHT = 3e-3  # the frequency at which a token counts half (Arora, Liang and Ma, 2017)
_RIDGE, _ITERATIONS, _MOST_TEXTS, _TEXTS_FOR_AXES = 0.3, 10, 200_000, 10_000
_EMBEDDING_NORM, _OUTPUT_GAIN = 2.3, 3.0  # they change no output, and set how far a step moves these weights


def _ridge(inputs: csr_array, targets: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """Return the weights that map the inputs to the targets, drawn towards `prior`, by conjugate gradients."""

    def operator(function: Callable[[np.ndarray], np.ndarray]) -> LinearOperator:
        return LinearOperator((prior.size,) * 2, lambda x: function(x.reshape(prior.shape)).ravel(), dtype=prior.dtype)

    gram, diagonal = operator(lambda x: inputs.T @ (inputs @ x) + _RIDGE * x), (inputs * inputs).sum(0) + _RIDGE
    wanted, scaling = (inputs.T @ targets + _RIDGE * prior).ravel(), operator(lambda x: x / diagonal[:, None])
    return cg(gram, wanted, prior.ravel(), maxiter=_ITERATIONS, M=scaling)[0].reshape(prior.shape)


class EmbeddingModel(nn.Module):
    """The mean of an encoder's hidden states, projected to the teacher's width and normalized."""

    def __init__(self, encoder: PreTrainedModel, width: int) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.linear = nn.Linear(encoder.config.hidden_size, width)

    @property
    def device(self) -> torch.device:
        return self.linear.weight.device

    def forward(self, attention_mask: Tensor, **inputs: Any) -> SequenceClassifierOutput:
        hidden = self.base_model(input_ids=inputs["input_ids"], attention_mask=attention_mask).last_hidden_state
        vectors = self.linear((hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))
        return SequenceClassifierOutput(logits=F.normalize(vectors))

    @torch.no_grad()
    def fit_token_vectors(self, sequences: Sequence[dict], alone: Tensor, special_ids: list[int]) -> None:
        """Make a new ModernBERT give a weighted sum of token vectors, fitted to the sequences' target vectors.

        Args:
            sequences: each has `input_ids`, and its target as `soft_targets`.
            alone: the target of each token as a text by itself, which a token keeps if the sequences lack it.
            special_ids: these get no weight.
        """
        rows, width = [each["input_ids"] for each in sequences[:_MOST_TEXTS]], self.config.hidden_size
        ids, starts = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
        weights = _HALF_WEIGHT / (_HALF_WEIGHT + np.bincount(ids, minlength=len(alone)) / len(ids))
        weights[special_ids] = 0
        bags = csr_array((weights[ids], ids, starts), (len(rows), len(alone)))
        bags = csr_array(bags / np.sqrt((bags * bags).sum(1) + 0.01)[:, None]).astype(np.float32)
        vectors = _ridge(bags, np.stack([each[SOFT_TARGETS] for each in sequences[:_MOST_TEXTS]]), alone.numpy())
        _, spreads, axes = torch.linalg.svd(torch.from_numpy(bags[:_TEXTS_FOR_AXES] @ vectors), full_matrices=False)
        spreads, axes = spreads[: width - 2].clamp(min=0.1 * spreads[0]), axes[: width - 2]
        lengths = torch.from_numpy(weights).float()[:, None]
        whitened = F.normalize(torch.from_numpy(vectors) @ axes.T / spreads) * lengths
        # A LayerNorm removes the mean and the length. So the vectors lie across the direction of the mean, and one
        # more direction, which the output ignores, makes them all equally long.
        basis = torch.linalg.qr(torch.cat([torch.ones(width, 1), torch.randn(width, len(axes) + 1)], 1))[0][:, 1:]
        filled = torch.cat([whitened, (1 - lengths**2).sqrt()], 1)
        self.base_model.get_input_embeddings().weight.copy_(_EMBEDDING_NORM * filled @ basis.T)
        self.linear.weight.copy_(_OUTPUT_GAIN * axes.T @ basis[:, :-1].T)
        self.linear.bias.zero_()
        for layer in self.base_model.layers:  # they add nothing at first
            layer.attn.Wo.weight.zero_()
            layer.mlp.Wo.weight.zero_()

    def save(self, folder: Path, tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        """Write the model as sentence-transformers opens it."""
        self.base_model.should_save_on_this_rank = bool
        self.base_model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        UntrainedParts(files=self.files(length)).write(folder)

    def files(self, length: int) -> dict[str, bytes]:
        """Return the files that make the saved encoder this model in sentence-transformers."""
        width, own = self.linear.weight.shape
        modules = [
            {
                "idx": i,
                "name": str(i),
                "path": f"{i}_{kind}" if i else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for i, kind in enumerate(["Transformer", "Pooling", "Dense", "Normalize"])
        ]
        dense = {"in_features": own, "out_features": width, "activation_function": "torch.nn.modules.linear.Identity"}
        settings = {
            "modules.json": modules,
            "sentence_bert_config.json": {"max_seq_length": length},
            "1_Pooling/config.json": {"word_embedding_dimension": own, "pooling_mode_mean_tokens": True},
            "2_Dense/config.json": dense,
        }
        tensors = {name: x.cpu() for name, x in self.linear.state_dict(prefix="linear.").items()}
        files = {name: json.dumps(content, indent=2).encode() for name, content in settings.items()}
        return files | {"2_Dense/model.safetensors": save(tensors)}
