"""No run ends wrong and says that it went well."""

import json
import re
import signal
from pathlib import Path

import pytest
import torch
from helpers import assert_close, labelled_texts, run_python, started
from runs import make_trainer
from safetensors.torch import load_file

import hf_pcgmlm as pcg
from hf_pcgmlm.pretraining import data as text


def weights(folder="ckpt"):
    return load_file(Path(folder, "model.safetensors"))


def stored(name, folder="ckpt"):
    return json.loads(Path(folder, name).read_text())


def test_float16_weights_are_refused_in_favour_of_mixed_precision(cli, quick, model_dir, tmp_path):
    half = pcg.PCGBertForMaskedLM.from_pretrained(model_dir).half()
    half.save_pretrained(model_dir)
    for flags in (["--dtype", "float16"], ["--dtype", "auto", "--model_name_or_path", model_dir]):
        assert "--fp16" in cli.error(*quick, *flags)
    with pytest.raises(ValueError, match="float16"):
        make_trainer(tmp_path, half).train()
    assert not Path("ckpt").exists()


def test_a_run_that_diverges_saves_no_model(cli, quick):
    flags = ["--optim", "sgd", "--learning_rate", 1e30, "--max_grad_norm", 0, "--max_steps", 9, "--save_steps", 1]
    assert "not finite at step" in cli.error(*quick, *flags)
    checkpoints = list(Path("ckpt").glob("checkpoint-*"))
    assert not Path("ckpt/config.json").exists() and checkpoints
    assert all(x.isfinite().all() for folder in checkpoints for x in weights(folder).values())


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_evaluation_in_16_bits_changes_nothing_that_is_saved(cli, quick, kind):
    plain = cli.json(*quick, "--model_type", kind, "--output_dir", "plain")
    rounded = cli.json(*quick, "--model_type", kind, "--bf16_full_eval")
    assert_close(weights(), weights("plain"), 0)
    assert plain["eval_loss"] != rounded["eval_loss"] and stored("config.json") == stored("config.json", "plain")


@pytest.mark.slow
@pytest.mark.parametrize(("metric", "best"), [(None, min), ("perplexity", min), ("top5_accuracy", max), ("mse", min)])
def test_the_best_model_is_kept_whichever_way_its_metric_runs(cli, quick, model_dir, metric, best):
    Path("a.csv").write_text("text,label\n" + "".join(f"{words},{k + 0.5}\n" for k, words in labelled_texts()))
    command = ["finetune", model_dir, "--train_file", "a.csv", "--learning_rate", 0.01] if metric == "mse" else quick
    flags = ["--max_steps", 8, "--output_dir", "ckpt", *(["--metric_for_best_model", metric] if metric else [])]
    flags += ["--bf16", "false"]  # as the last evaluation is
    result, key = cli.json(*command, "--load_best_model_at_end", *flags), f"eval_{metric or 'loss'}"
    seen = [entry[key] for entry in stored("trainer_state.json")["log_history"] if key in entry][:-1]
    assert len(seen) == 8 and len(set(seen)) > 1 and result[key] == pytest.approx(best(seen))


def test_a_scripts_perplexity_is_lowered_too_and_an_unknown_metric_is_named(cli, quick, tmp_path):
    assert make_trainer(tmp_path, metric_for_best_model="perplexity").args.greater_is_better is False
    assert "measures only loss" in cli.error(*quick, "--load_best_model_at_end", "--metric_for_best_model", "f1")


@pytest.mark.slow
def test_a_second_run_into_one_folder_is_refused_and_a_killed_one_frees_it_for_the_same_command(
    cli, quick, monkeypatch
):
    command = [*quick, "--resume_from_checkpoint", "auto"]
    with started("-m", "hf_pcgmlm", *command, "--max_steps", 10**6, "--save_steps", 10**6) as first:
        assert any(line.startswith("optimizer") for line in first.stderr)
        with monkeypatch.context() as patch:
            patch.setattr(text, "prepare", None)
            assert "another run is writing to ckpt" in cli.error(*command, "--overwrite_output_dir")
        first.kill()
        assert first.wait(60) == -signal.SIGKILL
    cli.text(*command)
    before = weights()
    assert not list(Path("ckpt").glob("*.lock"))
    cli.text(*command)
    assert_close(weights(), before, 0)


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 7, 12])
def test_a_resume_reports_the_unbroken_runs_results_and_card(cli, quick, step):
    cli.text(*quick, "--max_steps", 12, "--logging_steps", 5, "--save_steps", 1, "--save_total_limit", 0)
    Path("ckpt").rename("whole")
    Path("ckpt").mkdir()
    Path(f"whole/checkpoint-{step}").rename(f"ckpt/checkpoint-{step}")
    cli.text("train", "--resume_from_checkpoint", "true")
    found, expected = (stored("train_results.json", folder)["train_loss"] for folder in ("ckpt", "whole"))
    assert found == pytest.approx(expected, abs=1e-12)
    for name in ("README.md", "loss.svg"):
        resumed, unbroken = (
            re.sub("(training time|Checksum).*", "", Path(folder, name).read_text()) for folder in ("ckpt", "whole")
        )
        assert resumed == unbroken
    cli.text(*quick, "--max_steps", 12, "--logging_steps", 1, "--output_dir", "each")
    losses = [entry["loss"] for entry in stored("trainer_state.json", "each")["log_history"] if "loss" in entry]
    assert found == pytest.approx(sum(losses) / 12)


@pytest.mark.parametrize("change", [{"learning_rate": 0.1}, {"weight_decay": 0.1}, {"adam_epsilon": 0.1}])
def test_a_scripts_resume_refuses_what_the_optimizers_state_would_overrule(tmp_path, change):
    make_trainer(tmp_path, optim="adamw_torch", save_strategy="steps", max_steps=1).train()
    with pytest.raises(ValueError, match=f"{next(iter(change))} was"):
        make_trainer(tmp_path, optim="adamw_torch", **change).train(True)


@pytest.mark.parametrize("lack", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**62), "gpu"])
def test_a_lack_of_memory_is_one_message_with_the_flags_to_lower(cli, quick, monkeypatch, lack):
    def forward(*_, **__):
        if lack == "gpu":
            raise torch.OutOfMemoryError("CUDA")
        lack()

    monkeypatch.setattr(pcg.PCGModernBertForMaskedLM, "_predict", forward)
    message = cli.error(*quick)
    assert all(
        part in message for part in ("batch size of 32", "length of 16", "--per_device_train_batch_size", "--size")
    )


@pytest.mark.slow
def test_a_full_disk_names_the_path_and_the_cause_and_leaves_nothing_half_made(tmp_path, corpus):
    script = """
import resource, signal, sys
from hf_pcgmlm.cli.main import main
from hf_pcgmlm import pretrain
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
command = ["train", "--train_file", "corpus.txt", "--max_steps", "1", "--optim", "adamw_torch"]
assert main([*command, "--output_dir", "warm"]) == 0
sys.stderr = sys.stdout
sys.excepthook = lambda _, error, __: sys.exit(repr(error))
for limit, flags in [(3000, "--cache_dir a"), (8000, "--cache_dir b"), (10**6, "--save_strategy no"), (2 * 10**6, "")]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    assert main([*command, *flags.split()]) == 2"""
    errors = [line for line in run_python("-c", script, cwd=tmp_path).splitlines() if line.startswith("pcgmlm: error")]
    for error, path in zip(errors, ("a/pcgmlm/", "b/pcgmlm/", "write ckpt:", "ckpt/checkpoint-1:"), strict=True):
        assert path in error and "MB free" in error and ("File too large" in error or "checkpoint" in path)
    assert not [path for path in tmp_path.glob("[ab]/pcgmlm/*") if path.is_dir()] and not (tmp_path / "ckpt").exists()
