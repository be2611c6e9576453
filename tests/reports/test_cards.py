"""A model card, as a visitor to the Hub reads it."""

import re
from pathlib import Path

import pytest
from helpers import labelled_texts
from huggingface_hub import ModelCard


def lines_of(folder):
    """The name and the value of each line in the card's two-column tables."""
    lines = re.findall(r"^\| ([^|]+) \| ([^|]+) \|$", ModelCard.load(f"{folder}/README.md").text, re.MULTILINE)
    names = [name.casefold() for name, _ in lines]
    assert len(set(names)) == len(names) and not [name for name in names if "_" in name or "held out" in name]
    return dict(lines)


@pytest.mark.parametrize("flags", ["--span_mask --eval_mlm_probability 0.5", "--objective electra"])
def test_a_pretraining_card_names_each_figure_once_and_in_words(cli, quick, model_dir, flags):
    result = cli.json(*quick, "--model_name_or_path", model_dir, "--learning_rate", 0.002, *flags.split())
    lines = lines_of("ckpt")
    assert (lines["learning rate"], lines["mask rate"], lines["loss"]) == (
        "0.002",
        "0.15" if "electra" in flags else "0.3",
        f"{result['eval_loss']:.4f}",
    )
    assert lines["loss on masked tokens (nats)"] == f"{result['eval_blank_loss']:.4f}"
    assert [value for name, value in lines.items() if "unigram" in name] == [f"{result['eval_unigram_loss']:.4f}"]
    assert lines["the validation set"].endswith(f"{result['eval_loss']:.3f} after")
    names = {each.metric_type: each.metric_name for each in ModelCard.load("ckpt/README.md").data.eval_results}
    assert names["top5_accuracy"] == "top-5 accuracy"


def test_a_classifiers_card_tells_validation_from_test_figures(cli, model_dir):
    for name, start in (("train.txt", 0), ("test.txt", 200)):
        Path(name).write_text("".join(f"{label} {text}\n" for label, text in labelled_texts()[start : start + 100]))
    flags = ["--train_file", "train.txt", "--test_file", "test.txt", "--max_steps", 1, "--learning_rate", 0.002]
    result = cli.json("finetune", model_dir, *flags, "--do_eval")
    lines = lines_of("finetuned")
    assert lines["learning rate"] == "0.002" and lines["macro F1"].startswith(f"{result['eval_macro_f1']:.2f} (95%")
    assert lines["accuracy on the test set"] == f"{result['test_accuracy']:.3f}"
