"""A `Trainer` whose run is the same on any workers, ranks and batch split, and after a resume."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader
from transformers import (
    DataCollator,
    DataCollatorForLanguageModeling,
    EvalPrediction,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.trainer_utils import BestRun, EvalLoopOutput, TrainOutput, default_compute_objective

from ..data.collators.base import SeededCollator, TrainingPosition, at_position, masking_settings
from ..data.collators.flattening import LENGTHS
from ..data.collators.mlm import PCGMLMCollator
from ..data.collators.padding import HELPER_COLUMNS
from ..data.collators.seeding import EVAL_EPOCH
from ..data.corpus.mixing import MixedDataset
from ..errors import UsageError
from ..masking.recipe import IGNORE
from ..model.base import PackedModel
from ..model.ops.loss import SMOOTHING
from ..model.packed.layout import send
from ..model.speed_up import is_fast, why_inputs_not_packed
from ..objectives import objective_of
from ..objectives.base import Batch, HostWork, base_model_of, real_tokens
from ..objectives.sums import MetricSums
from ..pcg32 import hash_ints, permutation
from ..utils.attributes import replaced
from .arguments import data_seed, refuse_unsupported, sampling_strategy
from .callbacks.epochs import SetEpoch
from .checkpoints import EVAL_LOADER_HOOKS, TRAIN_LOADER_HOOKS, CheckpointingTrainer, uses_flash_attention
from .evaluation import evaluate_batches, score_batch
from .fast_path import (
    FastPathLog,
    fast_path,
    separating_sequences,
    why_loss_may_differ,
    why_not_fast,
    why_not_installable,
)
from .loader import BatchSampler, Collate, Prefetcher, is_filler, make_loader
from .predictions import MetricsAdapter

logger = logging.getLogger(__name__)

_NOT_SCORES = ("model_preparation_time", "num_input_tokens_seen", "_delta", "_mem_cpu", "_mem_gpu")  # their endings
_NO_TOKEN_LOGITS = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


class PCGMLMTrainer(CheckpointingTrainer):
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
        compute_metrics: maps an `EvalPrediction` to more metrics. It may be written for logits or for token ids.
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
        self._check_padding_free()
        self._model_takes_label_count: bool = self.model_accepts_loss_kwargs
        self.model_accepts_loss_kwargs: bool = True  # `compute_loss` divides by the step's label count for any model
        self._tokens_in_step: Tensor | None = None
        self._in_step = self._step_overridden = self._took_fast_path = False
        self._why_step_slow: str | None = None
        self._added_metrics: set[str] = set()  # the names of those that Trainer would not report
        self._prefetcher, self._metrics = Prefetcher(), MetricsAdapter()
        self._epochs, self._fast_path_log = SetEpoch(), FastPathLog(self._why_slow)
        self.add_callback(self._epochs)
        self.add_callback(self._fast_path_log)

    def _overrides(self, *methods: str) -> bool:
        """Has a subclass or an assignment replaced one of these methods?"""
        return any(
            name in vars(self) or getattr(type(self), name, None) is not getattr(PCGMLMTrainer, name, None)
            for name in methods
        )

    # The fast path

    @property
    def fast_path(self) -> bool:
        """Whether training steps skip the padding, and compute logits for the labelled positions only.

        Before training this is a forecast. Once a subclass overrides `compute_loss` or `training_step`, only a step
        can show that the override reaches the fast path, so the forecast is False.
        """
        if self._fast_path_log.is_on is not None:
            return self._fast_path_log.is_on
        return self._why_slow(bypassed=self._overrides("compute_loss", "training_step")) is None

    def _why_slow(self, bypassed: bool = False) -> str | None:
        """Why the fast path is off. `bypassed` means that a step calls the model without `compute_loss`'s help."""
        base = base_model_of(self.model)
        if isinstance(base, PackedModel):
            return None
        if not self._speed_up and not is_fast(base):
            return "speed_up is False"
        if reason := why_not_fast(base):
            return reason
        if self.compute_loss_func:
            return "compute_loss_func needs the logits of every position"
        if bypassed and not is_fast(base):
            return "an overridden compute_loss or training_step calls the model itself, or asks for its outputs"
        return None

    def _installs_fast_path(self, base: PreTrainedModel) -> bool:
        if self._must_separate(base):
            return True
        return self._speed_up and not is_fast(base) and why_not_installable(base) is None

    def _must_separate(self, base: PreTrainedModel) -> bool:
        """Would the model's own forward pass let the sequences of a batch attend to each other?"""
        padding_free = getattr(self.data_collator, "padding_free", False)
        return padding_free and not isinstance(base, PackedModel) and not uses_flash_attention(base)

    def _check_padding_free(self) -> None:
        base = base_model_of(self.model)
        if not self._must_separate(base):
            return
        reason = why_not_fast(base) if self._speed_up or is_fast(base) else "speed_up is False"
        if reason or base.config.model_type not in ("bert", "modernbert"):
            raise UsageError(
                "padding_free needs a BERT or ModernBERT on the fast path, or flash attention; others mix the texts "
                f"up. Here {reason or f'the model is a {type(base).__name__}'}, so set padding_free=False"
            )

    def _separating(self) -> AbstractContextManager[None]:
        base = base_model_of(self.model)
        return separating_sequences(base, self.accelerator) if self._must_separate(base) else nullcontext()

    # Data

    def _collate(self, host_work: HostWork | None = None) -> Collate:
        collator = self.data_collator
        if not self.args.remove_unused_columns:
            return Collate(collator, None, host_work)
        columns = {*inspect.signature(base_model_of(self.model).forward).parameters, *self.label_names, "labels"}
        if isinstance(collator, SeededCollator):
            columns |= {*HELPER_COLUMNS, *([LENGTHS] if getattr(collator, "padding_free", False) else [])}
        elif type(collator) is DataCollatorForLanguageModeling:
            columns |= {"offset_mapping", "special_tokens_mask"} if collator.whole_word_mask else set()
        else:  # the user's own collator may wrap one of this package's
            columns |= {"label", "label_ids", *HELPER_COLUMNS}
        return Collate(collator, columns, host_work)

    def _order(self, epoch: int) -> Iterable[int]:
        dataset, strategy = self.train_dataset, sampling_strategy(self.args)
        if isinstance(dataset, MixedDataset):
            return dataset.order(epoch)
        if strategy == "sequential":
            return range(len(dataset))
        if strategy == "random":
            return permutation(len(dataset), data_seed(self.args), epoch)
        if self.args.length_column_name in (getattr(dataset, "column_names", None) or ()):
            lengths = list(dataset[self.args.length_column_name])
        else:
            lengths = [len(dataset[i]["input_ids"]) for i in range(len(dataset))]
        generator = torch.Generator().manual_seed(hash_ints(data_seed(self.args), epoch))
        return get_length_grouped_indices(lengths, self.rows_per_step(), generator=generator)

    def _progress(self, batch_number: int) -> float:
        assert self._epochs.sampler is not None
        return self._progress_at(self._epochs.sampler.step_of(batch_number))

    def _progress_at(self, step: int) -> float:
        return min(1.0, step / max(1, self.state.max_steps - 1))

    def _sampler(self, dataset: Dataset, batch_size: int) -> BatchSampler:
        return BatchSampler(dataset, batch_size, self.args.seed, self.args.process_index, self.args.world_size)

    def get_train_dataloader(self) -> DataLoader:
        dataset, args = self.train_dataset, self.args
        if dataset is None:
            raise UsageError("training needs a train_dataset")
        if self._overrides(*TRAIN_LOADER_HOOKS):
            return super().get_train_dataloader()
        sampler = replace(self._sampler(dataset, self._batch_size()), order=self._order, progress=self._progress)
        sampler.epoch, sampler.drop_last = 0, args.dataloader_drop_last
        sampler.accumulation = args.gradient_accumulation_steps
        if isinstance(dataset, Sized) and len(sampler) == 0:
            raise UsageError(f"{len(dataset)} training examples make no batch of {sampler.global_batch_size}")
        self._epochs.sampler = sampler
        base = base_model_of(self.model)
        unpads = self._installs_fast_path(base) or is_fast(base) or self._objective.owns_loss
        host_work = self._objective.host_work(base, args.device) if unpads else None
        return make_loader(sampler, self._collate(host_work), args)

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise UsageError("evaluation needs an eval_dataset")
        if self._overrides(*EVAL_LOADER_HOOKS):
            with self._evaluation_masks():
                return super().get_eval_dataloader(eval_dataset)
        return make_loader(self._sampler(dataset, self.args.eval_batch_size), self._collate(), self.args)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        if self._overrides(*EVAL_LOADER_HOOKS):
            with self._evaluation_masks():
                return super().get_test_dataloader(test_dataset)
        return self._gathering_loader(test_dataset, self._collate())

    def _evaluation_masks(self) -> AbstractContextManager[None]:
        position = TrainingPosition(self.args.seed, EVAL_EPOCH)
        return replaced(self, data_collator=at_position(self.data_collator, position))

    def _gathering_loader(self, dataset: Dataset, collate: Collate) -> DataLoader:
        """An accelerate loader with the evaluation masks, whose examples `Trainer` can gather from all ranks."""
        collate = collate.at(TrainingPosition(self.args.seed, EVAL_EPOCH))
        loader = DataLoader(dataset, self.args.eval_batch_size, collate_fn=collate, generator=torch.Generator())
        return self.accelerator.prepare(loader)

    # Training

    def _run_settings(self) -> dict[str, object]:
        settings = masking_settings(self.data_collator, self.args.seed)
        if settings.get("final_mlm_probability") is not None:
            settings["length of the schedule"] = [self.args.max_steps, self.args.num_train_epochs]
        if not self.args.ignore_data_skip:
            settings |= {
                "rows a step": self.rows_per_step(),
                "training rows": len(self.train_dataset) if isinstance(self.train_dataset, Sized) else None,
                "data fingerprint": self._data_fingerprint,
                "data_seed": data_seed(self.args),
                "train_sampling_strategy": sampling_strategy(self.args),
                "dataloader_drop_last": self.args.dataloader_drop_last,
            }
        return settings | self._objective.run_settings(getattr(self.model, "config", None))

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: object = None,
        ignore_keys_for_eval: list[str] | None = None,
        *args: object,
        **kwargs: object,
    ) -> TrainOutput:
        """Train as `Trainer.train` does. A resume that would change the masks, the data or the optimizer fails."""
        self._epochs.sampler, self._epochs.collator = None, self.data_collator
        self._fast_path_log.deferred = self._step_overridden = self._overrides("compute_loss", "training_step")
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

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | None]:
        """Return a step's batches, and how many labels they hold over all ranks."""
        if self._epochs.sampler is None and isinstance(self.data_collator, PCGMLMCollator):
            self.data_collator.set_progress(self._progress_at(self.state.global_step))
        batches = list(islice(epoch_iterator, self._unless_finished(num_batches)))
        takes_count = self.model_accepts_loss_kwargs and (self._model_takes_label_count or not self._step_overridden)
        if not (takes_count or self.compute_loss_func) or not all(torch.is_tensor(b.get("labels")) for b in batches):
            return self._prefetcher.send(batches, device), None  # Trainer then averages the batches' losses
        counts = torch.zeros(2, dtype=torch.long)
        for batch in batches:
            if not is_filler(batch):
                labelled = batch["labels"] != IGNORE
                real = real_tokens(batch) if "input_ids" in batch else labelled
                counts += torch.stack([labelled.sum(), real.sum()]).to("cpu")
        counts = send(counts, device)
        if self.args.average_tokens_across_devices:
            counts = self.accelerator.reduce(counts, "sum")
        self._tokens_in_step = counts[1]
        return self._prefetcher.send(batches, device), counts[0]

    def training_step(self, model: nn.Module, inputs: Batch, *args: object, **kwargs: object) -> Tensor:
        with self._separating():  # `train` does this too, for overrides; a caller's own loop needs it here
            return super().training_step(model, inputs, *args, **kwargs)

    def _run_step(self, step: Callable[[], Tensor], inputs: Batch) -> Tensor:
        labels, self._took_fast_path = inputs.get("labels"), False
        with replaced(self, _in_step=True), self._separating():
            loss = step()
        self._fast_path_log.note(self._why_step_slow if self._took_fast_path else self._why_slow(bypassed=True))
        if self._step_overridden and torch.is_tensor(labels):  # a mean over no labels is NaN, with zero gradients
            loss = torch.where(loss.isnan() & (labels == IGNORE).all(), 0.0, loss)
        return loss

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
        inputs, total, base = dict(inputs), num_items_in_batch, base_model_of(self.model)
        training, is_ours = self._in_step or model.training, is_fast(base) or self._objective.owns_loss
        if self.compute_loss_func:
            labels = inputs.pop("labels", None)
            outputs = model(**inputs)
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=total)
        elif not is_ours and "num_items_in_batch" in inspect.signature(type(base).forward).parameters:
            return super().compute_loss(model, inputs, return_outputs, total)
        else:
            if not training or "labels" not in inputs or getattr(self, "loss_is_scaled_for_ga", None) is False:
                total = None
            installs = not return_outputs and self._installs_fast_path(base)  # that caller may want the logits
            needs_logits = not training or "labels" not in inputs or (self.label_smoother and return_outputs)
            if (installs or is_ours) and not needs_logits:
                loss, outputs = self._packed_loss(model, inputs, total, installs)
            elif total is None:
                return super().compute_loss(model, inputs, return_outputs)
            else:
                own = (inputs["labels"] != IGNORE).sum()
                mean, outputs = super().compute_loss(model, inputs, return_outputs=True)  # NaN without labels
                loss = torch.where(own > 0, mean, 0.0) * own / torch.as_tensor(total).clamp(min=1)
        if total is not None and self.args.average_tokens_across_devices:
            loss = loss * self.args.world_size  # DDP averages the ranks' gradients
        return (loss, outputs) if return_outputs else loss

    def _packed_loss(
        self, model: nn.Module, inputs: Batch, total: Tensor | int | None, installs: bool
    ) -> tuple[Tensor, object]:
        base = base_model_of(self.model)
        separates = self._must_separate(base)
        extra = self._prefetcher.arguments(inputs)
        if total is not None:
            extra |= self._objective.loss_counts(torch.as_tensor(total), self._tokens_in_step)
        if self.label_smoother:
            extra[SMOOTHING] = self.label_smoother.epsilon
        self._took_fast_path, self._why_step_slow = True, self._why_slow()
        if not isinstance(base, PackedModel) and not self._why_step_slow:
            self._why_step_slow = why_inputs_not_packed({k: v for k, v in inputs.items() if k != "labels"}, separates)
        with fast_path(base, self.accelerator, separates) if installs else nullcontext():
            outputs = model(**inputs | extra)
        return outputs["loss"] if isinstance(outputs, dict) else outputs[0], outputs

    # Evaluation

    def _mask_id(self) -> int | None:
        return getattr(getattr(self.data_collator, "tokenizer", self.processing_class), "mask_token_id", None)

    def _over_all_ranks(self, sums: MetricSums) -> MetricSums:
        if self.args.world_size > 1:
            sums.vector = np.sum(gather_object([sums.vector]), axis=0)
        return sums

    def measure(self, dataset: Dataset) -> dict[str, float]:
        """Evaluate without affecting the run: nothing is logged, no callback runs and no random number is drawn.

        Args:
            dataset: tokenized examples. Every rank must pass the same.

        Returns:
            The token-weighted metrics of `evaluate`, without their prefix. `loss` is the objective's, not a subclass's.

        Examples:
            >>> before = trainer.measure(validation)["loss"]
        """
        batches = make_loader(self._sampler(dataset, self.args.eval_batch_size), self._collate(), self.args)
        with self._separating():
            sums = evaluate_batches(self.model, self._objective, batches, self._mask_id())
        return self._over_all_ranks(sums).report()

    def prediction_step(
        self, model: nn.Module, inputs: Batch, *args: object, **kwargs: object
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        with self._separating():
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _has_standard_model(self) -> bool:
        """Is the model's loss the objective's own, so that it can be computed from the labelled positions' logits?"""
        base = base_model_of(self.model)
        has_mlm_head = any(kind.__name__.endswith(("ForMaskedLM", "WithLMHeadModel")) for kind in type(base).__mro__)
        if self._objective.fills_masks and not has_mlm_head:
            return False
        return why_loss_may_differ(base, ignore_hooks=self.is_fsdp_enabled) is None  # FSDP has hooks of its own

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Add token-weighted metrics to what `Trainer` reports, and weight the loss so too unless it is the user's."""
        loop = partial(
            super().evaluation_loop,
            description=description,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        sampler = getattr(dataloader, "batch_sampler", None)
        if not isinstance(sampler, BatchSampler):
            return self._gather(partial(loop, dataloader, prediction_loss_only=loss_only))
        is_standard = self._has_standard_model()
        custom_loss = not is_standard or self.compute_loss_func or self._overrides("compute_loss", "prediction_step")
        score = partial(self._score, partial(loop, dataloader, prediction_loss_only=True))
        if loss_only and not custom_loss:
            output, metrics = score()
        else:
            gathering = self._gathering_loader(sampler.dataset, dataloader.dataset.collate)  # type: ignore[attr-defined]
            output, metrics = self._gather(partial(loop, gathering, prediction_loss_only=loss_only)), {}
            # Callbacks see each batch once, and a model of the user's need not return logits for each token.
            with (
                replaced(self.callback_handler, on_prediction_step=lambda args, state, control, **_: control),
                suppress(*() if is_standard else _NO_TOKEN_LOGITS),
            ):
                metrics = score()[1]
            if not custom_loss and "loss" not in self._metrics.returned:
                output.metrics.pop(f"{metric_key_prefix}_loss", None)  # a mean over batches, not over tokens
            elif metrics:
                metrics.setdefault("mlm_loss", metrics.pop("loss"))
        added = {f"{metric_key_prefix}_{name}": value for name, value in metrics.items()}
        self._added_metrics |= added.keys() - output.metrics.keys() - {f"{metric_key_prefix}_loss"}
        return output._replace(metrics=added | output.metrics)

    def _gather(self, loop: Callable[[], EvalLoopOutput]) -> EvalLoopOutput:
        """Run `Trainer`'s loop as it is, through `prediction_step`, `compute_loss` and `compute_metrics`."""
        step, gather_function = self.prediction_step, self.gather_function

        def separated_step(*args: Any, **kwargs: Any) -> object:
            with self._separating():
                return step(*args, **kwargs)

        def one_pass() -> EvalLoopOutput:
            with replaced(self, prediction_step=separated_step, gather_function=gather_function):
                return loop()

        return self._metrics.run(self, one_pass)

    def _score(self, loop: Callable[[], EvalLoopOutput]) -> tuple[EvalLoopOutput, dict[str, float]]:
        """Run `Trainer`'s loop with a step that keeps running sums in place of predictions."""
        sums = self._objective.sums(self.model.config, self._token_counts)

        def step(model: nn.Module, inputs: Batch, *_: object, **__: object) -> tuple[None, None, None]:
            with self.compute_loss_context_manager(), self._separating():
                score_batch(model, self._objective, inputs, self.args.device, self._mask_id(), sums)
            return None, None, None

        with (
            replaced(self, prediction_step=step, gather_function=self.gather_function),
            replaced(self.args, include_for_metrics=[]),
        ):
            output = loop()
        self._over_all_ranks(sums)
        return output._replace(num_samples=int(sums["examples"])), sums.report()
