"""A `Trainer` whose run is the same on any workers, ranks and batch split, and after a resume."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import (
    DataCollator,
    EvalPrediction,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import BestRun, EvalLoopOutput, TrainOutput, default_compute_objective

from ..data.collators.base import EVAL_EPOCH, SeededCollator, TrainingPosition, at_position, masking_settings
from ..data.collators.mlm import PCGMLMCollator
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..model.base import PackedModel
from ..model.layout import send
from ..model.ops.loss import SMOOTHING
from ..model.speed_up import is_fast
from ..utils.process import replaced
from .arguments import data_seed, refuse_unsupported, sampling_strategy
from .base import EVAL_LOADER_HOOKS, TRAIN_LOADER_HOOKS, BaseTrainer
from .callbacks import count_labels_and_tokens, share_of_step
from .evaluation import (
    check_logits_fit,
    evaluate_batches,
    has_standard_loss,
    over_all_ranks,
    score_batch,
    without_repeats,
)
from .fast_path import FastPath
from .loader import BatchSampler, Collate, Prefetcher, SetEpoch, collator_columns, epoch_order, is_filler, make_loader
from .objectives import Batch, HostWork, MetricSums, base_model_of, objective_of

logger = logging.getLogger(__name__)

_NOT_SCORES = ("model_preparation_time", "num_input_tokens_seen", "_delta", "_mem_cpu", "_mem_gpu")  # their endings
_NO_TOKEN_LOGITS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


class PCGMLMTrainer(BaseTrainer):
    """A drop-in `Trainer` for masked LMs, with faster steps, reproducible masks and atomic checkpoints.

    The arguments up to `preprocess_logits_for_metrics` are `Trainer`'s. docs/trainer.md lists what differs on
    purpose, and docs/reproducibility.md what is guaranteed.

    Args:
        model: any masked LM. Its class and its checkpoints do not change.
        args: the `TrainingArguments`.
        data_collator: by default, a `PCGMLMCollator` for `processing_class`.
        train_dataset: tokenized examples, each with `input_ids`.
        eval_dataset: the same, or a dict of such datasets. Every evaluation uses the same masks.
        processing_class: the tokenizer, which is saved with the model.
        model_init: builds a new model for each run, as `hyperparameter_search` requires.
        compute_loss_func: maps `(outputs, labels, num_items_in_batch)` to the loss, in training and evaluation.
        compute_metrics: maps an `EvalPrediction` to more metrics. It gets what `Trainer` would give it.
        callbacks: more `TrainerCallback`s.
        optimizers: an optimizer and a learning rate scheduler, in place of those that `args` describes.
        optimizer_cls_and_kwargs: an optimizer's class and its arguments, in place of `args.optim`.
        preprocess_logits_for_metrics: maps each batch's `(logits, labels)` to what `compute_metrics` receives.
        token_counts: how often each id occurs in the training text; adds `eval_unigram_loss`.
        data_fingerprint: any string that identifies the data; a resume with another is refused.
        speed_up: whether to use the fast path for the transformers models that support it.

    Examples:
        >>> trainer = PCGMLMTrainer(model, args, data_collator=PCGMLMCollator(tokenizer), train_dataset=dataset)
        >>> trainer.train()
        >>> trainer.fast_path
        True
    """

    def __init__(
        self,
        model: PreTrainedModel | nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Dataset | torch.utils.data.Dataset | None = None,
        eval_dataset: Dataset | torch.utils.data.Dataset | dict[str, Dataset] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        model_init: Callable[..., PreTrainedModel] | None = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Optimizer | None, LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Tensor, Tensor], Tensor] | None = None,
        *trainer_args: object,  # these two pass on what later versions of Trainer add
        token_counts: ArrayLike | None = None,
        data_fingerprint: str | None = None,
        speed_up: bool = True,
        **trainer_kwargs: object,
    ) -> None:
        if isinstance(model, PackedModel) and args and args.world_size > 1 and args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = False  # none is unused, and the search waits for the device
        if data_collator is None:
            if processing_class is None:
                raise UsageError("PCGMLMTrainer needs a data_collator, or a tokenizer as processing_class")
            data_collator = PCGMLMCollator(processing_class)
        elif not isinstance(data_collator, SeededCollator):
            logger.warning("The collator is not from hf_pcgmlm, so the seed and the example do not fix its masks.")
        data = data_collator, train_dataset, eval_dataset, processing_class
        functions = model_init, compute_loss_func, compute_metrics, callbacks
        others = optimizers, optimizer_cls_and_kwargs, preprocess_logits_for_metrics, *trainer_args
        super().__init__(model, args, *data, *functions, *others, **trainer_kwargs)
        self._objective = objective_of(base_model_of(self.model))
        self._token_counts, self._data_fingerprint, self._speed_up = token_counts, data_fingerprint, speed_up
        refuse_unsupported(self.args, self._objective, compute_loss_func is not None)
        self._model_takes_label_count: bool = self.model_accepts_loss_kwargs
        self.model_accepts_loss_kwargs: bool = True  # `compute_loss` divides by the step's label count for any model
        self._tokens_in_step: Tensor | None = None
        self._sums: MetricSums | None = None  # of the evaluation that is running
        self._sums_suffice = False  # whether that evaluation needs neither the user's loss nor predictions
        self._added_metrics: set[str] = set()  # the names of those that Trainer would not report
        self._prefetcher, self._epochs, self._fast = Prefetcher(), SetEpoch(), FastPath(self, speed_up)
        self.add_callback(self._epochs)
        self.add_callback(self._fast)

    @property
    def fast_path(self) -> bool:
        """Whether training steps skip the padding, and compute logits for the labelled positions only.

        Before training this is a forecast. Once a subclass overrides `compute_loss` or `training_step`, only a step
        can show that the override reaches the fast path, so the forecast is False.
        """
        if self._fast.is_on is not None:
            return self._fast.is_on
        return self._fast.why_off(bypassed=self._overrides("compute_loss", "training_step")) is None

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
        *args: object,
        **kwargs: object,
    ) -> TrainOutput:
        """Train as `Trainer.train` does. A resume that would change the masks, the data or the optimizer fails."""
        gathers = self.compute_metrics and not self.args.prediction_loss_only and not self.args.batch_eval_metrics
        if gathers and self.model is not None:  # it is None between the trials of a search
            for dataset in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
                self._check_logits_fit(dataset)
        self._epochs.sampler, self._epochs.collator = None, self.data_collator
        self._fast.step_is_overridden = self._overrides("compute_loss", "training_step")
        return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval, *args, **kwargs)

    def hyperparameter_search(
        self,
        hp_space: Callable[..., dict[str, float]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        *args: object,
        **kwargs: object,
    ) -> BestRun | list[BestRun]:
        """Search as `Trainer` does. The default objective is `eval_loss`, or the sum of `compute_metrics`' results."""

        def default_objective(metrics: dict[str, float]) -> float:
            scores = {k: v for k, v in metrics.items() if k not in self._added_metrics and not k.endswith(_NOT_SCORES)}
            return default_compute_objective(scores)

        return super().hyperparameter_search(hp_space, compute_objective or default_objective, *args, **kwargs)

    def _run_settings(self) -> dict[str, object]:
        settings = masking_settings(self.data_collator, self.args.seed)
        if settings.get("final_mlm_probability") is not None:
            settings["length of the schedule"] = [self.args.max_steps, self.args.num_train_epochs]
        if not self.args.ignore_data_skip:
            settings |= {
                "rows a step": self.global_batch_size(),
                "training rows": len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None,
                "data fingerprint": self._data_fingerprint,
                "data_seed": data_seed(self.args),
                "train_sampling_strategy": sampling_strategy(self.args),
                "dataloader_drop_last": self.args.dataloader_drop_last,
            }
        return settings | self._objective.run_settings(getattr(self.model, "config", None))

    # Loading

    def _collate(self, host_work: HostWork | None = None) -> Collate:
        taken = {*inspect.signature(base_model_of(self.model).forward).parameters, *self.label_names, "labels"}
        columns = taken | collator_columns(self.data_collator) if self.args.remove_unused_columns else None
        return Collate(self.data_collator, columns, host_work)

    def _progress_at(self, step: int) -> float:
        return min(1.0, step / max(1, self.state.max_steps - 1))

    def get_train_dataloader(self) -> DataLoader:
        dataset, args = self.train_dataset, self.args
        if dataset is None:
            raise UsageError("training needs a train_dataset")
        if self._overrides(*TRAIN_LOADER_HOOKS):
            return super().get_train_dataloader()
        order = partial(epoch_order, dataset, args, self.global_batch_size())
        self._epochs.sampler = sampler = BatchSampler.for_training(
            dataset, self._batch_size(), args, order, self._progress_at
        )
        unpads = self._fast.installs or is_fast(self._fast.model) or self._objective.owns_loss
        host_work = self._objective.host_work(self._fast.model, args.device) if unpads else None
        return make_loader(sampler, self._collate(host_work), args)

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise UsageError("evaluation needs an eval_dataset")
        return (
            self.get_test_dataloader(dataset) if self._overrides(*EVAL_LOADER_HOOKS) else self._sharded_loader(dataset)
        )

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        if not self._overrides(*EVAL_LOADER_HOOKS):
            return self._gathering_loader(test_dataset, self._collate())
        pinned = at_position(self.data_collator, TrainingPosition(self.args.seed, EVAL_EPOCH))
        with replaced(self, data_collator=pinned):  # Trainer's loader takes no collator as an argument
            return super().get_test_dataloader(test_dataset)

    def _sharded_loader(self, dataset: Dataset) -> DataLoader:
        """Return a loader with the evaluation masks that gives each example to exactly one rank."""
        args = self.args
        sampler = BatchSampler(dataset, args.eval_batch_size, args.seed, args.process_index, args.world_size)
        return make_loader(sampler, self._collate(), args)

    def _gathering_loader(self, dataset: Dataset, collate: Collate) -> DataLoader:
        """Return an accelerate loader with the evaluation masks, whose outputs `Trainer` can gather from all ranks."""
        collate = collate.at(TrainingPosition(self.args.seed, EVAL_EPOCH))
        loader = DataLoader(dataset, self.args.eval_batch_size, collate_fn=collate, generator=torch.Generator())
        return self.accelerator.prepare(loader)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """Return a step's batches, and how many labels they hold over all ranks."""
        if self._epochs.sampler is None and isinstance(self.data_collator, PCGMLMCollator):
            self.data_collator.set_progress(self._progress_at(self.state.global_step))
        batches = self._next_batches(epoch_iterator, num_batches)
        takes_count = self.model_accepts_loss_kwargs and (
            self._model_takes_label_count or not self._fast.step_is_overridden
        )
        if not (takes_count or self.compute_loss_func) or not all(torch.is_tensor(b.get("labels")) for b in batches):
            return self._prefetcher.send(batches, device), None  # Trainer then averages the batches' losses
        counts = send(count_labels_and_tokens(batches), device)
        if self.args.average_tokens_across_devices:
            counts = self.accelerator.reduce(counts, "sum")
        self._tokens_in_step = counts[1]
        return self._prefetcher.send(batches, device), counts[0]

    # The loss

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if is_filler(inputs):  # it runs for the other ranks, which wait for this one's gradients
            with self.compute_loss_context_manager():
                loss: Any = self.compute_loss(model.train(), inputs, num_items_in_batch=num_items_in_batch)
            self.accelerator.backward(loss * 0)
            return torch.zeros_like(loss)
        labels = inputs.get("labels")
        loss = super().training_step(model, inputs, num_items_in_batch)
        if self._fast.step_is_overridden and torch.is_tensor(
            labels
        ):  # a mean over no labels is NaN, with zero gradients
            loss = torch.where(loss.isnan() & (labels == IGNORE).all(), 0.0, loss)
        return loss

    def compute_loss_context_manager(self) -> ExitStack:
        stack = super().compute_loss_context_manager()
        stack.enter_context(self._fast.separating())
        return stack

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, object]:
        """Return this batch's share of the step's mean loss, whether or not the model takes `num_items_in_batch`.

        In evaluation, and without `num_items_in_batch`, the loss is the mean over this batch's labels.
        """
        inputs, total, base = dict(inputs), num_items_in_batch, self._fast.model
        is_ours = is_fast(base) or self._objective.owns_loss
        if self.compute_loss_func or (
            not is_ours and "num_items_in_batch" in inspect.signature(type(base).forward).parameters
        ):
            return super().compute_loss(model, inputs, return_outputs, total)
        trains = (model.training or torch.is_grad_enabled()) and "labels" in inputs
        if not trains or getattr(self, "loss_is_scaled_for_ga", None) is False:
            total = None
        install = not return_outputs and self._fast.installs  # a caller that asks for the outputs may want the logits
        if trains and (install or is_ours) and not (self.label_smoother and return_outputs):
            extra = self._prefetcher.arguments(inputs)
            if total is not None:
                extra |= self._objective.loss_counts(torch.as_tensor(total), self._tokens_in_step)
            if self.label_smoother:
                extra[SMOOTHING] = self.label_smoother.epsilon
            outputs = self._fast.run(model, inputs, extra, install)
            loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        else:
            loss, outputs = super().compute_loss(model, dict(inputs), return_outputs=True)
            loss = loss if total is None else share_of_step(loss, inputs["labels"], total)
        if total is not None and self.args.average_tokens_across_devices:
            loss = loss * self.args.world_size  # DDP averages the ranks' gradients
        return (loss, outputs) if return_outputs else loss

    # Evaluation

    def _mask_id(self) -> int | None:
        return getattr(getattr(self.data_collator, "tokenizer", self.processing_class), "mask_token_id", None)

    def _has_standard_loss(self) -> bool:
        is_users = self.compute_loss_func or self._overrides("compute_loss", "prediction_step")
        return not is_users and has_standard_loss(self._fast.model, self._objective, self.is_fsdp_enabled)

    def _check_logits_fit(self, dataset: Dataset | None) -> None:
        if self._has_standard_loss() and not self._objective.owns_loss and not self.preprocess_logits_for_metrics:
            check_logits_fit(dataset, self.model.config.vocab_size, self.args)

    def _sum_scores(self, batches: DataLoader, token_counts: ArrayLike | None = None) -> MetricSums:
        sums = self._objective.sums(self.model.config, token_counts)
        with self.compute_loss_context_manager():
            return over_all_ranks(evaluate_batches(self.model, self._objective, batches, self._mask_id(), sums))

    def measure(self, dataset: Dataset) -> dict[str, float]:
        """Evaluate without affecting the run: nothing is logged, no callback runs and no random number is drawn.

        Args:
            dataset: tokenized examples. Every rank must pass the same.

        Returns:
            The token-weighted metrics of `evaluate`, without their prefix. `loss` is the objective's, not a subclass's.

        Examples:
            >>> before = trainer.measure(validation)["loss"]
        """
        return self._sum_scores(self._sharded_loader(dataset)).report()

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Do `Trainer`'s step, and add its logits to the token-weighted metrics of a running evaluation."""
        if self._sums is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        if self._sums_suffice:
            with self.compute_loss_context_manager():
                score_batch(model, self._objective, inputs, self.args.device, self._mask_id(), self._sums)
            return None, None, None
        loss, outputs, labels = super().prediction_step(model, inputs, False, ignore_keys)
        logits = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        if all(map(torch.is_tensor, (logits, labels))) and logits.shape[:-1] == labels.shape and "input_ids" in inputs:
            batch = without_repeats(
                {"input_ids": inputs["input_ids"], "labels": labels, "logits": logits}, self.accelerator
            )
            score_batch(model, self._objective, batch, self.args.device, self._mask_id(), self._sums)
        if self._has_standard_loss() and "loss" not in self.args.include_for_metrics:
            loss = None  # the mean over tokens takes the place of Trainer's mean over batches
        return (loss, None, None) if prediction_loss_only else (loss, outputs, labels)

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Add token-weighted metrics to what `Trainer` reports. The loss is among them, unless it is the user's."""
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        sampler, is_standard, loader = getattr(dataloader, "batch_sampler", None), self._has_standard_loss(), dataloader
        if (
            not loss_only
            and not self.is_in_train
            and not (self.args.batch_eval_metrics and description != "Prediction")
        ):
            self._check_logits_fit(getattr(sampler, "dataset", getattr(dataloader, "dataset", None)))
        sums = self._objective.sums(getattr(self.model, "config", None), self._token_counts)
        if isinstance(sampler, BatchSampler):
            self._sums, self._sums_suffice = sums, loss_only and is_standard and not self.args.include_for_metrics
            if not self._sums_suffice:
                loader = self._gathering_loader(sampler.dataset, dataloader.dataset.collate)  # type: ignore[attr-defined]
        try:
            output = super().evaluation_loop(loader, description, loss_only, ignore_keys, metric_key_prefix)
        finally:
            self._sums = None
        self._fast.check_separated()
        if not isinstance(sampler, BatchSampler):  # of `predict`, or the user's own loader
            return output
        if self._sums_suffice:
            output = output._replace(num_samples=int(over_all_ranks(sums)["examples"]))
        elif over_all_ranks(sums)["examples"] != output.num_samples:  # the steps gave no logits for each token
            sums = MetricSums()
            with suppress(*() if is_standard else _NO_TOKEN_LOGITS):  # nor need the user's model give any
                sums = self._sum_scores(dataloader, self._token_counts)
        metrics, loss_key = sums.report() if sums["examples"] or is_standard else {}, f"{metric_key_prefix}_loss"
        if is_standard and "loss" in self.args.include_for_metrics:
            output.metrics.pop(loss_key, None)
        elif metrics and loss_key in output.metrics:
            metrics.setdefault("mlm_loss", metrics.pop("loss"))
        added = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        self._added_metrics |= added.keys() - output.metrics.keys() - {loss_key}
        return output._replace(metrics=added | output.metrics)
