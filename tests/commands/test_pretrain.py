import json
import logging
import math
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import datasets
import pytest
import torch
import transformers
from helpers import MASK, assert_close, launcher, make_tokenizer, run_python, shared_data
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import hf_pcgmlm as pcg


@pytest.mark.slow
@pytest.mark.extended
def test_the_default_run_learns_from_context(cli):
    out = cli.text("train")
    results = json.loads(Path("ckpt/eval_results.json").read_text())
    assert results["eval_unigram_loss"] - results["eval_blank_loss"] >= 1.8
    summary, _, samples = out.partition("unigram baseline")
    assert "Loss on [MASK] tokens" in summary and samples.count("[MASK]") == 3 and "grad_norm" not in out
    assert type(transformers.AutoModelForMaskedLM.from_pretrained("ckpt")) is pcg.PCGBertForMaskedLM


@pytest.mark.slow
@pytest.mark.extended
def test_wikitext_beats_its_baseline(cli):
    result = cli.json(
        "train", "--train_file", shared_data("wikitext2-valid.txt"), "--max_seq_length", 16, "--max_steps", 1000
    )
    assert result["eval_blank_loss"] < result["eval_unigram_loss"]


@pytest.mark.parametrize(("flags", "length"), [([], 32), (["--max_seq_length", 64], 64), (["--size", "mini"], 128)])
def test_a_tiny_electra_gets_short_rows_unless_told_otherwise(cli, corpus, flags, length):
    summary = cli.json("train", "--train_file", corpus, "--objective", "electra", "--dry_run", *flags)
    assert summary["train_rows"] == math.ceil(summary["train_tokens"] / (length - 2))


@pytest.mark.slow
def test_the_card_has_valid_metadata_and_its_command_repeats_the_run(cli, quick):
    result = cli.json(*quick, "--span_mask", "--seed", 5, "--hub_token", "hf_secret")
    card = ModelCard.load("ckpt/README.md")
    assert card.data.pipeline_tag == "fill-mask" and card.data.library_name == "transformers"
    assert {r.metric_type: r.metric_value for r in card.data.eval_results}["loss"] == result["eval_loss"]
    for fact in (
        result["fingerprint"],
        "| span masking | yes |",
        "| seed | 5 |",
        transformers.__version__,
        "(loss.svg)",
    ):
        assert fact in card.text
    assert {"training", "validation"} <= {
        text.text for text in ElementTree.parse("ckpt/loss.svg").findall(".//{*}text")
    }
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("ckpt").iterdir() if path.is_file())
    command = next(line for line in card.text.splitlines() if line.startswith("pcgmlm "))
    cli.text(*shlex.split(command)[1:], "--output_dir", "again")
    assert_close(load_file("again/model.safetensors"), load_file("ckpt/model.safetensors"), 0)


@pytest.mark.slow
def test_the_card_names_the_text_that_its_results_come_from(cli, quick, corpus):
    Path("other.txt").write_text("w7 w8 w9 w7 w8 w9\n")
    for flags, expected in [([], f"part of {corpus.name}"), (["--validation_file", "other.txt"], "other.txt")]:
        cli.text(*quick, *flags, "--mlm_probability", 0.9, "--overwrite_output_dir")
        assert {result.dataset_name for result in ModelCard.load("ckpt/README.md").data.eval_results} == {expected}


def test_a_files_name_stays_text_in_the_card(cli, corpus):
    odd = corpus.rename(corpus.with_name("<img src=x>|```[a](b).txt"))
    cli.text("train", "--train_file", odd, "--max_steps", 1)
    before, command, after = ModelCard.load("ckpt/README.md").text.split("````")
    assert "<img" not in before + after and "[a](b)" not in before and odd.name in command


def test_a_finished_model_is_replaced_only_when_asked(cli, quick):
    cli.text(*quick, "--max_steps", 5)
    before = Path("ckpt/model.safetensors").read_bytes()
    assert "--overwrite_output_dir" in cli.error(*quick)
    assert Path("ckpt/model.safetensors").read_bytes() == before
    cli.text(*quick, "--overwrite_output_dir")
    assert Path("ckpt/model.safetensors").read_bytes() != before
    assert sorted(path.name for path in Path("ckpt").iterdir() if path.is_dir()) == ["checkpoint-2", "checkpoint-3"]


def test_a_resume_on_changed_text_is_refused(cli, quick, corpus):
    cli.text(*quick)
    corpus.write_text(corpus.read_text().replace("w11", "w12"))
    assert "data fingerprint" in cli.error(*quick, "--resume_from_checkpoint", "true")


@pytest.mark.slow
def test_a_resume_with_the_same_flags_warns_of_no_change(cli, quick, monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.Logger, "warning_once", lambda _, text, *more: warnings.append(text))
    cli.text(*quick)
    cli.text(*quick, "--resume_from_checkpoint", "true")
    assert not [text for text in warnings if "do not match" in text]
    cli.text(*quick, "--resume_from_checkpoint", "true", "--logging_steps", 2)
    assert [text for text in warnings if "do not match" in text]


def test_a_dry_run_summarises_and_writes_nothing(cli, corpus, tmp_path):
    lines = corpus.read_text().splitlines()
    (tmp_path / "hub").mkdir()
    datasets.Dataset.from_dict({"text": lines}).to_parquet(tmp_path / "hub" / "train.parquet")
    (tmp_path / "a.csv").write_text(
        "\r\n".join(["Nr;Text", *(f"{i};{line}" for i, line in enumerate(lines))]), "utf-16"
    )
    sources = [("--train_file", corpus), ("--train_file", "a.csv"), ("--dataset_name", "hub")]
    results = [cli.json("train", *source, "--dry_run") for source in sources]
    assert len({result["fingerprint"] for result in results}) == 1 and not Path("ckpt").exists()
    assert (results[0]["documents"], results[0]["tokens"]) == (200, len(corpus.read_text().split()))


def test_forty_tokens_all_train_and_the_run_says_that_none_is_held_out(cli, tmp_path, model_dir):
    (tmp_path / "small.txt").write_text(" ".join(f"w{i}" for i in range(5, 45)))
    result = cli.json("train", "--train_file", "small.txt", "--max_seq_length", 128, "--tokenizer_name", model_dir)
    assert result["train_tokens"] == 40 and "too little text" in cli.err and "eval_loss" not in result


@pytest.mark.parametrize("name", ["run.yaml", "run.json"])
def test_flags_override_a_file_of_options(cli, corpus, name):
    options = {"train_file": [str(corpus)], "max_steps": 2, "learning_rate": "1e-3", "whole_word_mask": True, "seed": 1}
    yaml = "".join(f"{key}: {value}\n" for key, value in {**options, "save_strategy": "no"}.items())
    Path(name).write_text(yaml if name == "run.yaml" else json.dumps(options))
    cli.text("train", name, "--seed", 2)
    card = Path("ckpt/README.md").read_text()
    assert all(
        row in card
        for row in ("| steps | 2 |", "| seed | 2 |", "| whole-word masking | yes |", "| learning rate | 0.001 |")
    )
    Path(name).write_text('{"max_stepz": 1}')
    assert "did you mean --max_steps" in cli.error("train", name)


@dataclass
class Seen:
    """What a run gave its model, and what it saved."""

    trainer: object = None
    batches: list = field(default_factory=list)
    dtypes: set = field(default_factory=set)

    @property
    def config(self):
        return transformers.AutoConfig.from_pretrained("ckpt")

    @property
    def picks(self):
        return [(batch["labels"] != -100).sum(1) for batch in self.batches]

    def shown(self, batches=slice(None)):
        return torch.cat([batch["input_ids"][batch["labels"] != -100] for batch in self.batches[batches]])

    def rate(self, step):
        return self.picks[step].sum() / (self.batches[step]["attention_mask"].sum(1) - 2).sum()

    def masks(self, step):
        return sorted(self.batches[step]["input_ids"].tolist())


@pytest.fixture
def seen(monkeypatch):
    seen, step = Seen(), pcg.PCGMLMTrainer.training_step

    def watch(trainer, model, batch, *rest):
        seen.trainer, seen.hooked = trainer, bool(model.get_input_embeddings()._forward_hooks)
        seen.batches.append(batch)
        linear = next(module for module in model.modules() if isinstance(module, torch.nn.Linear))
        with linear.register_forward_hook(lambda _, __, output: seen.dtypes.add(output.dtype)):
            return step(trainer, model, batch, *rest)

    monkeypatch.setattr(pcg.PCGMLMTrainer, "training_step", watch)
    return seen


def is_tiny(seen):
    return (seen.config.num_hidden_layers, seen.config.hidden_size) == (2, 128)


EFFECTS = [
    *((f"--model_type {kind}", kind, is_tiny) for kind in ("modernbert", "roberta", "distilbert", "albert")),
    ("--objective t5", "t5", lambda s: is_tiny(s) and s.batches[0]["labels"].shape != s.batches[0]["input_ids"].shape),
    (
        "--objective electra --config_overrides generator_size=0.5",
        "pcg-bert",
        lambda s: load_file("ckpt/model.safetensors")["generator.embeddings_project.weight"].shape == (64, 128),
    ),
    (
        "--size mini --config_overrides num_hidden_layers=1 --bf16 --gradient_checkpointing",
        "pcg-bert",
        lambda s: (
            (s.config.hidden_size, s.config.num_hidden_layers, s.dtypes) == (256, 1, {torch.bfloat16})
            and s.trainer.model.is_gradient_checkpointing
        ),
    ),
    (
        "--line_by_line --pad_to_max_length --max_seq_length 40 --exact_count --max_predictions 2 "
        "--neftune_noise_alpha 5",
        "pcg-bert",
        lambda s: (
            {batch["input_ids"].shape[1] for batch in s.batches} == {40}
            and s.batches[0]["attention_mask"].sum(1).max() <= 32
            and set(torch.cat(s.picks).tolist()) == {1, 2}
            and s.hooked
        ),
    ),
    (
        "--mlm_probability 0.6 --mask_replace_prob 1 --final_mlm_probability 0.1 --max_train_samples 29",
        "pcg-bert",
        lambda s: (
            0.5 < s.rate(0) < 0.7 and s.rate(2) < 0.2 and (s.shown() == MASK).all() and set(map(len, s.picks)) == {29}
        ),
    ),
    (
        "--streaming --static --random_from regular --mask_replace_prob 0 --random_replace_prob 1 "
        "--per_device_train_batch_size 400",
        "pcg-bert",
        lambda s: (
            not hasattr(s.trainer.train_dataset, "__len__") and s.masks(0) == s.masks(1) and s.shown().min() > MASK
        ),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "kind", "took_effect"), EFFECTS, ids=[case[0] for case in EFFECTS])
def test_the_flags_take_effect_the_loss_falls_and_eval_opens_the_result(
    cli, quick, corpus, seen, flags, kind, took_effect
):
    bert = ["--model_type", "bert"] * (kind == "pcg-bert")
    trained = cli.json(*quick, *bert, *flags.split(), "--eval_on_start", "--learning_rate", 3e-4)
    assert seen.config.model_type == kind and took_effect(seen)
    assert trained["eval_loss"] < seen.trainer.state.log_history[0]["eval_loss"]
    assert math.isfinite(cli.json("eval", "ckpt", corpus)["eval_loss"])


def test_eval_repeats_the_runs_own_evaluation(cli, quick, tmp_path):
    (tmp_path / "held.txt").write_text("w7 w8 w9 w10 w11 w12\n" * 40)
    trained = cli.json(*quick, "--validation_file", "held.txt")
    for batch_size in (1, 50):
        assert cli.json("eval", "ckpt", "held.txt", "--batch_size", batch_size)["eval_loss"] == pytest.approx(
            trained["eval_loss"], abs=1e-6
        )


def test_it_goes_on_from_given_weights(cli, quick, model_dir):
    cli.text(*quick, "--model_name_or_path", model_dir, "--learning_rate", 0)
    assert_close(load_file("ckpt/model.safetensors"), load_file(model_dir / "model.safetensors"), 0)


@pytest.mark.parametrize("size", [100, 150])
def test_a_tokenizer_that_does_not_fit_is_refused_where_the_models_own_is_unknown(cli, quick, model_dir, size):
    vocab = {token.replace("w9", "v9"): i for token, i in make_tokenizer(size).get_vocab().items()}  # no extension
    transformers.BertTokenizer(vocab=vocab).save_pretrained("other")
    command = [*quick, "--model_name_or_path", model_dir, "--tokenizer_name", "other"]
    assert cli.json(*command, "--dry_run")["reshaped"]["vocab_size"] == [120, size]
    for path in model_dir.glob("tokenizer*"):
        path.unlink()
    message = cli.error(*command)
    assert str(size) in message and "120" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--train_file missing.txt", "missing.txt does not exist"),
        ("--train_file empty.txt", "empty.txt is empty"),
        ("--train_file model/model.safetensors", "binary"),
        ("--trian_file x", "did you mean --train_file"),
        ("corpus.txt", "--train_file corpus.txt"),
        ("--max_steps many", "--max_steps"),
        ("--mlm_probability 15", "mlm_probability"),
        ("--noise_density 0.2", "noise_density"),
        ("--size huge", "huge"),
        ("--config_overrides depth=3", "depth"),
        ("--config_overrides hidden_size=131", "131"),
        ("--config_overrides hidden_size=1000000", "limit"),
        ("--model_name_or_path ./nowhere", "./nowhere"),
        ("--model_name_or_path model --size base", "size"),
        ("--model_name_or_path model --max_seq_length 65", "65, but the model has only 64"),
        ("--model_name_or_path model --objective t5", "encoder-decoder"),
        ("--train_file corpus.txt --streaming", "--max_steps"),
        ("--resume_from_checkpoint true", "no checkpoint"),
        ("--per_device_train_batch_size 0", "per_device_train_batch_size"),
        ("--train_file corpus.txt --delimiter ;", "--file_format csv"),
        ("--encoding latin-99", "latin-99"),
    ],
)
def test_a_mistake_gets_one_message(cli, corpus, model_dir, flags, cause):
    Path("empty.txt").touch()
    assert cause in cli.error("train", *flags.split())


@pytest.mark.distributed
@pytest.mark.extended
def test_accelerate_launch_gives_the_run_of_one_process(cli, quick, tmp_path):
    flags = [*quick, "--optim", "sgd", "--learning_rate", 0.1, "--max_steps", 20, "--cache_dir", "cache"]
    flags += ["--bf16", "false"]  # bfloat16 would magnify the rounding of sums that are taken in another order
    two = json.loads(run_python(*launcher(), "-m", "hf_pcgmlm", *flags, "--per_device_train_batch_size", 16, "--json"))
    one = cli.json(*flags, "--output_dir", "one")
    assert (
        two["eval_loss"] == pytest.approx(one["eval_loss"], abs=1e-6)
        and "2 x cpu" in Path("ckpt/README.md").read_text()
    )
    assert_close(load_file("ckpt/model.safetensors"), load_file("one/model.safetensors"), 1e-5)


def test_the_summary_and_the_card_say_when_max_eval_samples_cut_the_evaluation(cli, quick):
    total = cli.json(*quick, "--dry_run")["validation_rows"]
    cut = f"the first 2 of {total} validation sequences"
    assert f"On {cut}:" in cli.text(*quick, "--max_eval_samples", 2)
    assert cut in cli.err and cut in Path("ckpt/README.md").read_text()
    assert "On the validation set:" in cli.text(*quick, "--max_eval_samples", total, "--output_dir", "whole")
