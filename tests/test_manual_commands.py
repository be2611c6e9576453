"""Each command line of the manual, word for word, on small files and models that have the names it uses."""

import ast
import gzip
import json
import random
import shutil
from functools import partial
from pathlib import Path

import pandas
import pytest
import torch
import transformers
from helpers import ROOT, make_t5_tokenizer, make_tokenizer, save_embedder, twins
from test_docs import MINILM, code_blocks, commands

import hf_pcgmlm
from hf_pcgmlm.cli.main import main
from hf_pcgmlm.training.run import Run

RNG = random.Random(0)
TEXTS = [" ".join(f"w{RNG.randrange(5, 60)}" for _ in range(RNG.randint(6, 12))) for _ in range(600)]
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {ROOT / "docs" / "tutorial.md"})]


def command_lines():
    """The tutorial makes its own files, and test_docs.py follows it. A launcher's ranks each run the same words."""
    for page in PAGES:
        for words in (words for kind, block in code_blocks(page) if kind == "sh" for words in commands(block)):
            if words[0] in ("pcgmlm", "accelerate"):
                start = 1 if words[0] == "pcgmlm" else words.index("hf_pcgmlm") + 1
                yield tuple(words[start : words.index(">") if ">" in words else None])


def tag(word):
    return "B-X" if word < "w3" else "O"


def content_of(name):
    """Files of one kind differ by their names, so that a validation file is not its training file."""
    texts = random.Random(name).sample(TEXTS, 400)
    if name.endswith(".conllu"):
        rows = ([f"{i}\t{w}\t_\t{tag(w)}" + "\t_" * 6 for i, w in enumerate(text.split(), 1)] for text in texts[:40])
        return "\n\n".join(map("\n".join, rows))
    if name.endswith((".conll", ".tsv")):
        return "\n\n".join("\n".join(f"{w}\t{tag(w)}" for w in text.split()) for text in texts[:40])
    if name.endswith(".fasta"):
        return "".join(f">{i}\n{''.join(RNG.choices('ACDEFGHIKLMNPQRSTVWY', k=60))}\n" for i in range(100))
    if name.endswith(".csv"):
        return "text,label\n" + "".join(f"{text},{text < 'w3'}\n" for text in texts)
    if name.endswith(".json"):
        return json.dumps([{"text": text, "label": text < "w3"} for text in texts])
    return "\n".join(json.dumps({"text": text}) if ".jsonl" in name else text for text in texts)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Returns the folder that stands for a name in the manual, or None if the name is no model's."""
    root = tmp_path_factory.mktemp("models")
    t5 = transformers.T5Config(vocab_size=140, d_model=16, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    for name, model, tokenizer in [
        ("public", twins(dtype=torch.float32, max_position_embeddings=128)[1], make_tokenizer()),
        ("t5", transformers.T5ForConditionalGeneration(t5), make_t5_tokenizer()),
    ]:
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    for name in ("corpus.txt", "tags.conll"):
        (root / name).write_text(content_of(name))
    hf_pcgmlm.pretrain(train_file=root / "corpus.txt", max_steps=2, output_dir=root / "ckpt")
    hf_pcgmlm.prepare(train_file=root / "corpus.txt", output_dir=root / "prepared")
    options = {"max_steps": 40, "learning_rate": 0.01, "output_dir": root / "tagger"}
    hf_pcgmlm.finetune(root / "public", train_file=root / "tags.conll", **options)
    taggers = ("finetuned", "teacher", "small", "tagger-small", "tagger-int8", "comparison/best", "dslim/bert-base-NER")
    named = {"ckpt": "ckpt", "mine": "ckpt", "proteins": "ckpt", "prepared": "prepared", "google-t5/t5-small": "t5"}
    named |= dict.fromkeys(taggers, "tagger") | {MINILM: "embedder"}
    (knows_classes := make_tokenizer()).add_tokens(["billing", "delivery", "login"])
    save_embedder(root / "embedder", knows_classes)

    def folder_for(word):
        found = named.get(word) or ("public" if "/" in word and not Path(word).suffix else None)
        return found and root / found

    return folder_for


class TrainingBegins(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("words", list(dict.fromkeys(command_lines())), ids=" ".join)
def test_a_command_of_the_manual_runs_to_its_end_or_until_it_trains(words, models, cli, monkeypatch):
    def stop(*_):
        raise TrainingBegins

    monkeypatch.setattr(Run, "train", stop)
    for place, (before, word) in enumerate(zip(words, words[1:], strict=False), 1):
        is_output = before in ("--output_dir", "--html") or (words[0], place) == ("export", 2)
        if models(word) and (not is_output or "true" in words) and not Path(word).exists():
            shutil.copytree(models(word), word)
        elif Path(word).suffix[1:].isalpha() and " " not in word and not is_output:
            (path := Path(word.replace("*", "a"))).parent.mkdir(exist_ok=True)
            content = content_of(word).encode()
            path.write_bytes(gzip.compress(content) if word.endswith(".gz") else content)
    try:
        assert main(words) == 0, cli.capture.readouterr().err
    except TrainingBegins:
        assert words[0] in ("train", "finetune", "compare", "distill")


SNIPPETS = [(page, block) for page in PAGES[1:] for language, block in code_blocks(page) if language == "python"]


@pytest.mark.slow
@pytest.mark.parametrize("block", [pytest.param(block, id=page.name) for page, block in SNIPPETS])
def test_a_snippet_of_the_manual_runs(block, models, cli, monkeypatch):
    """It gets the models and the variables that its page takes for granted."""
    shutil.copytree(models("small"), "small")
    if "tagger-int8" in block:
        cli.text("export", "small", "tagger-int8", "--format", "onnx")
    if "import my_tagger" in block:
        wheel = cli.json("export", "small", "dist", "--format", "wheel", "--name", "my_tagger")["wheel"]
        shutil.unpack_archive(wheel, "site", "zip")
        monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.setattr(hf_pcgmlm, "pretrain", partial(hf_pcgmlm.pretrain, max_steps=2))
    monkeypatch.setattr(hf_pcgmlm, "finetune", partial(hf_pcgmlm.finetune, max_steps=2))
    tok = make_tokenizer()
    given = {
        "tok": tok,
        "tokenizer": tok,
        "model": twins(dtype=torch.float32)[1],
        "args": transformers.TrainingArguments("output", max_steps=1),
        "dataset": [tok(text) for text in TEXTS[:4]],
        "texts": TEXTS,
        "dataframe": pandas.DataFrame({"text": TEXTS, "label": [text < "w3" for text in TEXTS]}),
        "logits": torch.zeros(1, 2, 5),
        "labels": torch.tensor([[-100, 3]]),
    }
    *statements, last = ast.parse(block).body
    exec(compile(ast.Module(statements, []), "<snippet>", "exec"), given)
    assert eval(ast.unparse(last.value), given) is not None  # each ends with the call that gives its result
