"""The trainer of `pcgmlm finetune`, and the evaluation that it shares with `eval` and `compare`."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    EvalPrediction,
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers import PreTrainedTokenizerBase as Tokenizer
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from ..data.collators.classifier import padded_inputs
from ..data.tokenizing.vocabulary import special_ids
from ..data.windows import WINDOWS, pooled, windows_of
from ..masking.recipe import IGNORE
from ..model.base import PackedModel
from ..objectives.base import Batch
from ..tasks.base import Sequences, Task
from ..utils.attributes import replaced
from ..utils.environment import ONEDNN_CACHES, environment_defaults
from .base import BaseTrainer
from .evaluation import eval_mode
from .loader import Collate

_COUNTS = "window_counts"  # in a batch with a long text: how many rows each example takes
_SORTED_BATCHES = 32  # that are sorted by length together
_BATCH_LENGTH = 512  # a batch of longer windows holds fewer of them


def _window_logits(model: PreTrainedModel, tokenizer: Tokenizer, windows: Sequences, size: int) -> Iterator[Tensor]:
    """Yield each window's logits in order. A batch holds windows of like length, so that little of it is padding."""
    for start in range(0, len(windows), _SORTED_BATCHES * size):
        some = windows[start : start + _SORTED_BATCHES * size]
        lengths, found = [len(each["input_ids"]) for each in some], {}
        order = sorted(range(len(some)), key=lambda i: -lengths[i])
        while order:
            count = max(1, size * _BATCH_LENGTH // max(_BATCH_LENGTH, lengths[order[0]]))
            chosen, order = order[:count], order[count:]
            batch = send_to_device(padded_inputs(tokenizer, [some[i] for i in chosen]), model.device)
            for i, each in zip(chosen, model(**batch).logits.float().cpu(), strict=True):
                found[i] = each[: lengths[i]] if each.ndim > 1 else each
        yield from map(found.pop, range(len(some)))


def sequence_logits(model: PreTrainedModel, tokenizer: Tokenizer, data: Sequences, size: int) -> Iterator[Tensor]:
    """Yield the (labels,) or (tokens, labels) logits of each sequence of any length, from batches of `size`."""
    cut = list(map(windows_of, data))
    with eval_mode(model):
        logits = _window_logits(model, tokenizer, [window for each in cut for window, _ in each], size)
        for windows in cut:
            found = [x[kept] if (x := next(logits)).ndim > 1 else x for _, kept in windows]
            if len(found) == 1:
                yield found[0]
            else:
                yield torch.cat(found) if found[0].ndim > 1 else pooled(torch.stack(found), model.config)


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

    def score(
        self, sequences: Sequences, compute_metrics: Callable[[EvalPrediction], Any] | None = None
    ) -> dict[str, float]:
        """Return the loss and the metrics. Every rank scores every sequence, and keeps no logits but for the user's."""
        task, losses, kept = self._task, np.zeros(2), list[tuple[Tensor, Tensor]]()

        def logits() -> Iterator[Tensor]:
            computed = sequence_logits(self.model, self.processing_class, sequences, self.args.eval_batch_size)
            for each, sequence in zip(computed, sequences, strict=True):
                targets = task.targets(sequence["labels"], self._num_labels)
                losses[:] += float(task.summed_loss(each, targets)), int((targets != IGNORE).sum())
                kept.extend([(each, targets)] if compute_metrics else [])
                yield each

        half = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
        with (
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
