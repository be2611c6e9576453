"""ELECTRA (Clark et al., 2020): a small masked LM proposes tokens, and the encoder says which were replaced."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils import ModelOutput

from ...errors import UsageError
from ...pcg32 import PCG32, hash_ints, row_keys, to_word
from ..layout import Layout, send
from ..ops.choice import ops_for
from ..ops.linear import project
from ..ops.loss import at_least_float32, cross_entropy, denominator
from ..packed import BOUNDS, IGNORE, Inputs, Limits, Request, lay_out
from .config import PCGBertConfig
from .layers import Predictions, Stack
from .models import PCGBertModel, PCGBertPreTrainedModel

ELECTRA_FIELDS = ("generator_size", "discriminator_weight", "sample_seed")
_SAMPLE_BLOCK = 128


@dataclass
class ElectraOutput(ModelOutput):
    loss: Tensor | None = None  # mlm_loss + weight * discriminator_loss
    logits: Tensor | None = None  # (B, T); above 0 means "replaced"
    mlm_loss: Tensor | None = None
    discriminator_loss: Tensor | None = None
    generator_logits: Tensor | None = None  # (labelled positions, vocab); in eval mode only
    corrupted_ids: Tensor | None = None  # (B, T): what the discriminator read
    replaced: Tensor | None = None  # (B, T)
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None


def generator_config(config: PCGBertConfig) -> PCGBertConfig:
    """As deep as the discriminator, and `generator_size` times as wide."""
    if not 0 < config.generator_size <= 1:
        raise UsageError(f"generator_size must lie above 0 and at most at 1, got {config.generator_size}")
    small = copy.deepcopy(config)
    small.num_attention_heads = max(1, round(config.num_attention_heads * config.generator_size))
    small.hidden_size = small.num_attention_heads * max(
        1, round(config.hidden_size * config.generator_size / small.num_attention_heads)
    )
    small.intermediate_size = max(1, round(config.intermediate_size * config.generator_size))
    return small


class Generator(nn.Module):
    """A masked LM that reads the discriminator's embeddings, and decodes with the same embedding matrix."""

    def __init__(self, config: PCGBertConfig, words: nn.Embedding) -> None:
        super().__init__()
        small = generator_config(config)
        self.embeddings_project = nn.Linear(config.hidden_size, small.hidden_size)
        self.encoder = Stack(small)
        self.predictions = Predictions(config, words)
        self.predictions.transform.dense = nn.Linear(small.hidden_size, config.hidden_size)


class DiscriminatorHead(nn.Module):
    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__()
        self.dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.dense_prediction = nn.Linear(config.hidden_size, 1)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.dense_prediction(F.gelu(project(self.dense, hidden)))


@dataclass
class Prepared:
    """The part of a step that runs on the host. A data loader computes it, or else the forward pass does."""

    generator: Layout
    discriminator: Layout
    labelled: Tensor  # the flat positions of the labels
    draws: Tensor  # a uniform for each

    def sent(self, device: torch.device) -> "Prepared":
        layouts = self.generator.sent(device), self.discriminator.sent(device)
        return Prepared(*layouts, send(self.labelled, device), send(self.draws, device))


def uniforms(ids: np.ndarray, labels: np.ndarray, real: np.ndarray, seed: int) -> list[float]:
    """One uniform draw for each label. Each sequence has a generator keyed by the seed and its masked tokens.

    So there is no state to save, and the samples do not depend on how sequences are split among batches or ranks.
    """
    keys = row_keys(to_word(hash_ints(seed)), np.hstack([ids, labels]), np.hstack([real, real]) != 0)
    streams = (PCG32(key).substream("sample") for key in keys.tolist())
    return [rng.uniform() for rng, count in zip(streams, (labels != IGNORE).sum(1), strict=True) for _ in range(count)]


@torch.compiler.disable
def prepare(inputs: Inputs, labels: Tensor, limits: Limits, seed: int, device: torch.device | None = None) -> Prepared:
    assert inputs.input_ids is not None
    mask, starts = inputs.attention_mask, inputs.starts()
    columns = [inputs.input_ids, labels, torch.ones_like(labels) if mask is None else mask != 0]
    host = torch.stack([x.long() for x in (*columns, *([] if starts is None else [starts]))]).cpu().numpy()
    sequences = [host] if starts is None else np.split(host.reshape(4, 1, -1), np.flatnonzero(host[3])[1:], axis=2)
    draws = [draw for ids, targets, real, *_ in sequences for draw in uniforms(ids, targets, real, seed)]
    dtype = torch.float32 if (device or inputs.device).type == "mps" else torch.float64
    return Prepared(
        lay_out(inputs, limits, Request(labels != IGNORE, labels, only=True), device),
        lay_out(inputs, limits, Request(), device),
        torch.from_numpy(np.flatnonzero(host[1] != IGNORE)).to(inputs.device),
        torch.tensor(draws, dtype=dtype).to(inputs.device),
    )


@torch.compiler.disable
@torch.no_grad()
def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample a token at each position, by inverting its distribution function at that position's uniform draw."""
    samples = []
    for block, uniform in zip(logits.split(_SAMPLE_BLOCK), draws.split(_SAMPLE_BLOCK), strict=True):
        totals = at_least_float32(block).softmax(-1).cumsum(-1)
        marks = uniform.to(totals.dtype)[:, None] * totals[:, -1:]
        samples.append(torch.searchsorted(totals, marks, right=True)[:, 0].clamp_(max=logits.shape[-1] - 1))
    return torch.cat(samples)


class PCGElectraForPreTraining(PCGBertPreTrainedModel):
    """ELECTRA's generator and discriminator, which train together on the batches of `PCGMLMCollator`.

    Args:
        config: describes the discriminator, which is `.bert`. Three more fields apply: `generator_size` (0.25),
            `discriminator_weight` (50) and `sample_seed` (by default `init_seed`, or else torch's seed).

    Examples:
        >>> model = PCGElectraForPreTraining(PCGBertConfig(vocab_size=len(tok)))
        >>> loss = model(**PCGMLMCollator(tok)(examples)).loss
    """

    _tied_weights_keys = {
        "generator.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "generator.predictions.decoder.bias": "generator.predictions.bias",
    }

    def __init__(self, config: PCGBertConfig) -> None:
        super().__init__(config)
        seed = torch.initial_seed() if getattr(config, "init_seed", None) is None else config.init_seed
        for name, default in zip(ELECTRA_FIELDS, (0.25, 50.0, seed), strict=True):
            setattr(config, name, getattr(config, name, default))
        self.bert = PCGBertModel(config, add_pooling_layer=False)
        self.discriminator_predictions = DiscriminatorHead(config)
        self.generator = Generator(config, self.bert.embeddings.word_embeddings)
        self.loss_type = "ForMaskedLM"  # Trainer takes "ForPreTraining" for a loss that shifts its labels
        self.post_init()

    def get_output_embeddings(self) -> nn.Linear:
        return self.generator.predictions.decoder

    def set_output_embeddings(self, new_embeddings: nn.Linear) -> None:
        self.generator.predictions.decoder = new_embeddings
        self.generator.predictions.bias = new_embeddings.bias

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        num_items_in_batch: Tensor | float | None = None,
        num_tokens_in_batch: Tensor | float | None = None,
        prepared: Prepared | None = None,
        **kwargs: Any,
    ) -> ElectraOutput:
        """Without labels, the discriminator classifies `input_ids` as they are.

        Args:
            num_items_in_batch: the labels in the whole step, which divide the MLM loss.
            num_tokens_in_batch: the real tokens in the whole step, which divide the binary loss. `PCGMLMTrainer` gives
                both. With only the first, this batch's share of the labels stands for its share of the tokens.
        """
        inputs = Inputs(input_ids, attention_mask, token_type_ids, position_ids, None, kwargs.get(BOUNDS))
        if labels is None:
            encoded = self._encode(inputs, Request(), kwargs)
            logits = encoded.layout.unpack(self.discriminator_predictions(encoded.tokens))[..., 0]
            return self._output(ElectraOutput, encoded, kwargs, logits=logits)

        labelled = labels != IGNORE
        real = torch.ones_like(labelled) if attention_mask is None else attention_mask != 0
        prepared = prepared or prepare(inputs, labels, self.bert.limits(), self.config.sample_seed)
        layout, ops = prepared.generator, ops_for(self)
        narrow = ops.project(self.generator.embeddings_project, self.bert.embeddings(inputs, layout, ops))
        proposal = self.generator.encoder(narrow, layout, False, False, ops)
        proposals = self.generator.predictions(proposal.tokens)
        mlm_loss = cross_entropy(proposals, proposal.select(labels), num_items_in_batch)

        samples = sample(proposals, prepared.draws).to(input_ids.dtype)
        corrupted = input_ids.flatten().index_copy(0, prepared.labelled, samples).view_as(labels)
        replaced = labelled & (corrupted != labels)
        encoded = self._encode(replace(inputs, input_ids=corrupted), Request(), kwargs, layout=prepared.discriminator)
        logits = encoded.layout.unpack(self.discriminator_predictions(encoded.tokens))[..., 0]
        exact = at_least_float32(logits)
        summed = F.binary_cross_entropy_with_logits(
            exact, replaced.to(exact.dtype), real.to(exact.dtype), reduction="sum"
        )
        binary_loss = summed / denominator(num_tokens_in_batch, real.sum(), logits.device)
        if num_tokens_in_batch is None and num_items_in_batch is not None:
            binary_loss = binary_loss * labelled.sum() / denominator(num_items_in_batch, 0, logits.device)
        return self._output(
            ElectraOutput,
            encoded,
            kwargs,
            loss=mlm_loss + self.config.discriminator_weight * binary_loss,
            logits=logits,
            mlm_loss=mlm_loss.detach(),
            discriminator_loss=binary_loss.detach(),
            generator_logits=None if self.training else proposals,
            corrupted_ids=corrupted,
            replaced=replaced,
        )
