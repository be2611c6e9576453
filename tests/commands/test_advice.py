"""What a message advises must work."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import labelled_texts, run_python
from test_distill import Killed, in_its_own_folder, models, records, texts  # noqa: F401

import hf_pcgmlm as pcg
from hf_pcgmlm.commands.distill import command as stages


@pytest.fixture
def distill(models, monkeypatch):  # noqa: F811
    """Run a distillation, or kill it at its first checkpoint. Returns the steps that the call trained."""
    Path("raw.txt").write_text("\n".join(texts(400, 1)))
    usual = {"student": models("student"), "unlabelled_file": "raw.txt", "max_steps": 8, "save_steps": 4}

    def run(kill=False, **options):
        steps = []

        def step(self, args, state, *_, **__):
            if kill and state.global_step == 4:
                raise Killed
            steps.append(state.global_step)

        monkeypatch.setattr(stages.Progress, "on_step_begin", step)
        pcg.distill(models("classes"), **{**usual, **options})
        return steps

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {"overwrite_output_dir": True},
        {"budget": "2h"},
        {"cache_dir": "elsewhere"},
        {"unlabelled_file": "./raw.txt"},
        {"per_device_eval_batch_size": 2, "gradient_checkpointing": True},
    ],
)
def test_a_distillation_that_was_overwriting_a_model_continues_as_advised(distill, changes):
    distill()
    with pytest.raises(Killed):
        distill(kill=True, overwrite_output_dir=True)
    assert distill(**changes) == [4, 5, 6, 7]


def test_a_refusal_names_what_differs_and_overwriting_then_starts_over(distill):
    with pytest.raises(Killed):
        distill(kill=True)
    Path("other.txt").write_text("\n".join(texts(400, 2)))
    with pytest.raises(pcg.UsageError, match="in which --unlabelled_file is another; --seed was 42"):
        distill(unlabelled_file="other.txt", seed=1)
    with pytest.raises(pcg.UsageError, match="token_dropout was 0.0 and is now 0.3"):
        distill(token_dropout=0.3)
    assert distill(seed=1, overwrite_output_dir=True) == list(range(8))


@pytest.mark.slow
def test_a_budget_that_is_too_short_is_quoted_as_given(corpus):
    with pytest.raises(pcg.UsageError, match="a budget of 1.5s leaves no time"):
        pcg.pretrain(train_file=corpus, budget="1.5s", context_length=256)


def test_an_encoding_reaches_the_unlabelled_file_beside_a_labelled_one(distill):
    Path("raw.txt").write_text("\n".join(f"{text} é" for text in texts(400, 1)), encoding="cp1252")
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records("classes", 30, 3))))
    with pytest.raises(pcg.UsageError, match="Give its --encoding"):
        distill(train_file="a.jsonl")
    assert distill(train_file="a.jsonl", encoding="cp1252")
    assert distill(train_file="a.jsonl", unlabelled_encoding="cp1252", output_dir="second")


class OutOfMemoryAbove(transformers.TrainerCallback):
    def __init__(self, kill_at=None):
        self.rates, self.kill_at = [], kill_at

    def on_step_begin(self, args, state, control, lr_scheduler, **_):
        if state.train_batch_size > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if state.global_step == self.kill_at:
            raise Killed
        self.rates.append(lr_scheduler.get_last_lr()[0])


def test_a_found_batch_size_gets_the_schedule_of_a_run_that_was_given_it_and_resumes(corpus):
    options = {"train_file": corpus, "num_train_epochs": 1, "max_seq_length": 32, "save_steps": 10, "dropout": 0.0}
    given, first, second = OutOfMemoryAbove(), OutOfMemoryAbove(kill_at=20), OutOfMemoryAbove()
    pcg.pretrain(**options, per_device_train_batch_size=4, callbacks=[given], output_dir="given")
    with pytest.raises(Killed):
        pcg.pretrain(**options, per_device_train_batch_size=7, auto_find_batch_size=True, callbacks=[first])
    pcg.pretrain(resume_from_checkpoint=True, callbacks=[second])
    assert first.rates + second.rates == given.rates and len(given.rates) > 20


@pytest.mark.parametrize("class_balance", [0.0, 0.5])
def test_several_labels_are_smoothed_without_a_word_to_the_contrary(model_dir, recwarn, class_balance):
    rows = [{"text": text, "label": ["a", "b"][:kind]} for kind, text in labelled_texts()]
    options = {"train_dataset": rows, "max_steps": 60, "learning_rate": 0.01, "class_balance": class_balance}
    result = pcg.finetune(model_dir, label_smoothing_factor=0.4, **options)
    entropy = -(0.8 * torch.tensor(0.8).log() + 0.2 * torch.tensor(0.2).log())  # the least loss on such targets
    assert min(entry["loss"] for entry in result.history if "loss" in entry) > entropy - 1e-3
    assert not [each for each in recwarn if "smoothing" in str(each.message)]


def test_a_regression_refuses_label_smoothing(model_dir):
    with pytest.raises(pcg.UsageError, match="label_smoothing_factor needs labels"):
        pcg.finetune(model_dir, train_dataset=records("numbers", 30, 0), label_smoothing_factor=0.1)


FORKSERVER = """
import multiprocessing
from hf_pcgmlm.utils.process import leave_signals_to_the_parent
from torch.utils.data import DataLoader

if __name__ == "__main__":
    options = {"multiprocessing_context": "forkserver", "worker_init_fn": leave_signals_to_the_parent}
    batches = iter(DataLoader(range(99), num_workers=1, **options))
    next(batches)
    (worker,) = multiprocessing.active_children()
    worker.terminate()  # as Python does with its workers when a failed run exits
    worker.join(20)
    print(worker.exitcode)
    worker.kill()
"""


@pytest.mark.slow
def test_a_fork_servers_worker_ends_when_the_trainer_tells_it_to():
    Path("script.py").write_text(FORKSERVER)
    assert run_python("script.py", cwd=Path.cwd()) == "0\n"
