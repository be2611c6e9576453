"""Sentence embedders as teachers and as students. A student learns its teacher's vectors as a regression."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

from ...data.labelled.examples import Example
from ...data.labelled.layout import Hints
from ...errors import UsageError, as_usage_error
from ...model.io.loading import ModelSource
from ...tasks.regression import Regression
from .predictor import Predictor


class Embedder(Predictor):
    """A model of sentence-transformers. Its labelled examples are pairs of texts with a similarity."""

    embeds = True

    def __init__(self, source: ModelSource, device: torch.device) -> None:
        with as_usage_error(f"the embedder {source} cannot be opened with sentence-transformers", Exception):
            from sentence_transformers import SentenceTransformer

            self.model = SentenceTransformer(str(source), device=str(device)).float()
        self.tokenizer, self.task, self.precision = self.model.tokenizer, Regression(), "float32"
        self.names, self.hints = ["value"], Hints("regression")

    def _outputs(self, examples: Sequence[Example]) -> list[Tensor]:
        texts = [str(example.text) for example in examples]
        return list(self.model.encode(texts, convert_to_tensor=True, show_progress_bar=False).float().cpu())

    def _answers(self, texts: Sequence[Example]) -> Sequence[object]:
        return self._outputs(texts)

    def scores(self, examples: Sequence[Example]) -> dict[str, float]:
        if examples[0].pair is None:
            raise UsageError("an embedder is scored on pairs of texts with a similarity; give --text_pair_column")
        sides = examples, [replace(each, text=each.pair or "") for each in examples]
        one, other = (torch.stack(self.outputs(side)) for side in sides)
        cosines = F.cosine_similarity(one, other).tolist()
        outcomes = np.array([(i, cosines[i], float(str(each.label))) for i, each in enumerate(examples)])
        return {name: value for name, value in self.task.metrics(outcomes).items() if name != "mse"}

    def agreement(self, examples: Sequence[Example], teachers: Sequence[Tensor]) -> dict[str, float]:
        cosines = F.cosine_similarity(torch.stack(self.outputs(examples)), torch.stack(list(teachers)))
        return {"cosine_similarity": float(cosines.mean())}

    def only_answer(self, outputs: Sequence[Tensor]) -> str | None:
        return None if torch.stack(list(outputs)).std(0).any() else "of one vector"


class EmbeddingModel(nn.Module):
    """The mean of an encoder's hidden states, projected to the teacher's width, and normalized if the teacher's is."""

    def __init__(self, encoder: PreTrainedModel, vectors: Tensor) -> None:
        super().__init__()
        self.base_model, self.config = encoder, encoder.config
        self.linear = nn.Linear(encoder.config.hidden_size, vectors.shape[1])
        self.normalizes = bool((vectors.norm(dim=1) - 1).abs().max() < 0.01)
        self.scale = float(vectors.square().mean().sqrt())  # the layer learns values of about 1

    @property
    def device(self) -> torch.device:
        return self.linear.weight.device

    def forward(self, attention_mask: Tensor, **inputs: Any) -> SequenceClassifierOutput:
        hidden = self.base_model(input_ids=inputs["input_ids"], attention_mask=attention_mask).last_hidden_state
        vectors = self.linear((hidden * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True))
        return SequenceClassifierOutput(logits=(F.normalize(vectors) if self.normalizes else vectors * self.scale))

    def files(self, length: int, similarity: str) -> dict[str, bytes]:
        """Return the files that make the saved encoder this model in sentence-transformers."""
        kinds, (width, own) = (
            ["Transformer", "Pooling", "Dense", *["Normalize"] * self.normalizes],
            self.linear.weight.shape,
        )
        modules = [
            {"idx": i, "name": str(i), "path": f"{i}_{kind}" * bool(i), "type": f"sentence_transformers.models.{kind}"}
            for i, kind in enumerate(kinds)
        ]
        dense = {"in_features": own, "out_features": width, "activation_function": "torch.nn.modules.linear.Identity"}
        settings = {
            "modules.json": modules,
            "sentence_bert_config.json": {"max_seq_length": length},
            "config_sentence_transformers.json": {"similarity_fn_name": similarity},
            "1_Pooling/config.json": {"word_embedding_dimension": own, "pooling_mode_mean_tokens": True},
            "2_Dense/config.json": dense,
        }
        tensors = {name: self.scale * x.cpu() for name, x in self.linear.state_dict(prefix="linear.").items()}
        files = {name: json.dumps(content, indent=2).encode() for name, content in settings.items()}
        return files | {"2_Dense/model.safetensors": save(tensors)}
