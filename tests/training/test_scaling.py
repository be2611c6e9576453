"""Each config in examples/accelerate, with two CPU processes."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import transformers
from helpers import ROOT, assert_close, launcher, run_python, started
from safetensors.torch import load_file

from hf_pcgmlm.training import arguments

FLAGS = ["--max_seq_length", 16, "--max_steps", 4, "--save_steps", 2, "--adam_epsilon", 0.01, "--eval_steps", 4]
HALF = ["--per_device_train_batch_size", 16]
SHARDED = ROOT / "tests" / "sharded.py"
SHARDS = ["--use_fsdp", "--fsdp_state_dict_type", "SHARDED_STATE_DICT", "--mixed_precision", "no"]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize(
    ("config", "start", "model", "tolerance"),
    [
        ("ddp.yaml", ["-m", "hf_pcgmlm"], "bert", 2e-3),  # in bfloat16
        pytest.param("fsdp.yaml", [SHARDED], "bert", 2e-3, marks=pytest.mark.extended),
        pytest.param("fsdp.yaml", [*SHARDS, SHARDED], "modernbert", 1e-5, marks=pytest.mark.extended),
    ],
    ids=["ddp", "fsdp", "fsdp with sharded checkpoints"],
)
@pytest.mark.slow
@pytest.mark.distributed
def test_it_trains_saves_resumes_and_opens(cli, corpus, config, start, model, tolerance):
    flags = ["train", "--train_file", corpus, "--model_type", model, *FLAGS]
    if "--mixed_precision" in start:
        flags += ["--bf16", "false"]
    run_python(*launcher(config), *start, *flags, *HALF)
    assert any(Path("ckpt/checkpoint-2").glob("pytorch_model_fsdp*")) == (SHARDED in start)
    run_python(
        *launcher(config), *start, "train", "--resume_from_checkpoint", "ckpt/checkpoint-2", "--output_dir", "again"
    )
    assert_close(weights("again"), weights("ckpt"), 0)
    cli.text(*flags, "--output_dir", "one", "--optim", "muon" if config == "ddp.yaml" else "adamw_torch_fused")
    opened, expected = (transformers.AutoModelForMaskedLM.from_pretrained(name) for name in ("ckpt", "one"))
    assert_close(opened.state_dict(), expected.state_dict(), tolerance)


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.extended
def test_two_launchers_with_folders_and_caches_of_their_own_act_as_two_nodes(cli, corpus):
    def on_both(*flags):
        start = [*launcher("nodes.yaml"), "--mixed_precision", "no", "--machine_rank"]
        command = ["-m", "hf_pcgmlm", "train", "--cache_dir", "cache", *flags]
        with started(*start, 0, *command, cwd="0") as first, started(*start, 1, *command, cwd="1") as second:
            for process in (second, first):
                _, errors = process.communicate(timeout=300)
                assert process.returncode == 0, errors[:6000]

    for node in "01":
        Path(node).mkdir()
        shutil.copy(corpus, node)
    flags = [*FLAGS, "--bf16", "false"]
    on_both("--train_file", corpus.name, *flags, *HALF, "--save_on_each_node")
    on_both("--resume_from_checkpoint", "ckpt/checkpoint-2", "--output_dir", "again")
    cli.text("train", "--train_file", corpus, *flags)
    for node in "01":
        assert list(Path(node, "cache").glob("pcgmlm/*/train.arrow"))
        assert_close(weights(f"{node}/ckpt"), weights("ckpt"), 1e-5)
        assert_close(weights(f"{node}/again"), weights(f"{node}/ckpt"), 0)


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.extended
def test_when_one_of_two_processes_is_killed_the_other_exits_and_the_resume_gives_the_same_bits(cli, corpus):
    """Without a launcher, which would end the other itself."""
    flags = ["train", "--train_file", corpus, "--max_seq_length", 16, "--max_steps", 40, "--save_steps", 4]
    flags += ["--dropout", 0.1, "--eval_steps", 10, "--resume_from_checkpoint", "auto"]

    def run(folder, victim=None, sign=None):
        world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(launcher()[-1])}
        command = ["-m", "hf_pcgmlm", *flags, "--output_dir", folder]
        envs = [{**world, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
        with started(*command, env=envs[0]) as first, started(*command, env=envs[1]) as second:
            deadline = time.monotonic() + 200
            while sign and not any(Path(folder).glob(sign)) and first.poll() is None and time.monotonic() < deadline:
                time.sleep(0.001)
            if sign:
                os.kill((first, second)[victim].pid, signal.SIGKILL)
            return [(process.communicate(timeout=120), process.returncode)[1] for process in (first, second)]

    for victim, sign in [(1, ".*/checkpoint-4/*"), (0, ".*/checkpoint-12/*"), (1, "checkpoint-20")]:
        statuses = run("killed", victim, sign)
        assert statuses[victim] == -signal.SIGKILL and statuses[1 - victim] > 0
    assert run("killed") == run("whole") == [0, 0]
    assert_close(weights("killed"), weights("whole"), 0)


def test_without_a_launcher_train_takes_one_of_several_gpus(cli, quick, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", property(lambda _: 4))
    monkeypatch.setattr(arguments, "idle_gpus", lambda: 3)
    assert cli.json(*quick)["plan"]["rows_a_step"] == 32
