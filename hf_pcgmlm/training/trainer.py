"""A `Trainer` whose run is the same on any workers, ranks and batch split, and after a resume."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import get_length_grouped_indices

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
from ..objectives.base import base_model_of, real_tokens
from ..objectives.sums import MetricSums
from ..pcg32 import hash_ints, permutation
from .arguments import data_seed, refuse_unsupported, sampling_strategy
from .checkpoints import CheckpointingTrainer
from .fast_path import FastPath
from .loader import FILLER, BatchSampler, Collate, Prefetcher, make_loader

logger = logging.getLogger(__name__)


class _SetEpoch(TrainerCallback):
    tickets: BatchSampler
    collator: Any

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if hasattr(self.tickets.dataset, "__len__"):
            self.tickets.epoch = self.next_epoch
        if hasattr(self.collator, "set_epoch"):
            self.collator.set_epoch(self.next_epoch)
        self.next_epoch += 1

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps:  # Trainer would take one more step after a run's last checkpoint
            control.should_training_stop = True
        sized = hasattr(self.tickets.dataset, "__len__")
        self.next_epoch: int = state.global_step // _steps_per_epoch(self.tickets, args) if sized else 0


def _steps_per_epoch(tickets: BatchSampler, args: Any) -> int:
    return max(1, -(-len(tickets) // args.gradient_accumulation_steps))


def _keeps_texts_apart(model: Any) -> bool:
    return isinstance(model, PackedModel) or "flash" in str(getattr(model.config, "_attn_implementation", ""))


def _likeliest(logits: Any, labels: Tensor) -> Tensor:
    logits = logits[0] if isinstance(logits, tuple) else logits
    return logits.argmax(-1) if logits.ndim == 3 else logits


class PCGMLMTrainer(CheckpointingTrainer):
    """`Trainer` for any masked LM, with keyed masks, exact evaluation and safe checkpoints.

    docs/reproducibility.md states its promise. It takes `Trainer`'s arguments, and:

    Args:
        token_counts: how often each id stands in the training text; adds `eval_unigram_loss`.
        data_fingerprint: anything that names the data; a resume with another is refused.
        speed_up: take the route of `speed_up` in training steps, for a stock model that it knows. The model is left
            as it was.
    """

    def __init__(
        self,
        *args: Any,
        token_counts: Any = None,
        data_fingerprint: str | None = None,
        speed_up: bool = True,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(Trainer.__init__).bind(self, *args, **kwargs).arguments
        ours, asked = isinstance(given.get("model"), PackedModel), given.get("args")
        if ours and asked is not None and asked.world_size > 1 and asked.ddp_find_unused_parameters is None:
            asked.ddp_find_unused_parameters = False  # ours use all, and the search reads from the device
        super().__init__(*args, **kwargs)
        if given.get("data_collator") is None:
            if self.processing_class is None:
                raise UsageError("PCGMLMTrainer needs a data_collator, or a tokenizer as processing_class")
            self.data_collator = PCGMLMCollator(self.processing_class)
        if not isinstance(self.data_collator, SeededCollator):
            logger.warning(
                "The collator is not one of hf_pcgmlm's, so its masks are not fixed by the seed and the row."
            )
        self._objective = objective_of(base_model_of(self.model))
        refuse_unsupported(self.args, self._objective, self.compute_loss_func is not None)
        if getattr(self.data_collator, "padding_free", False) and not _keeps_texts_apart(base_model_of(self.model)):
            raise UsageError("padding_free needs our BERT or ModernBERT, or flash attention; others mix the texts up")
        if self.preprocess_logits_for_metrics is None and not self.args.batch_eval_metrics:
            self.preprocess_logits_for_metrics: Callable[..., Tensor] | None = _likeliest
        self.model_accepts_loss_kwargs = True  # `compute_loss` divides by the step's labels for every model
        self._token_counts, self._data_fingerprint = token_counts, data_fingerprint
        self._tokens_in_step: Tensor | None = None
        self._sums: MetricSums | None = None
        self._route = FastPath(speed_up and self.model_init is None)
        self._ahead, self._epochs = Prefetcher(), _SetEpoch()
        self.add_callback(self._epochs)

    # Data

    def _collate(self, ahead: Any = None) -> Collate:
        columns = None
        if self.args.remove_unused_columns:
            columns = {*inspect.signature(base_model_of(self.model).forward).parameters, *HELPER_COLUMNS, "labels"}
            columns |= {LENGTHS} if getattr(self.data_collator, "padding_free", False) else set()
        return Collate(self.data_collator, columns, ahead)

    def _order(self, epoch: int) -> Sequence[int]:
        dataset, strategy = self.train_dataset, sampling_strategy(self.args)
        if isinstance(dataset, MixedDataset):
            return dataset.order(epoch)
        if strategy == "sequential":
            return range(len(dataset))
        if strategy == "random":
            return permutation(len(dataset), data_seed(self.args), epoch)  # type: ignore[return-value]
        if self.args.length_column_name in (getattr(dataset, "column_names", None) or ()):
            lengths = list(dataset[self.args.length_column_name])
        else:
            lengths = [len(dataset[i]["input_ids"]) for i in range(len(dataset))]
        generator = torch.Generator().manual_seed(hash_ints(data_seed(self.args), epoch))
        return get_length_grouped_indices(lengths, self.rows_per_step(), generator=generator)

    def _progress(self, batch_number: int) -> float:
        tickets, step = self._epochs.tickets, batch_number // self.args.gradient_accumulation_steps
        if hasattr(tickets.dataset, "__len__"):
            epoch, batch = divmod(batch_number, len(tickets))
            step = epoch * _steps_per_epoch(tickets, self.args) + batch // self.args.gradient_accumulation_steps
        return min(1.0, step / max(1, self.state.max_steps - 1))

    def get_train_dataloader(self) -> DataLoader:
        if self.train_dataset is None:
            raise UsageError("training needs a train_dataset")
        tickets = BatchSampler(self.train_dataset, self.args, self._rows_per_batch(), self._order, self._progress)
        if hasattr(self.train_dataset, "__len__") and len(tickets) == 0:
            raise UsageError(f"{len(self.train_dataset)} training rows make no batch of {tickets.stride}")
        self._epochs.tickets, self._epochs.collator = tickets, self.data_collator
        base = base_model_of(self.model)
        packs = self._route.forward is not None or is_fast(base) or self._objective.owns_loss
        ahead = self._objective.host_work(base, self.args.device) if packs else None
        return make_loader(tickets, self._collate(ahead), self.args)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if dataset is None:
            raise UsageError("evaluation needs an eval_dataset")
        return make_loader(BatchSampler(dataset, self.args, self.args.eval_batch_size), self._collate(), self.args)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        """For `predict` and `compute_metrics`, which gather rows across ranks in accelerate's way; same masks."""
        collate = self._collate().at(TrainingPosition(self.args.seed, EVAL_EPOCH))
        loader = DataLoader(test_dataset, self.args.eval_batch_size, collate_fn=collate, generator=torch.Generator())
        return self.accelerator.prepare(loader)

    # Training

    def _run_settings(self) -> dict[str, Any]:
        settings = masking_settings(self.data_collator, self.args.seed)
        if settings.get("final_mlm_probability") is not None:
            settings["length of the schedule"] = [self.args.max_steps, self.args.num_train_epochs]
        if not self.args.ignore_data_skip:
            settings |= {
                "rows a step": self.rows_per_step(),
                "training rows": len(self.train_dataset) if hasattr(self.train_dataset, "__len__") else None,
                "data fingerprint": self._data_fingerprint,
                "data_seed": data_seed(self.args),
                "train_sampling_strategy": sampling_strategy(self.args),
                "dataloader_drop_last": self.args.dataloader_drop_last,
            }
        return settings | self._objective.run_settings(getattr(self.model, "config", None))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._route.laid(base_model_of(self.model)):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> tuple[list[Any], Tensor]:
        """A step's batches, and the labels in them over all ranks."""
        batches = [] if self.control.should_training_stop else list(islice(epoch_iterator, num_batches))
        counts = torch.zeros(2, dtype=torch.long)
        for batch in batches:
            if FILLER not in batch:
                counts += torch.stack([(batch["labels"] != IGNORE).sum(), real_tokens(batch).sum()]).to("cpu")
        counts = send(counts, device)
        if self.args.average_tokens_across_devices:
            counts = self.accelerator.reduce(counts, "sum")
        self._tokens_in_step = counts[1]
        return self._ahead.send(batches, device), counts[0]

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """This batch's part of the step's mean loss, whether or not the model knows of the other batches."""
        inputs, total = dict(inputs), num_items_in_batch
        filler = inputs.pop(FILLER, False)
        if total is None:
            return super().compute_loss(model, inputs, return_outputs)
        own = (inputs["labels"] != IGNORE).sum()
        base = base_model_of(self.model)
        borrows = (
            self._route.forward is not None and not return_outputs and not base._forward_hooks
        )  # who may want logits
        if self.compute_loss_func:
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = self.compute_loss_func(outputs, labels, num_items_in_batch=total)
        elif (borrows or is_fast(base) or self._objective.owns_loss) and not (self.label_smoother and return_outputs):
            inputs |= self._ahead.arguments(inputs) | self._objective.loss_counts(total, self._tokens_in_step)
            with self._route.taken():
                outputs = model(**inputs, **({SMOOTHING: self.label_smoother.epsilon} if self.label_smoother else {}))
            loss = outputs["loss"] if isinstance(outputs, dict) else outputs[0]
        else:
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True)
            loss = (
                torch.where(own > 0, loss, 0.0) * own / total.clamp(min=1)
            )  # of this batch alone; NaN without a label
        ranks = self.args.world_size if self.args.average_tokens_across_devices else 1  # whose gradients get averaged
        loss = loss * (0 if filler else ranks)
        return (loss, outputs) if return_outputs else loss

    # Evaluation

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._sums is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        sums = self._objective.sums(self.model.config) if inputs.pop(FILLER, False) else self._sums
        batch = {name: value.to(self.args.device) for name, value in inputs.items()}
        tokenizer = getattr(self.data_collator, "tokenizer", self.processing_class)
        with self.compute_loss_context_manager():
            self._objective.score(model, batch, getattr(tokenizer, "mask_token_id", None), sums)
        return None, None, None

    def evaluation_loop(
        self,
        dataloader: DataLoader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        loop = super().evaluation_loop
        if not isinstance(dataloader.batch_sampler, BatchSampler):
            return loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        custom: Any = self.compute_metrics
        self.compute_metrics: Any = None
        self._sums = sums = self._objective.sums(self.model.config, self._token_counts)
        try:
            output = loop(dataloader, description, True, ignore_keys, metric_key_prefix)
        finally:
            self._sums, self.compute_metrics = None, custom
        if self.args.world_size > 1:
            sums.vector = np.sum(gather_object([sums.vector]), axis=0)
        if custom is not None:
            rows = self.get_test_dataloader(dataloader.batch_sampler.dataset)
            output = loop(rows, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in sums.report().items()}
        loss = f"{metric_key_prefix}_loss"
        return output._replace(
            metrics={**metrics, **output.metrics, loss: metrics[loss]}, num_samples=int(sums["rows"])
        )
