"""A budget on a machine whose speed changes. The clock is simulated: it moves only when a step is taken."""

import json
import math
import re
import shlex
from itertools import cycle
from pathlib import Path

import pytest
from helpers import assert_close, labelled_texts
from safetensors.torch import load_file

from hf_pcgmlm import PCGMLMTrainer
from hf_pcgmlm.finetuning import recipe
from hf_pcgmlm.finetuning.trainer import ClassifierTrainer
from hf_pcgmlm.pretraining import sizing
from hf_pcgmlm.training import budget
from hf_pcgmlm.training.budget import Throughput

pytestmark = pytest.mark.slow
BUDGET, TIMED_STEP = 600, 6.0
SMALL = ["--max_seq_length", 8, "--per_device_train_batch_size", 2, "--num_layers", 1, "--dropout", 0.1]
SPEEDS = {  # the seconds that a step takes, at each share of the budget
    "steady": lambda share: TIMED_STEP,
    "faster than timed": lambda share: 0.6 * TIMED_STEP,
    "a rival from a quarter on": lambda share: TIMED_STEP * (1 if share < 0.25 else 2.5),
    "a rival during the decay": lambda share: TIMED_STEP * (1 if share < 0.6 else 2),
    "a rival that leaves again": lambda share: TIMED_STEP * (2 if 0.3 < share < 0.65 else 0.8),
}


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    return now


@pytest.fixture
def run_at(cli, corpus, clock, monkeypatch):
    """Train within the budget. Returns the result, and the time at which it ended."""
    training_step = PCGMLMTrainer.training_step
    monkeypatch.setattr(sizing, "measure_throughput", lambda *_: Throughput(TIMED_STEP, 1e-9))
    monkeypatch.setattr(sizing, "estimate_tokens_per_second", lambda *_: 1.0)

    def run(speed, *flags):
        def timed_step(*args, **kwargs):
            clock[0] += SPEEDS[speed](clock[0] / BUDGET)
            return training_step(*args, **kwargs)

        monkeypatch.setattr(PCGMLMTrainer, "training_step", timed_step)
        return cli.json("train", "--train_file", corpus, "--budget", f"{BUDGET}s", *SMALL, *flags), clock[0]

    return run


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.parametrize("speed", SPEEDS)
def test_the_run_ends_in_time_with_a_full_decay_and_its_final_flags_repeat_it(cli, run_at, speed):
    result, ended = run_at(speed, "--logging_steps", 1)
    assert ended == pytest.approx(BUDGET, rel=0.05)
    state = json.loads(Path("ckpt/trainer_state.json").read_text())
    rates = [entry["learning_rate"] for entry in state["log_history"] if "learning_rate" in entry]
    assert len(rates) == state["global_step"] == result["plan"]["steps"] and rates[-1] < 0.1 * max(rates)
    assert ("--earlier_totals" in result["command"]) == ("rival" in speed)
    assert "--max_steps" not in cli.err and result["command"] in Path("ckpt/README.md").read_text()
    cli.text(*shlex.split(result["command"])[1:], "--output_dir", "again")
    assert_close(weights("again"), weights("ckpt"), 0)


@pytest.mark.parametrize("speed", ["faster than timed", "a rival from a quarter on"])
@pytest.mark.extended
def test_a_run_whose_total_was_corrected_resumes_and_extends(cli, run_at, speed):
    result, _ = run_at(speed, "--save_steps", 5, "--save_total_limit", 3)
    total = result["plan"]["steps"]
    cli.text("train", "--resume_from_checkpoint", f"ckpt/checkpoint-{(total - 1) // 5 * 5}", "--output_dir", "resumed")
    assert_close(weights("resumed"), weights("ckpt"), 0)
    longer = cli.json("train", "--resume_from_checkpoint", "true", "--max_steps", total + 70)
    assert "--earlier_totals" not in longer["command"]
    cli.text(*shlex.split(longer["command"])[1:], "--output_dir", "planned")
    assert_close(weights("ckpt"), weights("planned"), 0)


def test_slower_steps_do_not_lengthen_the_time_kept_for_saving_and_exiting(run_at, monkeypatch):
    monkeypatch.setattr(budget, "CLOSING_SECONDS", 60.0)
    _, last_step_ended = run_at("a rival from a quarter on")
    assert last_step_ended == pytest.approx(BUDGET - 60, abs=0.05 * BUDGET)


@pytest.mark.parametrize("slowdown", [1, 3.5])
def test_the_run_ends_in_time_if_evaluation_slows_down_less_or_more_than_the_steps(
    run_at, clock, monkeypatch, slowdown
):
    examples, seconds_per_example = 20, 3.0

    def taking_time(method):
        def timed(trainer, *dataset):
            count = len(dataset[0]) if dataset else examples
            clock[0] += count * seconds_per_example * (1 if clock[0] < BUDGET / 4 else slowdown)
            return method(trainer, *dataset)

        return timed

    for name in ("evaluate", "measure"):
        monkeypatch.setattr(PCGMLMTrainer, name, taking_time(getattr(PCGMLMTrainer, name)))
    monkeypatch.setattr(sizing, "measure_throughput", lambda *_: Throughput(TIMED_STEP, seconds_per_example))
    monkeypatch.setattr(sizing, "TIMED_EVAL_EXAMPLES", 1)
    _, ended = run_at("a rival from a quarter on", "--max_eval_samples", examples)
    assert ended == pytest.approx(BUDGET, rel=0.05)


def test_a_run_whose_masks_follow_its_total_keeps_the_first(run_at):
    result, _ = run_at("faster than timed", "--final_mlm_probability", 0.1)
    assert result["plan"]["steps"] == (BUDGET - 2) // TIMED_STEP


def test_a_users_own_scheduler_keeps_its_shape_and_gets_its_total_during_the_warm_up(run_at):
    flags = ["--lr_scheduler_type", "cosine", "--warmup_steps", 12, "--logging_steps", 1]
    result, ended = run_at("faster than timed", *flags)
    assert ended == pytest.approx(BUDGET, rel=0.03)
    history, total = json.loads(Path("ckpt/trainer_state.json").read_text())["log_history"], result["plan"]["steps"]
    cosine = [(1 + math.cos(math.pi * step / (total - 12))) / 2 for step in range(total - 12)]
    rates = [entry["learning_rate"] / result["plan"]["learning_rate"] for entry in history if "learning_rate" in entry]
    assert rates[12:] == pytest.approx(cosine)


@pytest.fixture
def finetune_at(cli, model_dir, clock, monkeypatch):
    """Fine-tune for 200 steps of the usual length, with 100 examples to choose the best step on."""
    training_step, examples = ClassifierTrainer.training_step, labelled_texts()
    monkeypatch.setattr(recipe, "measure_throughput", lambda *_: Throughput(TIMED_STEP, 1e-9))
    monkeypatch.setattr(recipe, "default_epochs", lambda *_: 10)
    for name, count in {"train.txt": 40, "dev.txt": 100}.items():
        lines = (f"{label} {text} {name} {number}\n" for number, (label, text) in zip(range(count), cycle(examples)))
        Path(name).write_text("".join(lines))

    def run(speed, seconds):
        def timed_step(*args, **kwargs):
            clock[0] += SPEEDS[speed](clock[0] / BUDGET)
            return training_step(*args, **kwargs)

        monkeypatch.setattr(ClassifierTrainer, "training_step", timed_step)
        data = ["--train_file", "train.txt", "--validation_file", "dev.txt", "--per_device_train_batch_size", 2]
        return cli.json("finetune", model_dir, *data, "--budget", f"{seconds}s"), clock[0]

    return run


@pytest.mark.parametrize("speed", ["faster than timed", "a rival from a quarter on"])
def test_finetune_ends_in_time_and_its_final_flags_repeat_it(cli, finetune_at, speed):
    result, ended = finetune_at(speed, BUDGET)
    assert ended == pytest.approx(BUDGET, rel=0.03) and "of the 200 steps" in cli.err
    assert result["chosen_by"] == "macro_f1" and "--budget" not in result["command"]
    cli.text(*shlex.split(result["command"])[1:], "--output_dir", "again")
    assert_close(weights("again"), weights("finetuned"), 0)


def test_finetune_takes_no_more_steps_than_usual_and_says_how_long_they_take(cli, finetune_at):
    result, ended = finetune_at("steady", 3600)
    assert result["trained_steps"] == 200 and ended == 1200 and re.search("expected time +about 20 min", cli.err)
