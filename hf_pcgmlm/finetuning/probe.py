"""A classifier's head as a logistic regression on the frozen encoder: a linear probe.

Fine-tuning that starts from one keeps what the encoder knows. From a random head, the first steps distort the encoder
before the head can use it (Kumar et al., 2022).
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from pcgmlm_runtime.description import Kind
from pcgmlm_runtime.embedding import EmbedderModules
from pcgmlm_runtime.settings import REGRESSION

from ..errors import UsageError
from ..model.checkpoint import Checkpoint
from ..model.heads import output_layer
from ..tasks import task_named
from ..tasks.base import Task, Tokenized
from ..tasks.losses import LABELS, SOFT_TARGETS, Loss
from ..training.evaluation import eval_mode
from .models import predictor_of, sequence_logits

_BERT_LAYOUTS = ("bert", "pcg-bert", "roberta", "xlm-roberta", "camembert")
_AVERAGING_GAIN = 8.0  # of each of the two matrices that the mean passes, so that it drowns the residual
_LINEAR_RANGE = 0.25  # the deviation of the pooler's inputs, at which tanh is nearly linear


def pools_by_mean(source: Checkpoint) -> bool:
    """Return whether this is a sentence embedder that was trained on the mean of its tokens."""
    if source.description.kind is Kind.EMBEDDER:
        with suppress(UsageError):  # it has modules that we do not know
            return EmbedderModules.read(source.name, source.config, source.file).poolings == ["mean"]
    return False


@torch.no_grad()
def use_mean_pooling(model: PreTrainedModel) -> None:
    """Have a new classifier's head read the mean of the tokens, in a way that plain transformers can open.

    BERT's classifier reads the first token, so it gets one more layer, whose attention is even and so gives the mean.
    The zeros in that layer get no gradient, and stay.
    """
    config: PreTrainedConfig = model.config
    if config.model_type == "modernbert":
        config.classifier_pooling = "mean"
    if config.model_type not in _BERT_LAYOUTS:
        return
    layers, identity = model.base_model.encoder.layer, torch.eye(config.hidden_size)
    layers.append(layer := copy.deepcopy(layers[-1]))
    config.num_hidden_layers += 1
    for name, parameter in layer.named_parameters():
        parameter.fill_(1.0 if name.endswith("LayerNorm.weight") else 0.0)
    for linear in layer.attention.self.value, layer.attention.output.dense:
        linear.weight.copy_(_AVERAGING_GAIN * identity)
    pooler = model.base_model.pooler or model.classifier  # RoBERTa has it in its head
    pooler.dense.weight.copy_(_LINEAR_RANGE * identity)
    pooler.dense.bias.zero_()


def head_inputs(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, sequences: Tokenized) -> Tensor:
    """Return what the output layer gets for each sequence. A long one gets the mean over its chunks."""
    with eval_mode(model), output_layer(model).register_forward_hook(lambda _, inputs, __: inputs[0]):
        return torch.stack(list(sequence_logits(predictor_of(model, tokenizer, task_named(REGRESSION)), sequences)))


def soft_targets_of(task: Task, sequences: Tokenized, labels: int) -> Tensor:
    """Return each sequence's probabilities, which are 0 and 1 unless it has its own."""
    if SOFT_TARGETS in sequences[0]:
        return torch.stack([torch.as_tensor(each[SOFT_TARGETS]) for each in sequences]).float()
    targets = torch.stack([task.targets(each[LABELS], labels) for each in sequences])
    return targets if targets.is_floating_point() else F.one_hot(targets, labels).float()


_ITERATIONS, _FOLDS = 25, 3
_INVERSE_PENALTIES = (100.0, 10.0, 1.0)  # scikit-learn's C, for vectors of length 1


class Probe:
    """A logistic regression on vectors, which it centres and scales as `sample` needs."""

    def __init__(self, loss: Loss, sample: Tensor, inverse_penalty: float = _INVERSE_PENALTIES[0]) -> None:
        self.loss, self.inverse_penalty, self.mean = replace(loss, smoothing=0.0), inverse_penalty, sample.mean(0)
        # Where the vectors hardly differ, a head that magnified their differences would make fine-tuning unstable.
        spread, length = (float(each.norm(dim=1).mean()) for each in (sample - self.mean, sample))
        self.scale = max(spread, length / 2) or 1.0
        self.weights: Tensor | None = None  # (width + 1, labels); the last row is the bias

    def _prepared(self, vectors: Tensor) -> Tensor:
        return F.pad((vectors - self.mean) / self.scale, (0, 1), value=1.0)

    def logits(self, vectors: Tensor) -> Tensor:
        assert self.weights is not None
        return self._prepared(vectors) @ self.weights

    def error(self, vectors: Tensor, targets: Tensor) -> float:
        return float(self.loss.summed(self.logits(vectors) + self._offset, {SOFT_TARGETS: targets}))

    @property
    def _offset(self) -> Tensor:
        return torch.as_tensor(self.loss.logit_offset).cpu()

    def fit(self, vectors: Tensor, targets: Tensor) -> "Probe":
        """Fit by L-BFGS, from the last fit if there is one. With one label, a row's sum is that example's weight."""
        inputs = self._prepared(vectors)
        start = torch.zeros(inputs.shape[1], targets.shape[1]) if self.weights is None else self.weights
        weights = nn.Parameter(start.clone())
        optimizer = torch.optim.LBFGS([weights], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            total = self.loss.summed(inputs @ weights + self._offset, {SOFT_TARGETS: targets})
            total = total + weights[:-1].square().sum() / (2 * self.inverse_penalty)
            total.backward()
            return total

        optimizer.step(objective)
        self.weights = weights.detach()
        return self

    @torch.no_grad()
    def store_in(self, model: PreTrainedModel) -> None:
        assert self.weights is not None
        layer, weight = output_layer(model), self.weights[:-1].T / self.scale
        layer.weight.copy_(weight)
        layer.bias.copy_(self.weights[-1] - weight @ self.mean)


def fitted_probe(loss: Loss, vectors: Tensor, targets: Tensor) -> Probe:
    """Return a probe with the penalty that cross-validation prefers."""
    new = partial(Probe, loss, vectors)
    folds = torch.empty(len(vectors), dtype=torch.long)
    folds[targets.argmax(1).argsort(stable=True)] = torch.arange(len(vectors)) % _FOLDS  # each has every class

    def held_out_error(inverse_penalty: float) -> float:
        splits = [folds == fold for fold in range(_FOLDS)]
        return sum(new(inverse_penalty).fit(vectors[~x], targets[~x]).error(vectors[x], targets[x]) for x in splits)

    best = min(_INVERSE_PENALTIES, key=held_out_error) if len(vectors) >= 2 * _FOLDS else _INVERSE_PENALTIES[0]
    return new(best).fit(vectors, targets)


_MOST_EXAMPLES, _EXAMPLES_PER_LABEL = 1000, 30  # that a probe is fitted to: the greater of the two


def start_from_probe(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, task: Task, loss: Loss, train: Sequence[dict]
) -> None:
    """Set the model's output layer to a probe that is fitted to an even sample of the training set."""
    labels = model.config.num_labels
    sample = train[:: 1 + (len(train) - 1) // max(_MOST_EXAMPLES, _EXAMPLES_PER_LABEL * min(labels, 200))]
    fitted_probe(loss, head_inputs(model, tokenizer, sample), soft_targets_of(task, sample, labels)).store_in(model)
