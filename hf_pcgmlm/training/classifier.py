"""The trainer of `pcgmlm finetune`. It scores its model with the runtime's `Predictor`, as `eval` does."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    EvalPrediction,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from pcgmlm_runtime import Predictor
from pcgmlm_runtime.loading import Model
from pcgmlm_runtime.settings import TAGGING

from ..data.collators.classifier import padded_inputs
from ..data.tokenizing.encoder import TextEncoder
from ..data.tokenizing.vocabulary import special_ids
from ..data.windows import WINDOWS, from_dicts, pooled, windows_of
from ..masking.recipe import IGNORE
from ..model.base import PackedModel
from ..model.io.onnx_runtime import OnnxModel
from ..model.torch_backend import TorchBackend
from ..objectives.base import Batch
from ..tasks.base import Sequences, Task
from ..utils.attributes import replaced
from ..utils.environment import ONEDNN_CACHES, environment_defaults
from .base import BaseTrainer
from .evaluation import eval_mode
from .loader import Collate

_COUNTS = "window_counts"  # in a batch with a long text: how many rows each example takes
_SCORED_AT_ONCE = 1024  # sequences


def predictor_of(model: Any, tokenizer: Tokenizer, task: Task, **options: Any) -> Predictor:
    """Return a `Predictor` for a classifier in memory, which must be in eval mode when that is called."""
    config = copy.copy(model.config)  # until the model is saved, this names the class that it started from
    config.architectures, config.problem_type = [task.model_class.__name__], task.name
    backend = model.backend if isinstance(model, OnnxModel) else TorchBackend(model, tokenizer)
    return Predictor(Model(config, TextEncoder(tokenizer), backend), **options)


def sequence_logits(predictor: Predictor, data: Sequences) -> Iterator[Tensor]:
    """Yield the (labels,) or (tokens, labels) logits of each sequence that is tokenized already."""
    for start in range(0, len(data), _SCORED_AT_ONCE):
        sequences = from_dicts(list(data[start : start + _SCORED_AT_ONCE]))
        logits = torch.from_numpy(predictor.logits(sequences))
        yield from logits.split(sequences.lengths.tolist()) if predictor.settings.task == TAGGING else logits


def _padded(rows: Iterable[Tensor]) -> Tensor:
    tensors = list(rows)
    return pad_sequence(tensors, True, IGNORE) if tensors[0].ndim else torch.stack(tensors)


def _collate(task: Task, tokenizer: Tokenizer, num_labels: int, examples: Sequences) -> Batch:
    """Give each window of a long text a row, and each example its targets. An array holds a teacher's targets."""
    cut, labels = list(map(windows_of, examples)), [each["labels"] for each in examples]
    batch = padded_inputs(tokenizer, [window for each in cut for window, _ in each])
    batch["labels"] = _padded(
        torch.tensor(x) if isinstance(x, np.ndarray) else task.targets(x, num_labels) for x in labels
    )
    return batch | ({_COUNTS: torch.tensor(list(map(len, cut)))} if len(batch["input_ids"]) > len(cut) else {})


class StopEarly(TrainerCallback):
    """Ends a run whose best model is `patience` evaluations old. It keeps no state, so a resume ends at the same step.

    A model that starts slowly may score alike for a while, so the first half of the run always trains.
    """

    def __init__(self, patience: int) -> None:
        self.patience = patience

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        evaluated = [entry["step"] for entry in state.log_history if "eval_loss" in entry]
        since_best = sum(step > (state.best_global_step or 0) for step in evaluated)
        control.should_training_stop |= since_best >= self.patience and 2 * state.global_step >= state.max_steps

    on_train_begin = on_save


class ClassifierTrainer(BaseTrainer):
    """Trains with the task's loss, and reports the task's metrics.

    Args:
        task: the task, as the model does it.
        names: the model's labels, and then those that only the validation or the test set has.
        fingerprint: identifies the data for a resume.
        logit_offset: is added to the logits in the training loss, so that rare labels get a wider margin.
        label_scale: the deviation of a regression's labels, by whose square the loss is divided.
        token_dropout: the share of the input tokens that training replaces by the mask token.
    """

    outcomes: np.ndarray  # of the last evaluation

    def __init__(
        self,
        task: Task,
        names: list[str],
        fingerprint: str,
        logit_offset: Tensor | None = None,
        label_scale: float | None = None,
        token_dropout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        tokenizer, self._num_labels = kwargs["processing_class"], kwargs["model"].config.num_labels
        collator = partial(_collate, task, tokenizer, self._num_labels)
        own_loss = any(WINDOWS in x or isinstance(x["labels"], np.ndarray) for x in kwargs["train_dataset"])
        own_loss |= bool(logit_offset is not None or label_scale or kwargs["args"].label_smoothing_factor)
        with replaced(kwargs["args"], label_smoothing_factor=0.0):  # the task smooths; Trainer cannot for each task
            super().__init__(
                data_collator=Collate(collator, {*tokenizer.model_input_names, "labels", WINDOWS}),
                compute_loss_func=self._training_loss if own_loss else None,
                **kwargs,
            )
        self.args.remove_unused_columns = False  # `Collate` does that, and keeps the windows
        self._task, self._names, self._fingerprint, self._token_dropout = task, names, fingerprint, token_dropout
        self._logit_offset = 0.0 if logit_offset is None else logit_offset.to(self.args.device)
        self._label_variance = (label_scale or 1.0) ** 2
        self._special_ids = torch.tensor(special_ids(tokenizer), device=self.args.device)
        if not isinstance(self.model, PackedModel):
            self.model_accepts_loss_kwargs = False  # transformers' classifiers take num_items_in_batch, and ignore it

    def _training_loss(self, outputs: Any, labels: Tensor, num_items_in_batch: Tensor | None = None) -> Tensor:
        logits = outputs.logits.float()
        if self._counts is not None:
            logits = torch.stack([pooled(each, self.model.config) for each in logits.split(self._counts.tolist())])
        loss = self._task.summed_loss(logits + self._logit_offset, labels, self.args.label_smoothing_factor)
        return loss / self._label_variance / (labels.numel() if num_items_in_batch is None else num_items_in_batch)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | None = None) -> Tensor:
        self._counts = inputs.pop(_COUNTS, None)
        if self._token_dropout:
            ids = inputs["input_ids"].to(self.args.device)
            dropped = torch.rand(ids.shape, device=ids.device) < self._token_dropout
            dropped &= ~torch.isin(ids, self._special_ids)
            inputs = {**inputs, "input_ids": ids.masked_fill(dropped, self.processing_class.mask_token_id)}
        return super().training_step(model, inputs, num_items_in_batch)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        return DataLoader(self.eval_dataset if eval_dataset is None else eval_dataset)

    @cached_property
    def _predictor(self) -> Predictor:
        return predictor_of(self.model, self.processing_class, self._task, batch_size=self.args.eval_batch_size)

    def score(
        self, sequences: Sequences, compute_metrics: Callable[[EvalPrediction], Any] | None = None
    ) -> dict[str, float]:
        """Return the loss and the metrics. Every rank scores every sequence, and keeps no logits but for the user's."""
        task, losses, kept = self._task, np.zeros(2), list[tuple[Tensor, Tensor]]()

        def logits() -> Iterator[Tensor]:
            computed = sequence_logits(self._predictor, sequences)
            for each, sequence in zip(computed, sequences, strict=True):
                targets = task.targets(sequence["labels"], self._num_labels)
                losses[:] += float(task.summed_loss(each, targets)), int((targets != IGNORE).sum())
                kept.extend([(each, targets)] if compute_metrics else [])
                yield each

        half = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
        with (
            eval_mode(self.model),
            environment_defaults(ONEDNN_CACHES),
            torch.autocast(self.args.device.type, half, self.args.fp16_full_eval or self.args.bf16_full_eval),
        ):
            self.outcomes = task.outcomes(logits(), sequences, self._names)
        metrics = {**task.metrics(self.outcomes), "loss": losses[0] / max(1, losses[1]) / self._label_variance}
        arrays = (_padded(column).numpy() for column in zip(*kept, strict=True))
        own = compute_metrics(EvalPrediction(*arrays)) if compute_metrics else {}
        return denumpify_detensorize(metrics | own)

    def evaluation_loop(
        self, dataloader: Any, *_: object, metric_key_prefix: str = "eval", **__: object
    ) -> EvalLoopOutput:
        metrics = self.score(dataloader.dataset, self.compute_metrics)
        named = {f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}": x for name, x in metrics.items()}
        return EvalLoopOutput(None, None, named, len(dataloader.dataset))

    def _run_settings(self) -> dict[str, object]:
        settings = {
            "data fingerprint": self._fingerprint,
            "seed": self.args.seed,
            "rows a step": self.global_batch_size(),
        }
        return settings | {"token_dropout": self._token_dropout}
