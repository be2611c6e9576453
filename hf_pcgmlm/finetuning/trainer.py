"""Training a classifier. The trainer scores its model with the runtime's `Predictor`, as `eval` does."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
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

from pcgmlm_runtime import Predictor

from ..data.chunks import CHUNKS, chunks_of, pooled
from ..data.collators.padding import padded_inputs
from ..data.tokenizing.vocabulary import special_ids
from ..masking.recipe import IGNORE
from ..model.heads import output_layer, standardized_head
from ..model.speed_up import fast_path
from ..tasks.base import Task, Tokenized
from ..tasks.losses import LABELS, SOFT_TARGETS, TARGETS, TEACHER_STATES, Loss
from ..training.base import BaseTrainer
from ..training.evaluation import eval_mode
from ..training.loader import Collate
from ..training.objectives import Batch
from ..training.run import Run
from ..utils.process import ONEDNN_CACHES, environment_defaults, replaced
from .data import ClassifierData
from .models import predictor_of, sequence_logits
from .probe import start_from_probe
from .recipe import stops_early

_CHUNK_COUNTS = "chunk_counts"  # in a batch with a long text: how many sequences each example takes
_MAX_OFFSET = 2.0  # nats. Beyond it, the false alarms of a very rare label would outnumber its finds


def _padded(rows: Iterable[Tensor], filler: int = IGNORE) -> Tensor:
    tensors = list(rows)
    return pad_sequence(tensors, True, filler) if tensors[0].ndim else torch.stack(tensors)


def _collate(task: Task, tokenizer: Tokenizer, num_labels: int, examples: Sequence[Mapping[str, Any]]) -> Batch:
    """Give each chunk of a long text a place in the batch, and each example its targets."""
    chunks = [chunks_of({name: x for name, x in each.items() if name not in TARGETS}) for each in examples]
    batch = padded_inputs(tokenizer, [chunk for each in chunks for chunk, _ in each])
    if len(batch["input_ids"]) > len(examples):
        batch[_CHUNK_COUNTS] = torch.tensor(list(map(len, chunks)))
    if LABELS in examples[0]:
        batch[LABELS] = _padded(task.targets(each[LABELS], num_labels) for each in examples)
    if SOFT_TARGETS in examples[0]:
        batch[SOFT_TARGETS] = _padded((torch.as_tensor(each[SOFT_TARGETS]) for each in examples), 0)
    if TEACHER_STATES in examples[0]:  # a text in several chunks has the states of no token
        states = [each[TEACHER_STATES] for each, own in zip(examples, chunks, strict=True) for _ in own]
        padded = np.zeros((*batch["input_ids"].shape, states[0].shape[1]), np.float16)
        for row, own_states in zip(padded, states, strict=True):
            row[: len(own_states)] = own_states
        batch[TEACHER_STATES] = torch.from_numpy(padded)
    return batch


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
    """Trains with a `Loss`, and reports the task's metrics.

    Args:
        task: the task, as the model does it.
        loss: what training minimizes.
        names: the model's labels, and then those that only the validation or the test set has.
        fingerprint: identifies the data for a resume.
        token_dropout: the share of the input tokens that training replaces by the mask token.
    """

    outcomes: np.ndarray  # of the last evaluation

    def __init__(
        self, task: Task, loss: Loss, names: list[str], fingerprint: str, token_dropout: float = 0.0, **kwargs: Any
    ) -> None:
        tokenizer, self._num_labels = kwargs["processing_class"], kwargs["model"].config.num_labels
        columns = {*tokenizer.model_input_names, *TARGETS, CHUNKS}
        collate = Collate(partial(_collate, task, tokenizer, self._num_labels), columns)
        with replaced(kwargs["args"], label_smoothing_factor=0.0):  # the loss smooths; Trainer cannot for each task
            super().__init__(data_collator=collate, **kwargs)
        self.args.remove_unused_columns = False  # `Collate` does that, and keeps the chunks
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the count of the whole step
        self._task, self._loss, self._names = task, loss, names
        self._fingerprint, self._token_dropout = fingerprint, token_dropout
        self._special_ids = torch.tensor(special_ids(tokenizer), device=self.args.device)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        """Return a step's batches, and what their summed loss is divided by."""
        batches = self._next_batches(epoch_iterator, num_batches)
        count = torch.as_tensor(sum(map(self._loss.count, batches)), dtype=torch.float32, device=device)
        if self.args.average_tokens_across_devices:
            count = self.accelerator.reduce(count, "sum") / self.args.world_size  # DDP averages the ranks' gradients
        return batches, count.clamp(min=1 / self.args.world_size)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | float = 1.0
    ) -> Tensor:
        targets = {name: inputs.pop(name) for name in TARGETS if name in inputs}
        chunk_counts = inputs.pop(_CHUNK_COUNTS, None)
        if self._token_dropout:
            ids = inputs["input_ids"]
            dropped = torch.rand(ids.shape, device=ids.device) < self._token_dropout
            dropped &= ~torch.isin(ids, self._special_ids)
            inputs["input_ids"] = ids.masked_fill(dropped, self.processing_class.mask_token_id)
        outputs = model(**inputs)
        if chunk_counts is not None:
            each_text = outputs.logits.float().split(chunk_counts.tolist())
            outputs.logits = torch.stack([pooled(logits, self.model.config) for logits in each_text])
        return self._loss(outputs, targets, inputs["attention_mask"]) / num_items_in_batch

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        return DataLoader(self.eval_dataset if eval_dataset is None else eval_dataset)

    @cached_property
    def _predictor(self) -> Predictor:
        return predictor_of(self.model, self.processing_class, self._task, batch_size=self.args.eval_batch_size)

    def measure(
        self, sequences: Tokenized, compute_metrics: Callable[[EvalPrediction], Any] | None = None
    ) -> dict[str, float]:
        """Return the loss and the metrics. Every rank scores every sequence, and keeps no logits but for the user's."""
        task, losses, kept = self._task, np.zeros(2), list[tuple[Tensor, Tensor]]()

        def logits() -> Iterator[Tensor]:
            computed = sequence_logits(self._predictor, sequences)
            for each, sequence in zip(computed, sequences, strict=True):
                targets = task.targets(sequence["labels"], self._num_labels)
                losses[:] += float(task.loss.summed(each, {LABELS: targets})), task.loss.count({LABELS: targets})
                if compute_metrics:
                    kept.append((each, targets))
                yield each

        half = torch.float16 if self.args.fp16_full_eval else torch.bfloat16
        with (
            eval_mode(self.model),
            environment_defaults(ONEDNN_CACHES),
            torch.autocast(self.args.device.type, half, self.args.fp16_full_eval or self.args.bf16_full_eval),
        ):
            self.outcomes = task.outcomes(logits(), sequences, self._names)
        metrics = {**task.metrics(self.outcomes), "loss": losses[0] / max(1, losses[1]) / self._loss.label_variance}
        arrays = (_padded(column).numpy() for column in zip(*kept, strict=True))
        own = compute_metrics(EvalPrediction(*arrays)) if compute_metrics else {}
        return denumpify_detensorize(metrics | own)

    def evaluation_loop(
        self, dataloader: Any, *_: object, metric_key_prefix: str = "eval", **__: object
    ) -> EvalLoopOutput:
        metrics = self.measure(dataloader.dataset, self.compute_metrics)
        named = {f"{metric_key_prefix}_{name.removeprefix(f'{metric_key_prefix}_')}": x for name, x in metrics.items()}
        return EvalLoopOutput(None, None, named, len(dataloader.dataset))

    def _run_settings(self) -> dict[str, object]:
        settings = {
            "data fingerprint": self._fingerprint,
            "seed": self.args.seed,
            "rows a step": self.global_batch_size(),
        }
        return settings | {"token_dropout": self._token_dropout}


def _logit_offset(model: PreTrainedModel, data: ClassifierData, balance: float | None) -> torch.Tensor | None:
    """Return the logit adjustment of Menon et al. (2021). A new head starts at the label frequencies that it leaves."""
    if not balance or (priors := data.task.log_priors(data.train, len(data.names))) is None:
        return None
    offset = (balance * priors).clamp(-_MAX_OFFSET, _MAX_OFFSET)
    if not data.keeps_head or model.fresh_tensors:
        output_layer(model).bias.data.copy_(priors - offset)
    return offset


def train_classifier(
    run: Run[Any],
    model: PreTrainedModel,
    data: ClassifierData,
    loss: Loss,
    write_model: Callable[[Path], None] | None = None,
) -> tuple[ClassifierTrainer, dict[str, float]]:
    """Build the trainer, and train unless the run only evaluates. Also returns the metrics of training.

    `write_model` writes the model for a push during training, if it does not open from a checkpoint.
    """
    options, args = run.options, run.args
    loss = replace(loss, smoothing=args.label_smoothing_factor)
    with ExitStack() as while_training:
        if options.do_train and options.standardize_labels:
            values = np.array([each[LABELS if LABELS in each else SOFT_TARGETS] for each in data.train])
            scale = 2.0 ** round(math.log2(values.std() or 1.0))
            while_training.enter_context(standardized_head(model, float(values.mean()), scale))
            loss = replace(loss, label_variance=scale**2)
        if options.do_train and (offset := _logit_offset(model, data, options.class_balance)) is not None:
            loss = replace(loss, logit_offset=offset.to(args.device))
        trainer = run.build_trainer(
            ClassifierTrainer,
            model,
            task=data.task,
            loss=loss,
            names=data.scored_names,
            fingerprint=data.summary["fingerprint"],
            token_dropout=options.token_dropout or 0.0,
            processing_class=data.tokenizer,
            train_dataset=data.train,
            eval_dataset=data.validation or None,
        )
        trainer.write_model = write_model
        if stops_early(options):
            trainer.add_callback(StopEarly(options.early_stopping_patience))
        # On a GPU, finding the padding would make each step wait for the device; and a compiler wants few shapes.
        if args.device.type == "cpu" and not args.torch_compile:
            while_training.enter_context(fast_path(model))
        if options.do_train and options.linear_probe and not options.checkpoint:
            start_from_probe(model, data.tokenizer, data.task, loss, data.train)
        return trainer, run.train() if options.do_train else {}
