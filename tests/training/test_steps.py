"""What happens within the steps of `PCGMLMTrainer`: no read from the device, and no going on after a NaN."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from helpers import assert_close, modern_twins, small_model
from reads import device_reads
from runs import DROPOUT, make_trainer, outcome
from safetensors.torch import load_file
from transformers import TrainerCallback

from hf_pcgmlm import PCGElectraForPreTraining, PCGMLMTrainer
from hf_pcgmlm.model import packed as inputs
from hf_pcgmlm.training.optimizers import muon_for

MODELS = {
    "bert": lambda: small_model(**DROPOUT),
    "modernbert": lambda: modern_twins()[0].float(),
    "electra": lambda: small_model(PCGElectraForPreTraining),
}


class Counter(TrainerCallback):
    """Counts from the end of step 1 to the end of the step `last`, before that one logs."""

    def __init__(self, last):
        self.last, self.stack = last, ExitStack()

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.reads = self.stack.enter_context(device_reads())
        elif state.global_step == self.last:
            self.stack.close()


@pytest.mark.slow
@pytest.mark.parametrize("rounded", [False, True])
@pytest.mark.parametrize(("kind", "flat"), [("bert", False), ("modernbert", True), ("electra", False)])
def test_between_logging_steps_nothing_is_read_from_the_device(tmp_path, monkeypatch, rounded, kind, flat):
    """A worker does the host's part here, so that every tensor of this process can stand for a device's."""
    monkeypatch.setattr(inputs, "ROUNDED_ON", {"cpu"} if rounded else set())
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "dataloader_num_workers": 1}
    found = {}
    for every in (7, 3):
        model, counter = MODELS[kind](), Counter(last=6)
        options = {**settings, "optim": "adamw_torch_fused", "max_steps": 7, "logging_steps": every}
        trainer = make_trainer(tmp_path, model, masking={"padding_free": flat}, **options)
        trainer.optimizer = muon_for(model, trainer.args) if flat else None
        trainer.add_callback(counter)
        with counter.stack:
            trainer.train()
        found[every] = counter.reads
    assert found[7] == [] and found[3]


def test_the_loaders_layout_is_dropped_where_a_subclass_changes_the_batch(tmp_path):
    class Shortening(PCGMLMTrainer):
        def compute_loss(self, model, batch, *rest, **more):
            batch["attention_mask"][:, 4:], batch["labels"][:, 4:] = 0, -100
            found = super().compute_loss(model, batch, *rest, **more)
            assert_close(found, model(**batch, **more).loss, 1e-6)
            return found

    trainer = make_trainer(tmp_path, max_steps=2)
    assert all(map(torch.is_tensor, next(iter(trainer.get_train_dataloader())).values()))
    trainer.__class__ = Shortening
    assert trainer.train().global_step == 2


def test_a_run_without_padding_is_the_padded_run(tmp_path):
    flat, padded = (make_trainer(tmp_path, masking={"padding_free": free}) for free in (True, False))
    flat.train()
    expected = outcome(padded)
    assert_close(dict(flat.model.named_parameters()), expected["weights"], 1e-5)
    assert flat.evaluate()["eval_loss"] == pytest.approx(expected["metrics"]["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_value_that_is_not_finite_stops_the_run_names_its_step_and_keeps_the_last_good_checkpoint(tmp_path, where):
    trainer = make_trainer(tmp_path, logging_steps=100, save_strategy="steps", save_steps=2, save_total_limit=1)
    gain = trainer.model.cls.predictions.transform.LayerNorm

    def spoil(value):
        return value * torch.nan if trainer.state.global_step == 4 else value

    gain.weight.register_hook(spoil) if where == "gradient" else gain.register_forward_hook(lambda *x: spoil(x[2]))
    with pytest.raises(ValueError, match="not finite at step 5"):
        trainer.train()
    assert [path.name for path in Path(tmp_path).iterdir()] == ["checkpoint-4"]
    assert all(
        tensor.isfinite().all() for tensor in load_file(tmp_path / "checkpoint-4" / "model.safetensors").values()
    )
