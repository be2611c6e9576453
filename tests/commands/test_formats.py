"""A model leaves in the format that it came in."""

import json
from pathlib import Path

import pytest
import torch
from helpers import assert_close, labelled_texts, run_python, twins

import hf_pcgmlm as pcg

OPEN_EACH = """
import json, sys, transformers
sys.modules["hf_pcgmlm"] = None  # an import of it fails
for folder in sys.argv[1:]:
    name = json.load(open(f"{folder}/config.json"))["architectures"][0]
    kind = getattr(transformers, name, transformers.AutoModel)
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    tasks = {"MaskedLM": "fill-mask", "SequenceClassification": "text-classification", "TokenClassification": "ner"}
    task = tasks.get(name.partition("For")[2], "feature-extraction")
    assert transformers.pipeline(task, folder)("w5 [MASK]") is not None
    print(model.config.model_type, len([key for key in report["missing_keys"] if "pooler" not in key]))
"""


def model_type(folder):
    return json.loads(Path(folder, "config.json").read_text())["model_type"]


@pytest.fixture
def public(cli, tok):
    twins(dtype=torch.float32)[1].save_pretrained("public")
    tok.save_pretrained("public")
    Path("a.csv").write_text("text,label\n" + "".join(f"{text},{label}\n" for label, text in labelled_texts()[:60]))
    return "public"


@pytest.mark.slow
def test_every_folder_made_from_a_public_bert_opens_without_this_package(cli, quick, public, tok):
    adapt = [*quick, "--model_name_or_path", public]
    Path("a.conll").write_text("w5 B-X\nw6 O\n\nw7 O\nw8 B-X\n\n" * 9)
    cli.text(*adapt, "--output_dir", "adapted", "--save_steps", 2)
    cli.text(*adapt, "--output_dir", "electra", "--objective", "electra")
    cli.text(*adapt, "--output_dir", "budget", "--budget", "1m")
    cli.text(*adapt, "--output_dir", "cut", "--num_layers", 1, "--vocab_size", 50, "--do_train", "false")
    cli.text("finetune", "adapted", "--train_file", "a.csv", "--max_steps", 2, "--save_steps", 1)
    cli.text("finetune", public, "--train_file", "a.conll", "--max_steps", 2, "--output_dir", "tagger")
    cli.text("compare", public, "--train_file", "a.csv", "--max_steps", 1, "--seeds", 1)
    cli.text("export", "electra", "exported")
    pcg.finetune(twins()[1], tokenizer=tok, train_file="a.csv", max_steps=1, output_dir="object")
    folders = [path.parent for path in Path().rglob("config.json")]
    assert len(folders) > 15 and not list(Path().rglob("*.py"))
    assert run_python("-c", OPEN_EACH, *folders).splitlines() == ["bert 0"] * len(folders)


def test_a_new_bert_and_what_comes_of_it_are_pcg_bert_unless_the_user_says_otherwise(cli, quick, public):
    assert cli.json(*quick, "--model_type", "bert")["needs_us"]
    tune = ["finetune", "ckpt", "--train_file", "a.csv", "--max_steps", 1]
    assert cli.json(*tune)["needs_us"] and model_type("ckpt") == model_type("finetuned") == "pcg-bert"
    expected = pcg.predict("finetuned", "a.csv")
    assert not cli.json(*tune, "--save_as", "stock", "--overwrite_output_dir")["needs_us"]
    assert model_type("finetuned") == "bert" and not list(Path("finetuned").rglob("*.py"))
    assert_close([each["score"] for each in pcg.predict("finetuned", "a.csv")], [each["score"] for each in expected])


@pytest.mark.parametrize("flags", [[], ["--model_name_or_path", "public"], ["--model_type", "bert"]])
def test_a_budget_changes_nothing_but_the_size_and_the_speed(cli, quick, public, flags):
    plain, budgeted = (cli.json(*quick, *flags, *more, "--dry_run")["options"] for more in ([], ["--budget", "1m"]))
    differing = {
        name for name in plain | budgeted if plain.get(name, {}).get("value") != budgeted.get(name, {}).get("value")
    }
    assert differing <= {"budget", "num_layers", "per_device_train_batch_size", "bf16"}
    assert (plain["mlm_probability"]["value"], plain["decay_share"]["value"]) == (0.3, 0.6)
    assert flags or (plain["model_type"]["value"], plain["optim"]["value"]) == ("modernbert", "muon")
