"""A budget on a machine whose speed changes. The clock is simulated: it moves only when a step is taken."""

import json
import shlex
from pathlib import Path

import pytest
from helpers import assert_close
from safetensors.torch import load_file

from hf_pcgmlm import PCGMLMTrainer
from hf_pcgmlm.commands.budget import choose_model, fit
from hf_pcgmlm.commands.budget.timing import Throughput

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
    monkeypatch.setattr(fit, "measure_throughput", lambda *_: Throughput(TIMED_STEP, 1e-9))
    monkeypatch.setattr(choose_model, "estimate_tokens_per_second", lambda *_: 1.0)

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
    monkeypatch.setattr(fit, "_CLOSING_SECONDS", 60.0)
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
    monkeypatch.setattr(fit, "measure_throughput", lambda *_: Throughput(TIMED_STEP, seconds_per_example))
    monkeypatch.setattr(fit, "_RETIMED_EVAL_EXAMPLES", 1)
    _, ended = run_at("a rival from a quarter on", "--max_eval_samples", examples)
    assert ended == pytest.approx(BUDGET, rel=0.05)


@pytest.mark.parametrize("flags", ["--final_mlm_probability 0.1", "--lr_scheduler_type cosine"])
def test_a_run_with_another_schedule_keeps_its_first_total(cli, run_at, flags):
    result, _ = run_at("faster than timed", *flags.split())
    assert result["plan"]["steps"] == (BUDGET - 3) // TIMED_STEP
