"""A sentence embedder as a teacher or a student, and the task of learning its vectors."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.modeling_outputs import SequenceClassifierOutput

from pcgmlm_runtime import Predictor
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
_BATCH_CHARACTERS = 1500
_SETTINGS = "config_sentence_transformers.json"


class SquaredDistance(Loss):
    """Between the student's vectors and the teacher's, so that the two share one space."""

    def summed(self, logits: Tensor, targets: Targets) -> Tensor:
        return (logits - targets[SOFT_TARGETS]).square().sum() / self.label_variance

    def count(self, targets: Targets) -> int:
        return len(targets[SOFT_TARGETS])


class VectorMatching(Regression):
    name, pipeline = "embedding", "feature-extraction"


def _numbered(found: Tensor, expected: Sequence[float] | Tensor) -> np.ndarray:
    """Return a regression's outcomes."""
    return np.column_stack([np.arange(len(found)), found.numpy(), np.asarray(expected)])


class Embedder(Labeller):
    """A model of sentence-transformers. Its labelled examples are pairs of texts with a similarity."""

    embeds, has_states = True, False  # a student that also learns its tokens' states gives worse vectors
    kernels: Predictor | None = None

    def __init__(self, source: Checkpoint | str, device: torch.device) -> None:
        with as_usage_error(f"the embedder {source} cannot be opened with sentence-transformers", Exception):
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(str(source), device=str(device)).float()
        self.tokenizer, self.task, self.precision = self.model.tokenizer, VectorMatching(), "float32"
        self.name, self.names, self.hints = str(source), ["value"], Hints("regression")
        self.prompts = list(dict.fromkeys(["", *self.model.prompts.values()]))

    @property
    def normalizes(self) -> bool:
        return type(self.model[-1]).__name__ == "Normalize"

    def embedding_matrix(self) -> Tensor:
        return self.model[0].auto_model.get_input_embeddings().weight

    def usage_settings(self) -> dict[str, object]:
        """Return how the vectors are to be made and compared, which a student keeps."""
        return {name: getattr(self.model, name) for name in ("prompts", "default_prompt_name", "similarity_fn_name")}

    def in_precision(self, precision: str, examples: Sequence[Example]) -> Labeller:
        """In bfloat16 our kernels are twice as fast as sentence-transformers, for the embedders that they can run."""
        candidate = super().in_precision(precision, examples)
        if isinstance(candidate, Embedder) and candidate.precision == "bfloat16" and self.model.device.type == "cpu":
            with suppress(UsageError):
                candidate.kernels = Predictor(self.name, backend="kernels", precision=precision)
                candidate.kernels.prompt = ""  # the texts have theirs already
        return candidate

    def _logits(self, examples: Sequence[Example]) -> list[Tensor]:
        inputs = [example.as_input() for example in examples]
        if self.kernels is None:
            return self._answers(inputs)
        return [torch.tensor(answer["vector"]) for answer in self.kernels.answers(inputs)]

    def _answers(self, inputs: Sequence[Input]) -> list[Tensor]:
        """Encode in batches of similar lengths. Among phrases, one document would make a batch mostly padding."""
        order, vectors = sorted(range(len(inputs)), key=lambda i: -len(inputs[i].text)), dict[int, Tensor]()
        while order:
            count = 1 + _BATCH_CHARACTERS // (len(inputs[order[0]].text) + 10)
            if self.model.device.type != "cpu":  # where padding costs less than another call
                count = max(count, 32)
            batch, order = order[:count], order[count:]
            texts = [inputs[i].text for i in batch]
            found = self.model.encode(
                texts, prompt="", batch_size=count, convert_to_tensor=True, show_progress_bar=False
            )
            vectors.update(zip(batch, found.float().cpu(), strict=True))
        return [vectors[i] for i in range(len(inputs))]

    def scores(self, outcomes: np.ndarray) -> dict[str, float]:
        return {name: value for name, value in self.task.metrics(outcomes).items() if name != "mse"}

    def outcomes(self, examples: Sequence[Example]) -> np.ndarray:
        if examples[0].pair is None:
            raise UsageError("an embedder is scored on pairs of texts with a similarity; give --text_pair_column")
        prompt = self.model.prompts.get(self.model.default_prompt_name, "")
        sides = (
            [replace(each, text=f"{prompt}{getattr(each, side)}") for each in examples] for side in ("text", "pair")
        )
        found = self.model.similarity_pairwise(*(torch.stack(self._logits(side)) for side in sides))
        return _numbered(found, [as_number(each.label) or 0.0 for each in examples])

    def agreement(self, examples: Sequence[Example], teachers: Sequence[Tensor]) -> tuple[dict[str, float], list[str]]:
        """Correlate the two models' distances between all pairs of these texts, and compare their vectors for each."""
        own, other = (F.normalize(torch.stack([*each])) for each in (self._logits(examples), teachers))
        found = self.scores(_numbered(torch.pdist(own), torch.pdist(other))) | {
            "cosine": float((own * other).sum(1).mean())
        }
        warning = "the student's distances between texts hardly follow its teacher's; give it more text"
        return found, [warning] if found["pearson"] < _LEAST_CORRELATION else []


class EmbeddingModel(nn.Module):
    """The mean of an encoder's hidden states, projected into the teacher's space.

    Args:
        encoder: the student.
        teacher: whose settings the saved model gets.
        sample: some of the teacher's vectors. The last layer learns how a vector deviates from their mean, in units
            of their spread, so that one learning rate suits any teacher.
    """

    mean: Tensor
    spread: Tensor

    def __init__(self, encoder: PreTrainedModel, teacher: Embedder, sample: Tensor) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.normalizes, self.usage_settings = teacher.normalizes, teacher.usage_settings()
        self.linear = nn.Linear(encoder.config.hidden_size, sample.shape[1])
        self.register_buffer("mean", sample.mean(0))
        self.register_buffer("spread", sample.var(0).mean().sqrt())

    @property
    def device(self) -> torch.device:
        return self.linear.weight.device

    def gradient_checkpointing_enable(self, *args: object, **kwargs: object) -> None:
        self.base_model.gradient_checkpointing_enable(*args, **kwargs)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: object) -> SequenceClassifierOutput:
        hidden = self.base_model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask / attention_mask.sum(1, keepdim=True)
        vectors = self.mean + self.spread * self.linear((weights[:, None].to(hidden.dtype) @ hidden)[:, 0]).float()
        return SequenceClassifierOutput(logits=F.normalize(vectors) if self.normalizes else vectors)

    def save(self, folder: Path, tokenizer: PreTrainedTokenizerBase, length: int) -> None:
        """Write the model as sentence-transformers opens it."""
        self.base_model.should_save_on_this_rank = bool
        self.base_model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        UntrainedParts(files=self.files(length)).write(folder)

    def files(self, length: int) -> dict[str, bytes]:
        """Return the files that make the saved encoder this model in sentence-transformers."""
        width, own = self.linear.weight.shape
        kinds = ["Transformer", "Pooling", "Dense", *(["Normalize"] if self.normalizes else [])]
        modules = [
            {
                "idx": i,
                "name": str(i),
                "path": f"{i}_{kind}" if i else "",
                "type": f"sentence_transformers.models.{kind}",
            }
            for i, kind in enumerate(kinds)
        ]
        dense = {"in_features": own, "out_features": width, "activation_function": "torch.nn.modules.linear.Identity"}
        settings = {
            "modules.json": modules,
            _SETTINGS: self.usage_settings,
            "sentence_bert_config.json": {"max_seq_length": length},
            "1_Pooling/config.json": {"word_embedding_dimension": own, "pooling_mode_mean_tokens": True},
            "2_Dense/config.json": dense,
        }
        weight, bias = self.spread * self.linear.weight, self.mean + self.spread * self.linear.bias
        tensors = {"linear.weight": weight.detach().cpu(), "linear.bias": bias.detach().cpu()}
        files = {name: json.dumps(content, indent=2).encode() for name, content in settings.items()}
        return files | {"2_Dense/model.safetensors": save(tensors)}
