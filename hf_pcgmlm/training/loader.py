"""A data loader whose batches depend on the seed and the step alone, not on workers, ranks or a resume.

The main process writes a ticket for each batch: which rows, and at which moment of the run. Workers only fill it.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..data.collators.base import TrainingPosition, at_position
from ..data.collators.seeding import EVAL_EPOCH
from ..errors import UsageError
from ..model.packed.layout import send

FILLER = "is_filler"  # marks a batch that only keeps a rank in step with the others; it counts for nothing


@dataclass
class BatchSpec:
    rows: list[Any]  # indices, or a stream's examples
    moment: TrainingPosition
    filler: bool


class BatchSampler:
    """Deals rows to the ranks in turn. No row is dropped or used twice to even out the last batch."""

    def __init__(
        self,
        dataset: Any,
        args: Any,
        batch_size: int,
        order: Callable[[int], Sequence[int]] | None = None,
        progress: Callable[[int], float] | None = None,
    ) -> None:
        """`progress` maps a batch's number in the run to 0..1; without it, this is evaluation."""
        self.dataset, self.batch_size, self.order, self.progress = dataset, batch_size, order, progress
        self.seed, self.rank, self.stride = args.seed, args.process_index, batch_size * args.world_size
        self.training = progress is not None
        self.drop_last = self.training and args.dataloader_drop_last
        self.accumulation = args.gradient_accumulation_steps
        self.streamed = isinstance(dataset, IterableDataset)
        self.epoch = 0 if self.training else EVAL_EPOCH

    def __len__(self) -> int:
        rows = len(self.dataset)  # a stream's TypeError tells Trainer that there is no length
        return rows // self.stride if self.drop_last else -(-rows // self.stride)

    def _groups(self, epoch: int) -> Iterator[list[Any]]:
        if self.training and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        if self.streamed:
            rows = iter(self.dataset)
        else:
            rows = map(int, self.order(epoch)) if self.order else iter(range(len(self.dataset)))
        while (group := list(islice(rows, self.stride))) and not (self.drop_last and len(group) < self.stride):
            yield group

    def __iter__(self) -> Iterator[BatchSpec]:
        # Trainer resumes a stream by skipping batches of its first epoch, so its epochs are made to look like one.
        endless = self.training and not hasattr(self.dataset, "__len__")
        number = 0 if endless or not self.training else None
        for epoch in count() if endless else [self.epoch]:
            number = start = epoch * len(self) if number is None else number
            for group in self._groups(epoch):
                own = group[self.rank * self.batch_size :][: self.batch_size]
                moment = TrainingPosition(self.seed, epoch, self.progress(number) if self.progress else 0.0)
                yield BatchSpec(own or group[:1], moment, filler=not own)
                number += 1
            if self.training and number == start:
                raise UsageError(f"the training data gives no batch in epoch {epoch}: it is empty, used up, or dropped")
            while endless and number % self.accumulation:  # a step never spans two epochs, however it is split
                yield BatchSpec(group[:1], moment, filler=True)
                number += 1


class Batch(dict[str, Any]):
    ahead: dict[str, Any] = {}  # more arguments for the model, which the loader has made from this batch


@dataclass
class Collate:
    """A collator behind the removal of unused columns."""

    collator: Any
    columns: set[str] | None  # those to keep; None keeps all
    ahead: Callable[[Any], dict[str, Any]] | None = None

    def at(self, moment: TrainingPosition) -> "Collate":
        return Collate(at_position(self.collator, moment), self.columns, self.ahead)

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        if (keep := self.columns) and isinstance(rows[0], Mapping):
            rows = [{k: v for k, v in row.items() if k in keep} if "input_ids" in row else row for row in rows]
        batch = Batch(self.collator(rows))
        if self.ahead and "labels" in batch:
            batch.ahead = self.ahead(batch)
        return batch


class _BatchMaker(Dataset):
    """Turns a ticket into a batch."""

    def __init__(self, dataset: Any, collate: Collate) -> None:
        columns = collate.columns
        if columns and isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
            transformed = dataset.format["type"] == "custom"
            dataset = dataset if transformed else dataset.remove_columns(list(set(dataset.column_names) - columns))
        self.length = len(dataset) if hasattr(dataset, "__len__") else None
        self.dataset = None if isinstance(dataset, IterableDataset) else dataset
        self.collate = collate

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("a stream has no length")
        return self.length

    def __getitems__(self, ticket: BatchSpec) -> dict[str, Any]:
        rows = ticket.rows
        if self.dataset is not None:
            many = getattr(self.dataset, "__getitems__", None)
            rows = many(rows) if many else [self.dataset[i] for i in rows]
        batch = self.collate.at(ticket.moment)(rows)
        if ticket.filler:
            batch[FILLER] = True
        return batch


class Prefetcher:
    """What the loader worked out for a step's batches. It is dropped if they are changed."""

    def __init__(self) -> None:
        self._known: list[tuple[dict[str, tuple[torch.Tensor, int]], dict[str, Any]]] = []

    def send(self, batches: list[dict[str, Any]], device: torch.device) -> list[dict[str, Any]]:
        """The batches on the device. The host does not wait for the copies."""

        def sent(values: dict[str, Any]) -> dict[str, Any]:
            return {name: x.sent(device) if hasattr(x, "sent") else send(x, device) for name, x in values.items()}

        ready = [sent(getattr(batch, "ahead", {})) for batch in batches]
        batches = list(map(sent, batches))
        stamps = ({name: (x, x._version) for name, x in batch.items() if torch.is_tensor(x)} for batch in batches)
        self._known = list(zip(stamps, ready, strict=True))
        return batches

    def arguments(self, inputs: dict[str, Any]) -> dict[str, Any]:
        for stamps, ready in self._known:
            same = (inputs[name] is x and x._version == version for name, (x, version) in stamps.items())
            if inputs.keys() == stamps.keys() and all(same):
                return ready
        return {}


def _unchanged(batch: Any) -> Any:
    return batch


def _leave_signals_to_the_parent(worker_id: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach workers too. They must outlive it, so that the run can save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        parent = os.getppid()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

        def wait() -> None:
            while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent:
                pass
            os._exit(0)

        threading.Thread(target=wait, daemon=True).start()


def make_loader(tickets: BatchSampler, collate: Collate, args: Any) -> DataLoader:
    return DataLoader(
        _BatchMaker(tickets.dataset, collate),
        batch_sampler=tickets,  # type: ignore[arg-type]
        collate_fn=_unchanged,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
        persistent_workers=args.dataloader_persistent_workers and tickets.training,  # the others serve one pass
        prefetch_factor=args.dataloader_prefetch_factor,
        multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator().manual_seed(args.seed + args.process_index),  # leaves dropout's stream alone
    )
