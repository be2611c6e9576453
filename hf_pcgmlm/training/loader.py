"""A data loader whose batches depend on the seed and the step alone, not on workers, ranks or a resume.

The main process specifies each batch: its examples and its position in the run. Workers fetch and collate it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any, NamedTuple, Self

import datasets
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from transformers import DataCollator, DataCollatorForLanguageModeling, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import get_length_grouped_indices

from ..data.collators.base import EVAL_EPOCH, SeededCollator, TrainingPosition, at_position
from ..data.collators.padding import HELPER_COLUMNS, LENGTHS
from ..data.corpus.streaming import MixedDataset
from ..errors import UsageError
from ..model.layout import send
from ..model.ops.internals import tensor_version
from ..pcg32 import hash_ints, permutation
from ..utils.process import leave_signals_to_the_parent
from .arguments import data_seed, sampling_strategy
from .objectives import Batch, HostWork

Order = Callable[[int], Iterable[int]]  # from an epoch to the indices of its examples
Progress = Callable[[int], float]  # from a step to its place in the run, 0 to 1


class BatchSpec(NamedTuple):
    examples: list[Any]  # indices, or the examples themselves for an iterable dataset
    position: TrainingPosition
    filler: bool


@dataclass
class BatchSampler:
    """Shards each global batch over the ranks. No example is dropped or repeated to even out the last batch."""

    dataset: datasets.Dataset | Dataset | Iterator[object]
    batch_size: int
    seed: int
    rank: int = 0
    world_size: int = 1
    epoch: int = EVAL_EPOCH  # the fields from here on are for training
    order: Order | None = None
    progress: Progress | None = None
    accumulation: int = 1
    drop_last: bool = False

    def __post_init__(self) -> None:
        self.global_batch_size = self.batch_size * self.world_size
        self.training = self.progress is not None
        self.iterable = isinstance(self.dataset, IterableDataset | Iterator)

    @classmethod
    def for_training(
        cls, dataset: Any, batch_size: int, args: TrainingArguments, order: Order, progress: Progress
    ) -> Self:
        ranks, accumulation = (args.process_index, args.world_size), args.gradient_accumulation_steps
        sampler = cls(
            dataset, batch_size, args.seed, *ranks, 0, order, progress, accumulation, args.dataloader_drop_last
        )
        if isinstance(dataset, Sized) and len(sampler) == 0:
            raise UsageError(f"{len(dataset)} training examples make no batch of {sampler.global_batch_size}")
        return sampler

    def __len__(self) -> int:
        size = len(self.dataset)  # type: ignore[arg-type]  # a TypeError tells Trainer that there is no length
        return size // self.global_batch_size if self.drop_last else -(-size // self.global_batch_size)

    def steps_per_epoch(self) -> int:
        return max(1, -(-len(self) // self.accumulation))

    def step_of(self, batch_number: int) -> int:
        """The optimizer step that a batch belongs to, given its number in the run."""
        if not isinstance(self.dataset, Sized):
            return batch_number // self.accumulation
        epoch, batch = divmod(batch_number, len(self))
        return epoch * self.steps_per_epoch() + batch // self.accumulation

    def _global_batches(self, epoch: int) -> Iterator[list[Any]]:
        if self.training and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        source: Any = self.dataset
        if not self.iterable:
            source = map(int, self.order(epoch)) if self.order else range(len(source))
        examples, size = iter(source), self.global_batch_size
        while (batch := list(islice(examples, size))) and not (self.drop_last and len(batch) < size):
            yield batch

    def __iter__(self) -> Iterator[BatchSpec]:
        # Trainer resumes a stream by skipping batches of its first epoch, so all its epochs are chained into one.
        endless = self.training and not isinstance(self.dataset, Sized)
        number = self.epoch * len(self) if self.training and not endless else 0
        for epoch in count() if endless else [self.epoch]:
            first = number
            for batch in self._global_batches(epoch):
                own = batch[self.rank * self.batch_size :][: self.batch_size]
                position = TrainingPosition(
                    self.seed, epoch, self.progress(self.step_of(number)) if self.progress else 0.0
                )
                yield BatchSpec(own or batch[:1], position, filler=not own)
                number += 1
            if self.training and number == first:
                raise UsageError(f"the training data gives no batch in epoch {epoch}: it is empty, used up, or dropped")
            while endless and number % self.accumulation:  # a step never spans two epochs, however it is split
                yield BatchSpec(batch[:1], position, filler=True)
                number += 1


def epoch_order(dataset: Any, args: TrainingArguments, global_batch_size: int, epoch: int) -> Iterable[int]:
    """Return the indices of an epoch's examples, in an order that depends on the seed and the epoch alone."""
    if isinstance(dataset, MixedDataset):
        return dataset.order(epoch)
    if sampling_strategy(args) == "sequential":
        return range(len(dataset))
    if sampling_strategy(args) == "random":
        return permutation(len(dataset), data_seed(args), epoch)
    if args.length_column_name in (getattr(dataset, "column_names", None) or ()):
        lengths = list(dataset[args.length_column_name])
    else:
        lengths = [len(dataset[i]["input_ids"]) for i in range(len(dataset))]
    generator = torch.Generator().manual_seed(hash_ints(data_seed(args), epoch))
    return get_length_grouped_indices(lengths, global_batch_size, generator=generator)


def collator_columns(collator: DataCollator) -> set[str]:
    """Return the columns that a collator reads, besides those that the model takes."""
    if isinstance(collator, SeededCollator):
        return {*HELPER_COLUMNS, *([LENGTHS] if getattr(collator, "padding_free", False) else [])}
    if type(collator) is DataCollatorForLanguageModeling:
        return {"offset_mapping", "special_tokens_mask"} if collator.whole_word_mask else set()
    return {"label", "label_ids", *HELPER_COLUMNS}  # the user's own collator may wrap one of this package's


class PreparedBatch(dict[str, Any]):
    precomputed: Mapping[str, object] = {}  # further arguments for the model, which a worker made from this batch
    filler = False


def is_filler(batch: object) -> bool:
    """Return whether this batch only keeps a rank in step with the others, and so has a weight of zero."""
    return isinstance(batch, PreparedBatch) and batch.filler


@dataclass
class Collate:
    """Removes unused columns, collates, and does the objective's host work."""

    collator: DataCollator
    columns: set[str] | None  # those to keep; None keeps all
    host_work: HostWork | None = None

    def at(self, position: TrainingPosition) -> "Collate":
        return replace(self, collator=at_position(self.collator, position))

    def __call__(self, examples: list[Any]) -> PreparedBatch:
        if (keep := self.columns) and isinstance(examples[0], Mapping):
            examples = [{k: v for k, v in e.items() if k in keep} if "input_ids" in e else e for e in examples]
        batch = PreparedBatch(self.collator(examples))
        if self.host_work and "labels" in batch:
            batch.precomputed = self.host_work(batch)
        return batch


class _BatchMaker(Dataset):
    """Turns a `BatchSpec` into a batch."""

    def __init__(self, sampler: BatchSampler, collate: Collate) -> None:
        dataset, columns = sampler.dataset, collate.columns
        is_table = isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"
        if columns and is_table and "input_ids" in (names := getattr(dataset, "column_names", ())):
            dataset = datasets.Dataset.remove_columns(dataset, list(set(names) - columns))
        self.length = len(dataset) if isinstance(dataset, Sized) else None
        self.dataset: datasets.Dataset | None = None if sampler.iterable else dataset
        self.collate = collate

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("a stream has no length")
        return self.length

    def __getitems__(self, spec: BatchSpec) -> PreparedBatch:
        examples = spec.examples
        if self.dataset is not None:
            fetch_many = getattr(self.dataset, "__getitems__", None)
            examples = fetch_many(examples) if fetch_many else [self.dataset[i] for i in examples]
        batch = self.collate.at(spec.position)(examples)
        batch.filler = spec.filler
        return batch


class Prefetcher:
    """Sends a step's batches to the device, and keeps their precomputed arguments while they stay unchanged."""

    def __init__(self) -> None:
        self._known: list[tuple[dict[str, tuple[torch.Tensor, int]], Mapping[str, object]]] = []

    def send(self, batches: Sequence[Batch], device: torch.device) -> list[Batch]:
        """Return the batches on the device. The host does not wait for the copies."""

        def on_device(values: Mapping[str, Any]) -> Batch:
            return {name: x.sent(device) if hasattr(x, "sent") else send(x, device) for name, x in values.items()}

        precomputed = [on_device(getattr(batch, "precomputed", {})) for batch in batches]
        sent = [PreparedBatch(on_device(batch)) for batch in batches]
        for copy, batch in zip(sent, batches, strict=True):
            copy.filler = is_filler(batch)
        versions = ({name: (x, tensor_version(x)) for name, x in batch.items() if torch.is_tensor(x)} for batch in sent)
        self._known = list(zip(versions, precomputed, strict=True))
        return list(sent)

    def arguments(self, inputs: Batch) -> dict[str, object]:
        for versions, precomputed in self._known:
            same = (inputs[name] is x and tensor_version(x) == version for name, (x, version) in versions.items())
            if inputs.keys() == versions.keys() and all(same):
                return dict(precomputed)
        return {}


def _unchanged(batch: Any) -> PreparedBatch:
    return batch


def make_loader(sampler: BatchSampler, collate: Collate, args: TrainingArguments | None = None) -> DataLoader:
    """Return a loader of the sampler's batches. It has workers only if `args` asks for them."""
    workers = args and {
        "num_workers": args.dataloader_num_workers,
        "pin_memory": args.dataloader_pin_memory and args.device.type == "cuda",
        "persistent_workers": args.dataloader_persistent_workers and sampler.training,  # others serve one pass
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
    }
    return DataLoader(
        _BatchMaker(sampler, collate),
        batch_sampler=sampler,  # type: ignore[arg-type]
        collate_fn=_unchanged,
        worker_init_fn=leave_signals_to_the_parent,
        generator=torch.Generator().manual_seed(sampler.seed + sampler.rank),  # leaves dropout's generator alone
        **workers or {},
    )


class SetEpoch(TrainerCallback):
    sampler: BatchSampler | None = None  # None where a subclass builds the data loader
    collator: DataCollator | None = None
    next_epoch = 0

    def on_train_begin(self, args: object, state: TrainerState, *_: object, **__: object) -> None:
        if self.sampler is None:
            self.next_epoch = int(state.epoch or 0)
        elif isinstance(self.sampler.dataset, Sized):
            self.next_epoch = state.global_step // self.sampler.steps_per_epoch()
        else:
            self.next_epoch = 0

    def on_epoch_begin(self, *_: object, **__: object) -> None:
        if self.sampler is not None:
            self.sampler.epoch = self.next_epoch
        if set_epoch := getattr(self.collator, "set_epoch", None):
            set_epoch(self.next_epoch)
        self.next_epoch += 1
