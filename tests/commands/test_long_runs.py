"""Extending a run, finishing it early, and what it shows on the way. The oracle is a run planned at that length."""

import json
import math
import shlex
import signal
from pathlib import Path

import pytest
import transformers
from helpers import assert_close, labelled_texts, run_python
from runs import Signal
from safetensors.torch import load_file

from hf_pcgmlm.training import budget
from hf_pcgmlm.training.base import BaseTrainer

RESUME = ["--resume_from_checkpoint", "true"]
SHAPE = "hidden_size=16,num_attention_heads=2,intermediate_size=16"


@pytest.fixture
def train(corpus):
    model = ["--model_type", "modernbert", "--optim", "muon", "--dropout", 0.1, "--config_overrides", SHAPE]
    return [
        "train",
        "--train_file",
        corpus.name,
        "--max_seq_length",
        16,
        "--logging_steps",
        1,
        "--eval_strategy",
        "no",
        *model,
    ]


def interrupt(cli, monkeypatch, step, *command):
    """Press Ctrl-C during this step."""
    train = BaseTrainer.train
    with monkeypatch.context() as patch:
        stop = Signal(signal.SIGINT, step - 1)
        patch.setattr(BaseTrainer, "train", lambda self, *a: self.add_callback(stop) or train(self, *a))
        cli._run(command, 130)


def assert_same_weights(one, other="ckpt"):
    assert_close(load_file(f"{one}/model.safetensors"), load_file(f"{other}/model.safetensors"), 0)


def assert_the_card_repeats_the_run(cli):
    command = next(line for line in Path("ckpt/README.md").read_text().splitlines() if line.startswith("pcgmlm "))
    cli.text(*shlex.split(command)[1:], "--output_dir", "repeated")
    assert_same_weights("repeated")


def learning_rates(folder="ckpt"):
    history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return [entry["learning_rate"] for entry in history if "learning_rate" in entry]


@pytest.mark.slow
def test_a_run_extended_twice_is_the_run_planned_at_that_length(cli, train):
    flags = [*train, "--decay_share", 0.6, "--save_steps", 1, "--save_total_limit", 1]
    cli.text(*flags, "--max_steps", 10)
    assert sorted(path.name for path in Path("ckpt").glob("checkpoint-*")) == ["checkpoint-10", "checkpoint-4"]
    for total, back in ((20, 4), (25, 8)):
        cli.text("train", *RESUME, "--max_steps", total)
        assert f"goes back to step {back}" in cli.err
        cli.text(*flags, "--max_steps", total, "--warmup_steps", 1, "--output_dir", f"planned-{total}")
        assert_same_weights(f"planned-{total}")
        assert learning_rates() == learning_rates(f"planned-{total}")
    assert_the_card_repeats_the_run(cli)


@pytest.mark.slow
def test_an_extension_that_is_killed_before_its_first_checkpoint_resumes_to_the_new_total(cli, train):
    flags = [*train, "--decay_share", 0.6, "--warmup_steps", 0.2]
    cli.text(*flags, "--max_steps", 10)
    script = """
import os, signal, transformers
from hf_pcgmlm.cli.main import main
def kill(self, args, state, *_, **__):
    if state.global_step == 6:
        os.kill(os.getpid(), signal.SIGKILL)
transformers.DefaultFlowCallback.on_step_begin = kill
main(["train", "--resume_from_checkpoint", "true", "--max_steps", "20"])
"""
    run_python("-c", script, status=-signal.SIGKILL)
    cli.text(*flags, *RESUME)
    cli.text(*flags, "--max_steps", 20, "--warmup_steps", 2, "--output_dir", "planned")
    assert_same_weights("planned")


@pytest.mark.slow
@pytest.mark.parametrize("stopped_at", [5, 14])
def test_a_smaller_total_decays_from_where_the_run_is(cli, train, monkeypatch, stopped_at):
    flags = [*train, "--decay_share", 0.6, "--max_steps", 20, "--learning_rate", 0.01]
    interrupt(cli, monkeypatch, stopped_at, *flags)
    assert f"already at step {stopped_at}" in cli.error("train", *RESUME, "--max_steps", stopped_at - 1)
    cli.text("train", *RESUME, "--max_steps", stopped_at + 4)
    there = 0.01 * (1 + math.cos(math.pi * max(0, stopped_at - 8) / 12)) / 2
    assert learning_rates()[stopped_at:] == pytest.approx([there * share for share in (1, 0.75, 0.5, 0.25)])
    assert_the_card_repeats_the_run(cli)
    cli.text("train", *RESUME, "--max_steps", 30)
    cli.text(*flags, "--max_steps", 30, "--warmup_steps", 1, "--output_dir", "planned")
    assert_same_weights("planned")


def test_another_schedule_says_how_its_learning_rate_jumps(cli, train):
    cli.text(*train, "--lr_scheduler_type", "linear", "--warmup_steps", 0, "--learning_rate", 0.01, "--max_steps", 4)
    cli.text("train", *RESUME, "--max_steps", 10)
    assert "jumps from 0 to 0.005" in cli.err and learning_rates()[5] == pytest.approx(0.005)
    assert_the_card_repeats_the_run(cli)


def test_more_epochs_extend_a_fine_tuning_run_and_say_so(cli, model_dir):
    Path("a.txt").write_text("".join(f"{label} {text}\n" for label, text in labelled_texts()[:70]))
    cli.text("finetune", model_dir, "--train_file", "a.txt", "--num_train_epochs", 1, "--output_dir", "ckpt")
    cli.text("finetune", model_dir, "--output_dir", "ckpt", *RESUME, "--num_train_epochs", 3)
    assert "learning rate jumps" in cli.err
    assert_the_card_repeats_the_run(cli)


def test_a_refused_extension_loses_no_checkpoint(cli, train):
    cli.text(*train, "--final_mlm_probability", 0.1, "--max_steps", 10)
    before = {path: path.read_bytes() for path in Path("ckpt").glob("checkpoint-*/pcgmlm_run.json")}
    assert "length of the schedule" in cli.error("train", *RESUME, "--max_steps", 20)
    assert len(before) == 2 and all(path.read_bytes() == content for path, content in before.items())


def test_a_new_budget_becomes_steps_at_the_runs_own_speed(cli, train):
    cli.text(*train, "--budget", "1m", "--max_steps", 10)
    record = Path("ckpt/checkpoint-10/pcgmlm_run.json")
    stored = json.loads(record.read_text())
    stored["spent"]["seconds"], stored["plan"]["state"]["budget_overhead"] = 50, 10
    record.write_text(json.dumps(stored))
    assert "leaves nothing of 30s" in cli.error("train", *RESUME, "--budget", "30s")
    assert "too small for 9h" in " ".join(cli.json("train", *RESUME, "--budget", "9h", "--dry_run")["warnings"])
    assert cli.json("train", *RESUME, "--budget", "2m")["plan"]["steps"] == (120 - 10) / 5
    assert_the_card_repeats_the_run(cli)
    cli.text("train", *RESUME, "--budget", "2m")
    assert_same_weights("repeated")


def test_ctrl_c_gives_commands_that_resume_and_finish_and_other_commands_name_the_checkpoint(
    cli, train, monkeypatch, caplog
):
    interrupt(cli, monkeypatch, 3, *train, "--max_steps", 20, "--output_dir", "my run")
    resume, finish = (shlex.split(line)[1:] for line in caplog.text.splitlines() if line.startswith("  pcgmlm"))
    for command in (["fill", "my run", "[MASK]"], ["eval", "my run", "corpus.txt"], ["finetune", "my run"]):
        assert "latest checkpoint is my run/checkpoint-3" in cli.error(*command)
    assert "mask 1" in cli.text("fill", "my run/checkpoint-3", "[MASK]")
    assert cli.json(*resume, "--dry_run")["plan"]["steps"] == 20
    assert cli.json(*finish)["plan"]["steps"] == 4 and Path("my run/README.md").exists()


def test_ctrl_c_while_a_budget_is_timed_claims_no_checkpoint(cli, train, monkeypatch, caplog):
    monkeypatch.setattr(budget, "time_batch", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    cli._run([*train, "--budget", "1m"], 130)
    assert "saved" not in caplog.text + cli.err and not Path("ckpt").exists()


def test_an_evaluation_redraws_the_curve(cli, monkeypatch):
    monkeypatch.setattr("hf_pcgmlm.commands.pretrain._SECONDS_BETWEEN_CURVES", 0)
    Path("a.txt").write_text(
        "".join(f"the {animal} sees the {n} {animal}\n" for animal in ("cat", "dog") for n in range(150))
    )
    curves = []
    note = lambda *_, **__: curves.append(Path("ckpt/loss.svg").exists() and Path("ckpt/loss.svg").read_text())  # noqa: E731
    monkeypatch.setattr(transformers.DefaultFlowCallback, "on_step_begin", note)
    flags = ["--max_steps", 3, "--eval_steps", 1, "--max_seq_length", 16, "--config_overrides", SHAPE]
    cli.text("train", "--train_file", "a.txt", *flags)
    assert curves[0] is False and len(set(curves)) == 3
