"""The clock is replaced by speeds that the test sets, except where a test says that it really times."""

import json
import math
import shlex
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from helpers import MODERN, assert_close, launcher, run_python
from safetensors.torch import load_file

from hf_pcgmlm import PCGModernBertForMaskedLM
from hf_pcgmlm.options.defaults import BUDGET_PRESETS
from hf_pcgmlm.pretraining import sizing
from hf_pcgmlm.training.budget import Throughput


@pytest.fixture
def machine(monkeypatch):
    """Time stands still, a step takes `step` seconds, and a model of any size reads `speed` tokens per second."""

    def set_to(step, speed=1.0, characters=None):
        monkeypatch.setattr("time.monotonic", lambda: 0.0)
        monkeypatch.setattr(sizing, "measure_throughput", lambda *_: Throughput(step, 1e-9))
        monkeypatch.setattr(sizing, "estimate_tokens_per_second", lambda *_: speed)
        if characters:
            monkeypatch.setattr(sizing, "count_characters", lambda *_: characters)

    return set_to


def flags_of(command):
    words = shlex.split(command)[2:]
    return {name.removeprefix("--"): value for name, value in zip(words[::2], words[1::2], strict=True)}


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


@pytest.mark.slow
def test_the_cards_flags_repeat_a_really_timed_run_and_transformers_opens_it(cli, corpus):
    result = cli.json(
        "train", "--train_file", corpus, "--budget", "10m", "--max_train_samples", 4, "--max_seq_length", 32
    )
    assert "too small for 10 min" in cli.err and "dropout" in cli.err and result["plan"]["steps"] == 40
    command = next(line for line in Path("ckpt/README.md").read_text().splitlines() if line.startswith("pcgmlm "))
    assert command == result["command"] and "--budget" not in command
    cli.text(*shlex.split(command)[1:], "--output_dir", "again")
    assert_close(weights("again"), weights("ckpt"), 0)
    assert type(transformers.AutoModelForMaskedLM.from_pretrained("ckpt")) is transformers.ModernBertForMaskedLM
    assert not list(Path("ckpt").glob("*.py"))


@pytest.mark.slow
def test_the_steps_fill_the_time_and_a_resume_does_not_time_again(cli, corpus, machine, monkeypatch):
    machine(step=5.0)
    command = ["train", "--train_file", corpus, "--budget", "1m4s", "--save_steps", 6]
    assert cli.json(*command, "--dry_run")["plan"]["steps"] == 12 and not Path("ckpt").exists()
    cli.text(*command)
    monkeypatch.setattr(sizing, "measure_throughput", None)
    monkeypatch.setattr(sizing, "estimate_tokens_per_second", None)
    resume = ["--resume_from_checkpoint", "ckpt/checkpoint-6"]
    for folder, flags in {"same": command, "bare": ["train"]}.items():
        cli.text(*flags, *resume, "--output_dir", folder)
        assert_close(weights(folder), weights("ckpt"), 0)
    assert cli.json("train", *resume, "--budget", "2m", "--output_dir", "other", "--dry_run")["plan"]["steps"] > 12


def test_more_time_buys_a_larger_preset_while_there_is_text_for_it(cli, corpus, machine):
    for preset in BUDGET_PRESETS[1:4]:
        for share, characters, reached in ((1.1, math.inf, True), (0.9, math.inf, False), (1.1, 1e5, False)):
            machine(
                step=1.0,
                speed=share * preset.min_tokens / (1800 if characters == math.inf else 3600),
                characters=characters,
            )
            flags = flags_of(cli.json("train", "--train_file", corpus, "--budget", "1h", "--dry_run")["command"])
            assert ((flags["size"], int(flags["num_layers"])) == (preset.size, preset.num_layers)) == reached


def test_a_batch_that_does_not_fit_is_accumulated(cli, corpus, monkeypatch):
    predict = PCGModernBertForMaskedLM._predict

    def within_five_sequences(model, inputs, *rest):
        if model.training and inputs.shape[0] > 5:
            raise torch.OutOfMemoryError
        return predict(model, inputs, *rest)

    monkeypatch.setattr(PCGModernBertForMaskedLM, "_predict", within_five_sequences)
    flags = flags_of(cli.json("train", "--train_file", corpus, "--budget", "1m", "--max_steps", 1)["command"])
    assert (flags["per_device_train_batch_size"], flags["gradient_accumulation_steps"]) == ("4", "4")


@pytest.mark.slow
@pytest.mark.filterwarnings(r"error:.*tokenizer's \d tokens are special")
def test_a_dry_run_builds_few_training_arguments_and_does_not_warn_of_its_placeholder_tokenizer(
    cli, corpus, monkeypatch
):
    built, post_init = [], transformers.TrainingArguments.__post_init__
    monkeypatch.setattr(transformers.TrainingArguments, "__post_init__", lambda args: built.append(post_init(args)))
    assert cli.json("train", "--train_file", corpus, "--budget", "1m", "--dry_run")["plan"]["steps"]
    assert len(built) <= 3


@pytest.mark.parametrize("source", ["--train_file saved", "--dataset_name files", "--dataset_name files --streaming"])
def test_a_dataset_gets_the_plan_that_its_text_gets_as_a_file(cli, corpus, machine, source):
    machine(step=0.01, speed=1e6)
    documents = corpus.read_text().splitlines()[:20]
    Path("files").mkdir()
    Path("files/train.txt").write_text("\n".join(documents))
    datasets.Dataset.from_dict({"text": documents}).save_to_disk("saved")
    found, expected = (
        cli.json("train", *flags.split(), "--budget", "1h", "--dry_run") for flags in (source, "--train_file files")
    )
    assert found["vocab_size"] == expected["vocab_size"]
    assert all(found["plan"][name] == expected["plan"][name] for name in ("parameters", "steps", "rows_a_step"))


def test_the_printed_command_runs_as_it_is_and_the_card_has_no_local_path(cli, corpus, machine, monkeypatch):
    machine(step=5.0)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    printed = cli.text("train", "--train_file", corpus, "--budget", "1m", "--dry_run")
    assert "word_rule" not in printed  # it has no flag
    cli.text(*shlex.split(printed.partition(" pcgmlm ")[2].splitlines()[0]))
    card = Path("ckpt/README.md").read_text()
    assert "--train_file corpus.txt" in card and str(corpus.parent) not in card


def test_the_vocabulary_suits_the_text_and_not_the_size_of_its_file(cli, corpus, machine):
    machine(step=1.0)
    rows = (json.dumps({"text": line, "notes": "x" * 5000}) for line in corpus.read_text().splitlines())
    Path("a.jsonl").write_text("\n".join(rows))
    assert (
        "--vocab_size 1000 " in cli.json("train", "--train_file", "a.jsonl", "--budget", "1m", "--dry_run")["command"]
    )


@pytest.mark.parametrize(
    ("instructions", "flags", "precision"),
    [
        ("avx512_bf16", [], "bfloat16 on float32 weights"),
        ("amx_bf16", ["--model_type", "bert"], "bfloat16 on float32 weights"),
        ("avx2", [], "float32"),
        ("avx512_bf16", ["--bf16", "false"], "float32"),
        ("avx512_bf16", ["--dtype", "float32"], "float32"),
        ("avx512_bf16", ["--model_type", "roberta"], "bfloat16 on float32 weights"),
        ("avx512_bf16", ["--objective", "t5"], "float32"),
    ],
)
def test_a_cpu_trains_a_masked_lm_in_bfloat16_where_that_is_native(
    cli, corpus, machine, monkeypatch, instructions, flags, precision
):
    machine(step=1.0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr("hf_pcgmlm.training.devices.HAS_BFLOAT16", False)
    result = cli.json("train", "--train_file", corpus, "--budget", "1m", "--dry_run", *flags)
    assert result["plan"]["precision"] == precision
    assert cli.json("train", "--train_file", corpus, "--dry_run", *flags)["plan"]["precision"] == precision


@pytest.mark.parametrize(
    ("instructions", "model_type", "flags", "precision"),
    [
        ("avx512_bf16", "bert", [], "bfloat16 on float32 weights"),
        ("amx_bf16", "modernbert", ["--num_layers", 1], "bfloat16 on float32 weights"),
        ("avx2", "bert", [], "float32"),
        ("avx512_bf16", "bert", ["--bf16", "false"], "float32"),
        ("avx512_bf16", "roberta", [], "bfloat16 on float32 weights"),
        ("avx512_bf16", "deberta", [], "float32"),
    ],
)
def test_a_pretrained_model_gets_the_precision_that_a_new_one_of_its_type_does(
    cli, corpus, tok, machine, monkeypatch, instructions, model_type, flags, precision
):
    config = transformers.AutoConfig.for_model(model_type, **MODERN)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained("source")
    tok.save_pretrained("source")
    machine(step=1.0)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    monkeypatch.setattr("hf_pcgmlm.training.devices.HAS_BFLOAT16", False)
    run = ["--model_name_or_path", "source", "--train_file", corpus, "--budget", "1m", "--dry_run"]
    assert cli.json("train", *run, *flags)["plan"]["precision"] == precision


def test_a_flag_that_is_given_wins(cli, corpus, machine):
    machine(step=1.0)
    given = {"model_type": "bert", "size": "mini", "optim": "sgd", "mlm_probability": "0.2", "max_steps": "2"}
    given |= {"per_device_train_batch_size": "3", "vocab_size": "50", "lr_scheduler_type": "cosine", "save_as": "stock"}
    result = cli.json("train", "--train_file", corpus, "--budget", "1m", *(f"--{k}={v}" for k, v in given.items()))
    assert given.items() <= flags_of(result["command"]).items() and result["vocab_size"] == 50
    config = json.loads(Path("ckpt/config.json").read_text())
    assert (config["model_type"], config["num_hidden_layers"], config["architectures"]) == (
        "bert",
        4,
        ["BertForMaskedLM"],
    )
    assert not list(Path("ckpt").glob("*.py")) and "import hf_pcgmlm" not in Path("ckpt/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--tokenizer_type wordpiece", "--lr_scheduler_type cosine"])
def test_a_pretrained_model_keeps_its_shape_and_a_new_vocabulary_gets_time_to_catch_up(
    cli, corpus, model_dir, machine, flags
):
    machine(step=1.0)
    command = ["train", "--train_file", corpus, "--model_name_or_path", model_dir, "--max_seq_length", 8]
    chosen = flags_of(cli.json(*command, "--budget", "1m", *flags.split())["command"])
    assert not {"vocab_size", "num_layers", "size"} & chosen.keys()
    assert ("freeze_encoder_steps" in chosen) == ("tokenizer_type" in flags)
    assert "warmup_steps" in chosen  # fixed, since the total may move
    model, source = (transformers.AutoModelForMaskedLM.from_pretrained(each) for each in ("ckpt", model_dir))
    assert type(model) is type(source)
    assert model.config.hidden_dropout_prob == source.config.hidden_dropout_prob


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["electra", "t5"])
def test_the_other_objectives_take_a_budget(cli, corpus, objective):
    flags = ["--objective", objective, "--max_train_samples", 1, "--max_seq_length", 16]
    assert cli.json("train", "--train_file", corpus, "--budget", "5m", *flags)["plan"]["steps"] == 40
    assert transformers.AutoConfig.from_pretrained("ckpt").model_type == {"electra": "pcg-bert", "t5": "t5"}[objective]


def test_evaluation_stays_at_15_percent_and_gives_bits_per_character(cli, corpus, machine):
    machine(step=5.0)
    lines = [f"w{5 + i % 50} w7 w{9 + i % 30}" for i in range(300)]
    Path("held.txt").write_text("\n".join(lines))
    result = cli.json(
        "train", "--train_file", corpus, "--validation_file", "held.txt", "--budget", "1m", "--bf16=false"
    )
    plain = cli.json("eval", "ckpt", "held.txt")
    assert result["eval_tokens"] == plain["eval_tokens"] and "| mask rate | 0.3 |" in Path("ckpt/README.md").read_text()
    bits = 900 * plain["eval_blank_loss"] * math.log2(math.e)
    assert result["eval_bits_per_character"] == pytest.approx(bits / sum(map(len, lines)), rel=1e-5)


def test_a_text_that_would_take_the_time_to_prepare_is_streamed(cli, corpus, machine):
    machine(step=1.0, characters=1e10)
    assert flags_of(cli.json("train", "--train_file", corpus, "--budget", "1m", "--dry_run")["command"])["streaming"]


@pytest.mark.parametrize(("time", "cause"), [("10", "such as 90s"), ("0m", "such as 90s"), ("5s", "no time to train")])
def test_a_budget_that_cannot_be_kept_is_refused(cli, corpus, machine, time, cause):
    machine(step=1.0)
    assert cause in cli.error("train", "--train_file", corpus, "--budget", time)


@pytest.mark.distributed
@pytest.mark.extended
def test_two_ranks_share_one_plan_and_muon_gives_them_one_processs_weights(cli, corpus):
    flags = ["--train_file", corpus, "--max_seq_length", 16, "--dropout", 0, "--adam_epsilon", 0.01, "--bf16=false"]
    two = json.loads(
        run_python(
            *launcher(), "-m", "hf_pcgmlm", "train", *flags, "--max_train_samples", 40, "--budget", "9m", "--json"
        )
    )
    words = shlex.split(two["command"])
    rows = two["plan"]["rows_a_step"]
    cli.text(
        *words[words.index("train") :],
        "--per_device_train_batch_size",
        rows,
        "--gradient_accumulation_steps",
        1,
        "--output_dir",
        "one",
    )
    assert two["plan"]["device"] == "2 x cpu"
    torch.testing.assert_close(weights("ckpt"), weights("one"), atol=1e-3, rtol=0)


def test_a_short_budget_prepares_only_the_start_of_a_stream_and_the_card_repeats_that(
    cli, corpus, machine, monkeypatch
):
    machine(step=5.0, characters=11e6)
    monkeypatch.setattr(sizing, "cores_per_process", lambda: 2)
    flags = flags_of(cli.json("train", "--train_file", corpus, "--budget", "1m", "--dry_run")["command"])
    assert flags["streaming"] and int(flags["prepared_characters"]) < 11e6
    ahead = cli.json("train", "--train_file", corpus, "--streaming", "--prepared_characters", 3000, "--dry_run")
    assert ahead["head_of_stream_only"] and ahead["tokens"] < 1000
