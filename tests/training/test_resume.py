import errno
import inspect
import json
import os
import signal
import time

import pytest
import torch
import transformers
from helpers import assert_close, labelled_texts, legacy, started, twins
from runs import Signal, make_trainer, outcome, resumable
from runs import __file__ as SCRIPT
from safetensors.torch import load_file, save_file

from hf_pcgmlm import PCGElectraForPreTraining
from hf_pcgmlm.training.base import EVAL_LOADER_HOOKS, TRAIN_LOADER_HOOKS, BaseTrainer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("options", [{"dataloader_num_workers": 2}, {"data": "stream"}], ids=["map", "stream"])
@pytest.mark.slow
def test_a_run_killed_in_mid_epoch_ends_with_identical_weights(tmp_path, options):
    with started(SCRIPT, json.dumps(options), tmp_path / "killed") as process:
        assert process.wait(300) == -signal.SIGKILL
    assert names(tmp_path / "killed")[-1] == "checkpoint-6"
    resumed = outcome(resumable(tmp_path / "killed", **options), True)
    assert_close(resumed["weights"], outcome(resumable(tmp_path / "whole", **options))["weights"], 0)


@pytest.mark.parametrize(
    "options",
    [
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "data": "stream"},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
        {"kind": PCGElectraForPreTraining},
    ],
    ids=["accumulation", "stream", "persistent", "electra"],
)
@pytest.mark.slow
def test_every_checkpoint_resumes_exactly(tmp_path, options):
    options = {**options, "lr_scheduler_type": "constant"}  # so that a step too many would show
    whole = outcome(resumable(tmp_path, **options))
    for step in (2, 4, 6, 10, 11):
        resumed = outcome(resumable(tmp_path / "again", **options), str(tmp_path / f"checkpoint-{step}"))
        assert_close(resumed["weights"], whole["weights"], 0)


def test_resuming_a_finished_fine_tuning_run_leaves_the_weights_as_they_are(cli, model_dir, tmp_path):
    (tmp_path / "data.csv").write_text("label,text\n" + "".join(f"{y},{x}\n" for y, x in labelled_texts()))
    flags = ["finetune", model_dir, "--train_file", "data.csv", "--max_steps", 3, "--lr_scheduler_type", "constant"]
    flags += ["--output_dir", "tuned", "--resume_from_checkpoint", "auto"]
    cli.text(*flags)
    first = {name: tensor.clone() for name, tensor in load_file("tuned/model.safetensors").items()}
    assert cli.json(*flags)["train_tokens_per_second"] == 0
    assert_close(load_file("tuned/model.safetensors"), first, 0)


def test_gamma_and_beta_are_restored_and_a_missing_tensor_is_refused(tmp_path):
    def upstream(folder):
        return make_trainer(folder, twins(dtype=torch.float32)[1], save_strategy="steps", save_steps=4)

    whole, weights = outcome(upstream(tmp_path)), tmp_path / "checkpoint-4" / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in legacy(load_file(weights)).items()}
    save_file(state, weights)
    assert_close(outcome(upstream(tmp_path / "again"), str(weights.parent))["weights"], whole["weights"], 0)
    del state["bert.embeddings.LayerNorm.gamma"]
    save_file(state, weights)
    with pytest.raises(ValueError, match="bert.embeddings.LayerNorm.weight is missing"):
        upstream(tmp_path).train(str(weights.parent))


def test_a_resume_with_other_settings_names_the_difference(tmp_path):
    make_trainer(tmp_path, save_strategy="steps", max_steps=1).train()
    for change, cause in [
        ({"masking": {"mlm_probability": 0.4}}, "mlm_probability was 0.3 and is now 0.4"),
        ({"masking": {"span_mask": True}}, "span_mask"),
        ({"seed": 1}, "seed was 42"),
        ({"per_device_train_batch_size": 4}, "rows a step"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make_trainer(tmp_path, **change).train(True)
    (tmp_path / "checkpoint-1" / "optimizer.pt").write_bytes(b"cut")
    with pytest.raises(ValueError, match="optimizer.pt"):
        make_trainer(tmp_path).train(True)
    (tmp_path / "checkpoint-1" / "pcgmlm_run.json").write_text('{"pcgmlm_format": 5}')
    with pytest.raises(ValueError, match="format version 5"):
        make_trainer(tmp_path).train(True)


@pytest.mark.slow
def test_while_a_save_is_under_way_or_fails_the_last_checkpoint_stands(tmp_path, monkeypatch):
    real_save, during = torch.save, []

    def save(value, path):
        during.append([name for name in names(tmp_path) if not name.startswith(".")])
        if "checkpoint-4" in str(path) and "rng_state" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        real_save(value, path)

    monkeypatch.setattr(torch, "save", save)
    with pytest.raises(OSError, match="No space"):
        resumable(tmp_path, save_total_limit=1).train()
    monkeypatch.undo()
    assert during[0] == [] and during[-1] == names(tmp_path) == ["checkpoint-2"]
    resumed = outcome(resumable(tmp_path, save_total_limit=1), True)
    assert names(tmp_path) == ["checkpoint-11"]
    assert_close(resumed["weights"], outcome(resumable(tmp_path / "whole"))["weights"], 0)


def test_an_error_during_training_stands_on_a_line_of_its_own(cli, corpus, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    message = cli.error("train", "--train_file", corpus, "--max_steps", 2, "--disable_tqdm", "false")
    assert message.startswith("pcgmlm: error: could not write")


def test_the_best_checkpoint_is_kept_and_loaded(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 2}
    trainer = resumable(tmp_path, metric_for_best_model="loss", greater_is_better=True, **options)
    final = outcome(trainer)["metrics"]["eval_loss"]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2") and final == trainer.state.best_metric
    assert names(tmp_path) == ["checkpoint-11", "checkpoint-2"]


def test_ctrl_c_saves_and_then_interrupts(tmp_path):
    trainer, before = resumable(tmp_path, save_strategy="no"), signal.getsignal(signal.SIGINT)
    trainer.add_callback(Signal(signal.SIGINT, 2))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert names(tmp_path) == ["checkpoint-3"] and signal.getsignal(signal.SIGINT) is before


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.extended)])
@pytest.mark.slow
def test_a_signal_to_the_command_and_its_workers_saves_and_resumes_exactly(cli, corpus, tmp_path, number):
    flags = [
        "train",
        "--train_file",
        corpus,
        "--max_seq_length",
        16,
        "--per_device_train_batch_size",
        2,
        "--max_steps",
        100,
    ]
    flags += ["--dataloader_num_workers", 1, "--save_steps", 19, *(["--streaming"] if number == signal.SIGTERM else [])]
    with (tmp_path / "log").open("w") as log, started("-m", "hf_pcgmlm", *flags, stderr=log) as process:
        deadline = time.monotonic() + 300
        while not list(tmp_path.glob("ckpt/checkpoint-*")) and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        os.killpg(process.pid, number)
        assert process.wait(120) == 128 + number
    assert "\nStopped, and saved" in (text := (tmp_path / "log").read_text()) and "Traceback" not in text
    assert "--resume_from_checkpoint true" in cli.error(*flags)
    cli.text(*flags, "--resume_from_checkpoint", "true")
    cli.text(*flags, "--output_dir", "whole")
    assert_close(load_file("ckpt/model.safetensors"), load_file("whole/model.safetensors"), 0)


def test_the_private_methods_that_the_trainers_use_are_still_there():
    used = {
        "_get_output_dir": ["trial"],
        "_save_checkpoint": ["model", "trial"],
        "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
        "_load_best_model": [],
        "_maybe_log_save_evaluate": [
            "tr_loss",
            "grad_norm",
            "model",
            "trial",
            "epoch",
            "ignore_keys_for_eval",
            "start_time",
            "learning_rate",
        ],
        "_save_rng_state": ["output_dir"],
        "_load_rng_state": ["checkpoint"],
        "_determine_best_metric": ["metrics", "trial"],
        "_load_optimizer_and_scheduler": ["checkpoint"],
        "_push_from_checkpoint": ["checkpoint_folder"],
    }
    assert all(hasattr(transformers.Trainer, name) for name in (*TRAIN_LOADER_HOOKS, *EVAL_LOADER_HOOKS))
    assert {n: list(inspect.signature(getattr(transformers.Trainer, n)).parameters)[1:] for n in used} == used
    assert {n for n in vars(BaseTrainer) if n[0] == "_" != n[1] and hasattr(transformers.Trainer, n)} == set(used)
