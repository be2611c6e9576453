"""A `Trainer` whose run is the same on any workers, ranks and batch split, and after a resume."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from datasets import Dataset
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollator, PreTrainedModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.trainer_utils import EvalLoopOutput

from ..data.collators.base import SeededCollator, TrainingPosition, masking_settings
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
from ..model.speed_up import is_fast
from ..objectives import objective_of
from ..objectives.base import Batch, HostWork, base_model_of, real_tokens
from ..objectives.sums import MetricSums
from ..pcg32 import hash_ints, permutation
from .arguments import data_seed, refuse_unsupported, sampling_strategy
from .checkpoints import CheckpointingTrainer, uses_flash_attention
from .evaluation import evaluate_batches, score_batch
from .fast_path import fast_path, why_not_installable
from .loader import FILLER, BatchSampler, Collate, Prefetcher, make_loader

logger = logging.getLogger(__name__)


class _SetEpoch(TrainerCallback):
    """Tells the sampler and the collator the epoch, also after a resume."""

    sampler: BatchSampler
    collator: DataCollator

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        sized = isinstance(self.sampler.dataset, Sized)
        self.next_epoch: int = state.global_step // _steps_per_epoch(self.sampler) if sized else 0

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        self.sampler.epoch = self.next_epoch
        if hasattr(self.collator, "set_epoch"):
            self.collator.set_epoch(self.next_epoch)
        self.next_epoch += 1


def _steps_per_epoch(sampler: BatchSampler) -> int:
    return max(1, -(-len(sampler) // sampler.accumulation))


def _predicted_ids(logits: Tensor | tuple[Tensor, ...], labels: Tensor) -> Tensor:
    logits = logits[0] if isinstance(logits, tuple) else logits
    return logits.argmax(-1) if logits.ndim == 3 else logits


class PCGMLMTrainer(CheckpointingTrainer):
    """`Trainer` for any masked LM, with keyed masks, exact evaluation and safe checkpoints.

    docs/reproducibility.md states what it guarantees. It takes `Trainer`'s arguments, and:

    Args:
        token_counts: how often each id occurs in the training text; adds `eval_unigram_loss`.
        data_fingerprint: any string that identifies the data; a resume with another is refused.
        speed_up: use the fast path in training steps, if `speed_up` supports the model. The model is left as it was.
    """

    def __init__(
        self,
        *args: Any,
        token_counts: ArrayLike | None = None,
        data_fingerprint: str | None = None,
        speed_up: bool = True,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(Trainer.__init__).bind(self, *args, **kwargs).arguments
        is_packed, arguments = isinstance(given.get("model"), PackedModel), given.get("args")
        if is_packed and arguments and arguments.world_size > 1 and arguments.ddp_find_unused_parameters is None:
            arguments.ddp_find_unused_parameters = False  # none is unused, and the search waits for the device
        super().__init__(*args, **kwargs)
        if given.get("data_collator") is None:
            if self.processing_class is None:
                raise UsageError("PCGMLMTrainer needs a data_collator, or a tokenizer as processing_class")
            self.data_collator = PCGMLMCollator(self.processing_class)
        if not isinstance(self.data_collator, SeededCollator):
            logger.warning("The collator is not from hf_pcgmlm, so the seed and the example do not fix its masks.")
        base = base_model_of(self.model)
        self._objective = objective_of(base)
        refuse_unsupported(self.args, self._objective, self.compute_loss_func is not None)
        padding_free = getattr(self.data_collator, "padding_free", False)
        if padding_free and not isinstance(base, PackedModel) and not uses_flash_attention(base):
            raise UsageError("padding_free needs our BERT or ModernBERT, or flash attention; others mix the texts up")
        if self.preprocess_logits_for_metrics is None and not self.args.batch_eval_metrics:
            self.preprocess_logits_for_metrics: Callable[..., Tensor] | None = _predicted_ids
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the step's label count for every model
        self._token_counts, self._data_fingerprint = token_counts, data_fingerprint
        self._tokens_in_step: Tensor | None = None
        self._sums: MetricSums | None = None
        self._speed_up = speed_up and self.model_init is None
        self._prefetcher, self._epochs = Prefetcher(), _SetEpoch()
        self.add_callback(self._epochs)

    # Data

    def _collate(self, host_work: HostWork | None = None) -> Collate:
        columns = None
        if self.args.remove_unused_columns:
            columns = {*inspect.signature(base_model_of(self.model).forward).parameters, *HELPER_COLUMNS, "labels"}
            columns |= {LENGTHS} if getattr(self.data_collator, "padding_free", False) else set()
        return Collate(self.data_collator, columns, host_work)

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
        sampler = self._epochs.sampler
        step = batch_number // sampler.accumulation
        if isinstance(sampler.dataset, Sized):
            epoch, batch = divmod(batch_number, len(sampler))
            step = epoch * _steps_per_epoch(sampler) + batch // sampler.accumulation
        return min(1.0, step / max(1, self.state.max_steps - 1))

    def _sampler(self, dataset: Dataset, batch_size: int) -> BatchSampler:
        return BatchSampler(dataset, batch_size, self.args.seed, self.args.process_index, self.args.world_size)

    def get_train_dataloader(self) -> DataLoader:
        dataset, args = self.train_dataset, self.args
        if dataset is None:
            raise UsageError("training needs a train_dataset")
        sampler = replace(self._sampler(dataset, self._batch_size()), order=self._order, progress=self._progress)
        sampler.epoch, sampler.drop_last = 0, args.dataloader_drop_last
        sampler.accumulation = args.gradient_accumulation_steps
        if isinstance(dataset, Sized) and len(sampler) == 0:
            raise UsageError(f"{len(dataset)} training examples make no batch of {sampler.global_batch_size}")
        self._epochs.sampler, self._epochs.collator = sampler, self.data_collator
        base = base_model_of(self.model)
        unpads = self._installs_fast_path(base) or is_fast(base) or self._objective.owns_loss
        host_work = self._objective.host_work(base, args.device) if unpads else None
        return make_loader(sampler, self._collate(host_work), args)

    def get_eval_dataloader(self, eval_dataset: str | Dataset | None = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise UsageError("evaluation needs an eval_dataset")
        return make_loader(self._sampler(dataset, self.args.eval_batch_size), self._collate(), self.args)

    def get_test_dataloader(self, test_dataset: Dataset) -> DataLoader:
        """An accelerate loader with the evaluation masks, since `predict` and `compute_metrics` gather examples."""
        collate = self._collate().at(TrainingPosition(self.args.seed, EVAL_EPOCH))
        loader = DataLoader(test_dataset, self.args.eval_batch_size, collate_fn=collate, generator=torch.Generator())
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

    def _installs_fast_path(self, base: PreTrainedModel) -> bool:
        return self._speed_up and not is_fast(base) and why_not_installable(base) is None

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor]:
        """Return a step's batches, and how many labels they hold over all ranks."""
        batches = list(islice(epoch_iterator, self._unless_finished(num_batches)))
        counts = torch.zeros(2, dtype=torch.long)
        for batch in batches:
            if FILLER not in batch:
                counts += torch.stack([(batch["labels"] != IGNORE).sum(), real_tokens(batch).sum()]).to("cpu")
        counts = send(counts, device)
        if self.args.average_tokens_across_devices:
            counts = self.accelerator.reduce(counts, "sum")
        self._tokens_in_step = counts[1]
        return self._prefetcher.send(batches, device), counts[0]

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> Tensor | tuple[Tensor, object]:
        """Return this batch's share of the step's mean loss, whether or not the model takes `num_items_in_batch`."""
        inputs, total = dict(inputs), num_items_in_batch
        filler = inputs.pop(FILLER, False)
        if total is None:
            return super().compute_loss(model, inputs, return_outputs)
        own = (inputs["labels"] != IGNORE).sum()
        base = base_model_of(self.model)
        fast = self._installs_fast_path(base) and not return_outputs  # that caller may want the logits
        if self.compute_loss_func:
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=total)
        elif (fast or is_fast(base) or self._objective.owns_loss) and not (self.label_smoother and return_outputs):
            extra = self._prefetcher.arguments(inputs) | self._objective.loss_counts(total, self._tokens_in_step)
            extra |= {SMOOTHING: self.label_smoother.epsilon} if self.label_smoother else {}
            with fast_path(base, self.accelerator) if fast else nullcontext():
                outputs = model(**inputs | extra)
            loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        else:
            mean, outputs = super().compute_loss(model, inputs, return_outputs=True)  # NaN for a batch without labels
            loss = torch.where(own > 0, mean, 0.0) * own / total.clamp(min=1)
        ranks = self.args.world_size if self.args.average_tokens_across_devices else 1  # DDP averages their gradients
        loss = loss * (0 if filler else ranks)
        return (loss, outputs) if return_outputs else loss

    # Evaluation

    def _mask_id(self) -> int | None:
        return getattr(getattr(self.data_collator, "tokenizer", self.processing_class), "mask_token_id", None)

    def _over_all_ranks(self, sums: MetricSums) -> MetricSums:
        if self.args.world_size > 1:
            sums.vector = np.sum(gather_object([sums.vector]), axis=0)
        return sums

    def measure(self, dataset: Dataset) -> dict[str, float]:
        """Evaluate without affecting the run: no logging, callbacks, wrapping of the model or use of random state."""
        sums = evaluate_batches(self.model, self._objective, self.get_eval_dataloader(dataset), self._mask_id())
        return self._over_all_ranks(sums).report()

    def prediction_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> tuple[Tensor | None, ...]:
        if self._sums is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        with self.compute_loss_context_manager():
            score_batch(model, self._objective, send_to_device(inputs, self.args.device), self._mask_id(), self._sums)
        return None, None, None

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        loop = super().evaluation_loop
        if not isinstance(dataloader.batch_sampler, BatchSampler):
            return loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        self._sums = sums = self._objective.sums(self.model.config, self._token_counts)
        try:
            output = loop(dataloader, description, True, ignore_keys, metric_key_prefix)
        finally:
            self._sums = None
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self._over_all_ranks(sums).report().items()}
        if self.compute_metrics is not None:
            gathering = self.get_test_dataloader(dataloader.batch_sampler.dataset)
            output = loop(gathering, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        output.metrics.pop(f"{metric_key_prefix}_loss", None)  # a mean over batches, where ours is over tokens
        return output._replace(metrics=metrics | output.metrics, num_samples=int(sums["examples"]))
