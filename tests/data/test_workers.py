"""The bare collator in real dataloader workers."""

import pytest
import torch
from helpers import make_rows, real_rows, small_model
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from hf_pcgmlm import PCGMLMCollator

SAME_ROWS = make_rows(1, shortest=50, longest=50) * 8


def epoch_of(loader):
    return [tuple(row) for batch in loader for row in real_rows(batch, "labels")]


def loader_for(rows, collator, workers=2, **options):
    return DataLoader(rows, 2, collate_fn=collator, num_workers=workers, timeout=200 if workers else 0, **options)


@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("persistent", [False, True])
def test_no_two_ranks_workers_or_epochs_replay_a_stream(tok, monkeypatch, seed, persistent):
    def run(rank):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(0)
        loader = loader_for(SAME_ROWS, PCGMLMCollator(tok, seed=seed), persistent_workers=persistent)
        return epoch_of(loader) + epoch_of(loader)

    first = run(0)
    assert first == run(0) and len(set(first + run(1))) == 32


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.slow
def test_running_workers_follow_the_mode_and_the_epoch(tok, method):
    torch.manual_seed(3)
    collator = PCGMLMCollator(tok)
    rows = [{"input_ids": row, "mask_key": i} for i, row in enumerate(SAME_ROWS)]
    loader = loader_for(rows, collator, persistent_workers=True, multiprocessing_context=method)
    seen = epoch_of(loader) + epoch_of(loader)
    for epoch in (0, 1):
        collator.set_epoch(epoch)
        seen += epoch_of(loader)
        assert seen[-8:] == epoch_of(loader_for(rows, collator, workers=0))
    assert len(set(seen)) == 32


def test_static_masks_without_a_seed_are_the_same_in_every_worker(tok):
    collator, rows = PCGMLMCollator(tok, static=True), make_rows(8)
    torch.manual_seed(9)
    assert epoch_of(loader_for(rows, collator)) == epoch_of(loader_for(rows, collator, workers=0))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_trainer_gets_new_masks_each_epoch_and_the_same_run_from_a_seed(tok, tmp_path, workers):
    def run(seed):
        model, seen = small_model(), []
        model.register_forward_pre_hook(
            lambda _, __, batch: seen.extend(map(tuple, batch["labels"].tolist())), with_kwargs=True
        )
        args = TrainingArguments(tmp_path, num_train_epochs=2, seed=seed, dataloader_num_workers=workers, use_cpu=True)
        Trainer(model, args, PCGMLMCollator(tok), [{"input_ids": row} for row in SAME_ROWS]).train()
        return seen

    first = run(1)
    assert len(set(first)) == 16 and first == run(1) != run(2)
