"""Adapting a pretrained model: more words, longer sequences, replayed text, and figures that compare."""

import json
import math
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import transformers
from helpers import SMALL, VOCAB, assert_close, hub_tokenizer, make_batch, run_python, scramble, small_model
from safetensors.torch import load_file
from scipy import stats

import hf_pcgmlm as pcg
from hf_pcgmlm.commands.evaluate import difference
from hf_pcgmlm.data.tokenizing.matching import add_whole_words

WORDS, BIAS = "bert.embeddings.word_embeddings.weight", "cls.predictions.bias"


@pytest.fixture
def adapt(model_dir):
    return ["train", "--model_name_or_path", model_dir, "--max_steps", 2, "--max_seq_length", 16]


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.parametrize("way", ["2", "list.txt", "tokenizer"])
def test_new_words_start_from_the_mean_of_their_pieces_and_no_other_word_changes(cli, adapt, model_dir, tok, way):
    Path("a.txt").write_text("".join(f"w5x95x96 w6x97 w6x97 w6x97 w7x98 W5x95x96 w{8 + i}\n" for i in range(40)))
    Path("list.txt").write_text("w5x95x96\n\nw6x97\nw9\n")
    add_whole_words(tok, ["w5x95x96", "w6x97"])[0].save_pretrained("tokenizer")
    flags = ["--tokenizer_name" if way == "tokenizer" else "--add_tokens", way]
    cli.text(*adapt, "--train_file", "a.txt", *flags, "--learning_rate", 0, "--save_steps", 1)
    new, others = transformers.AutoTokenizer.from_pretrained("ckpt"), "w7x98 w6x97x98, w5x95 w9"
    assert new("w5x95x96, w6x97")["input_ids"] == [2, VOCAB, 1, VOCAB + 1, 3] and len(new) == VOCAB + 2
    assert new(others)["input_ids"] == tok(others)["input_ids"]
    for name in (WORDS, BIAS):
        old = weights(model_dir)[name]
        assert_close(
            weights("ckpt")[name], torch.cat([old, torch.stack([old[[5, 95, 96]].mean(0), old[[6, 97]].mean(0)])]), 1e-7
        )
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-1", "--output_dir", "again")
    assert_close(weights("again"), weights("ckpt"), 0)


@pytest.mark.hub
def test_a_byte_level_tokenizer_takes_words_and_splits_the_others_as_before():
    old = hub_tokenizer("FacebookAI/roberta-base")
    new, others = add_whole_words(old, ["hypertrophic"])[0], "Nonhypertrophic cells, hypertrophically."
    assert new("The hypertrophic heart")["input_ids"] == [0, 133, len(old), 1144, 2]
    assert new(others)["input_ids"] == old(others)["input_ids"]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_longer_sequences_keep_what_the_model_did_on_short_ones(cli, adapt, corpus, tok, kind):
    start = scramble(
        transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(kind, **SMALL, pad_token_id=0))
    )
    start.save_pretrained("start")
    tok.save_pretrained("start")
    flags = ["--config_overrides", "max_position_embeddings=201", "--max_seq_length", 200, "--learning_rate", 0]
    cli.text(*adapt, "--model_name_or_path", "start", "--train_file", corpus, *flags, "--save_as", "stock")
    longer, ids = transformers.AutoModelForMaskedLM.from_pretrained("ckpt"), make_batch()["input_ids"]
    assert type(longer) is type(start) and longer(torch.full((1, 200), 7)).logits.isfinite().all()
    assert_close(longer(ids).logits, start.eval()(ids).logits, 1e-6)
    assert transformers.AutoTokenizer.from_pretrained("ckpt").model_max_length == 201 - (kind == "roberta")


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_sources_are_mixed_by_weight_and_the_run_is_the_same_on_any_split_and_after_a_resume(
    cli, adapt, monkeypatch, streaming
):
    for name, word, lines in (("domain.txt", 10, 80), ("general.txt", 50, 7)):
        Path(name).write_text(
            "".join(f"{f'w{word} ' * 12}w{word + 1 + i % 9} w{word + 1 + i // 9}\n" for i in range(lines))
        )
    seen, step = Counter(), pcg.PCGMLMTrainer.training_step

    def count(trainer, model, batch, *rest):
        seen.update((batch["input_ids"].where(batch["labels"] < 0, batch["labels"])[:, 1]).tolist())
        return step(trainer, model, batch, *rest)

    monkeypatch.setattr(pcg.PCGMLMTrainer, "training_step", count)
    flags = [*adapt, "--train_file", "domain.txt", "general.txt", "--train_weights", 4, 1, "--max_steps", 20]
    flags += ["--validation_split_percentage", 0, "--save_steps", 13, "--optim", "sgd", "--streaming", streaming]
    sources = cli.json(*flags, "--per_device_train_batch_size", 10)["plan"]["sources"]
    assert seen == {10: 160, 50: 40} and "general.txt: about 560 tokens, 5.71 epochs" in cli.err
    assert [(each["tokens"], each["epochs"]) for each in sources] == [
        (160 * 14, pytest.approx(2)),
        (40 * 14, pytest.approx(40 / 7)),
    ]
    cli.text("train", "--resume_from_checkpoint", "ckpt/checkpoint-13", "--output_dir", "again")
    assert_close(weights("again"), weights("ckpt"), 0)
    split = ["--per_device_train_batch_size", 5, "--gradient_accumulation_steps", 2, "--dataloader_num_workers", 1]
    cli.text(*flags, *split, "--output_dir", "split")
    assert_close(weights("split"), weights("ckpt"), 1e-6)
    assert "one number for each" in cli.error(*flags, "--train_weights", 1, "--output_dir", "wrong")


def test_each_validation_file_is_reported_by_itself_before_and_after(cli, adapt, corpus, model_dir):
    names = ["near.txt", "<far>.txt"]
    for name, words in zip(names, ("w7 w8 w9\n", "w70 w80x95\n"), strict=True):
        Path(name).write_text(words * 60)
    out = cli.text(*adapt, "--train_file", corpus, "--validation_file", *names, "--learning_rate", 0.01)
    found = json.loads(Path("ckpt/eval_results.json").read_text())["by_file"]
    for name in names:
        for when, model in {"before": model_dir, "after": "ckpt"}.items():
            expected = cli.json("eval", model, name, "--max_seq_length", 16)["eval_loss"]
            assert found[name][when]["loss"] == pytest.approx(expected, abs=1e-5) and f"{expected:.3f} {when}" in out
    assert set(names) <= {text.text for text in ElementTree.parse("ckpt/loss.svg").findall(".//{*}text")}


def test_a_baseline_is_scored_on_the_same_sequences_and_masks(cli, adapt, corpus, model_dir):
    cli.text(*adapt, "--train_file", corpus, "--learning_rate", 0.01)
    result = cli.json("eval", "ckpt", corpus, "--baseline", model_dir)
    found, alone = result["comparison"], cli.json("eval", model_dir, corpus, "--max_seq_length", 16)
    assert (found["model"], found["baseline"]) == pytest.approx((result["eval_blank_loss"], alone["eval_blank_loss"]))
    assert found["low"] < found["difference"] < found["high"]
    assert "sequences of up to 16 tokens" in cli.text("eval", "ckpt", corpus)


def test_the_interval_is_the_paired_one():
    ours, theirs = np.random.default_rng(0).normal(5, 1, (2, 4000))
    found, expected = (
        difference(((*pair, 1) for pair in zip(ours, theirs, strict=True)), ""),
        stats.ttest_rel(ours, theirs),
    )
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected.confidence_interval()), abs=1e-4)


def test_with_other_tokenizers_the_same_words_are_masked_and_bits_per_character_compared(cli, tok):
    """Both models guess evenly, so a masked token costs the log of the vocabulary's size."""
    for name, tokenizer in {"two": tok, "one": add_whole_words(tok, ["w5x95"])[0]}.items():
        model = small_model(vocab_size=len(tokenizer))
        torch.nn.init.zeros_(model.cls.predictions.transform.LayerNorm.weight)
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    Path("a.txt").write_text("w5x95 " * 500)
    found = cli.json("eval", "one", "a.txt", "--baseline", "two")["comparison"]
    assert (found["model"], found["baseline"]) == pytest.approx((math.log2(VOCAB + 1) / 6, 2 * math.log2(VOCAB) / 6))
    assert found["unit"] == "bits a character"


@pytest.mark.slow
def test_a_model_saved_for_transformers_opens_without_this_package_and_export_copies_it(cli, adapt, corpus):
    assert "--save_as stock" in cli.text(*adapt, "--train_file", corpus, "--output_dir", "ours")
    assert "--save_as stock" not in cli.text(*adapt, "--train_file", corpus, "--save_as", "stock")
    assert_close(weights("ckpt"), weights("ours"), 0)
    Path("labels.txt").write_text("".join(f"{i % 2} w{i}\n" for i in range(5, 45)))
    tune = ["finetune", "ckpt", "--train_file", "labels.txt", "--max_steps", 1]
    assert "--save_as stock" not in cli.text(*tune)
    cli.text("train", "--train_file", corpus, "--max_steps", 1, "--model_type", "modernbert", "--output_dir", "modern")
    assert cli.json("export", "modern", "copy")["architecture"] == "ModernBertForMaskedLM"
    assert_close(weights("copy"), weights("modern"), 0)
    script = """
import sys, transformers
for task, folder in [("fill-mask", "ckpt"), ("text-classification", "finetuned"), ("fill-mask", "copy")]:
    assert transformers.pipeline(task, folder)("w5 [MASK]")
print("hf_pcgmlm" in sys.modules)"""
    assert run_python("-c", script).strip() == "False"
