"""The manual against the product: its commands and code run, and its reference and quoted messages are current."""

import ast
import importlib
import inspect
import json
import re
import runpy
import shlex
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from helpers import ROOT, launcher, run_python, save_embedder, twins
from transformers import AutoTokenizer

import hf_pcgmlm

DOCS = ROOT / "docs"
MANUALS = sorted((ROOT / "tests" / "release").glob("format*/manual"))  # the programs of each release must still run
SET_UP = ("pip", "make")  # they build the environment that these tests run in
SMALLER = {"train": ["--max_steps", 4], "compare": ["--max_steps", 2, "--seeds", 2], "distill": ["--max_steps", 60]}
SMALLER["finetune"] = ["--max_steps", 60, "--learning_rate", 0.003]
SHORT_BUDGET = "1m"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def with_released(page):
    released = [pytest.param(manual / page.name, marks=pytest.mark.extended) for manual in MANUALS]
    return pytest.mark.parametrize("page", [page, *released])


def code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.M | re.S)


def commands(block):
    return [words for line in block.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def follow(page, cli, stand_ins):
    """Run a page from top to bottom in the working directory. Returns what each command last printed."""
    printed, namespace, blocks = {}, {}, code_blocks(page)
    for language, block in blocks:
        assert language in ("python", "py", "sh", "text")
        if language == "py":  # an excerpt of a later block, which runs
            assert set(block.splitlines()) <= {
                x for kind, each in blocks if kind == "python" for x in each.splitlines()
            }
        if language == "python":
            exec(compile(block, str(page), "exec"), namespace)
            printed[block] = cli.capture.readouterr().out
        for program, *words in commands(block) if language == "sh" else ():
            words = [stand_ins.get(word, word) for word in words]
            if "--budget" in words:
                words[words.index("--budget") + 1] = SHORT_BUDGET
            if ">" in words:
                del words[words.index(">") :]
            if program == "pip" and words[-1].endswith(".whl"):
                zipfile.ZipFile(words[-1]).extractall("site")
                importlib.invalidate_caches()
            elif program == "pcgmlm":
                printed[words[0]] = cli.text(*words, *SMALLER.get(words[0], ()))
            elif program == "accelerate":
                assert words[0] == "launch"
                printed[program] = run_python(*launcher(), *words[1:], *SMALLER["train"])
            else:
                assert program in SET_UP
    return printed


def assert_shows_what_is_printed(page, printed):
    """The figures of a small run differ, but the words of each shown line's beginning must not."""

    def beginning(line):
        return re.sub(r"\d[\d,.]*", "0", line).split()[:2]

    seen = [beginning(line) for text in printed.values() for line in text.splitlines()]
    for language, block in code_blocks(page):
        assert language != "text" or beginning(block.splitlines()[0]) in seen, block


@pytest.mark.slow
@pytest.mark.distributed
@with_released(ROOT / "README.md")
def test_the_readme_runs(cli, corpus, tok, page):
    twins(dtype=torch.float32)[1].save_pretrained("public")
    tok.save_pretrained("public")
    twins("BertForTokenClassification", torch.float32)[1].save_pretrained("tagger")
    tok.save_pretrained("tagger")
    for name in ("train.conll", "dev.conll"):
        sentences = corpus.read_text().splitlines()[name == "dev.conll" :: 10]
        Path(name).write_text(
            "\n".join("".join(f"{w}\t{'O' if w < 'w3' else 'B-X'}\n" for w in x.split()) for x in sentences)
        )
    Path("new.txt").write_text("w5 w40\n")
    Path("few.csv").write_text("text,label\n" + "".join(f"w{i} w{i + 1},{i < 30}\n" for i in range(20, 40)))
    save_embedder(Path("embedder"), tok)
    corpus.write_text(corpus.read_text() + "".join(f"w5 w6 w{7 + i % 50} w{7 + i // 50} w8 w9\n" for i in range(100)))
    Path("texts.txt").write_text(corpus.read_text())
    stand_ins = {"google-bert/bert-base-uncased": "public", "google-bert/bert-base-cased": "public", MINILM: "embedder"}
    printed = follow(page, cli, stand_ins | {"dslim/bert-base-NER": "tagger"})
    assert_shows_what_is_printed(page, printed)
    assert all(Path(folder, "model.safetensors").exists() for folder in ("ckpt", "mine", "adapted", "scaled"))
    assert page.parent == MANUALS[0] or "entities" in json.loads(printed["predict"])
    assert json.loads(Path("adapted/config.json").read_text())["model_type"] == "bert"
    assert "2 x cpu" in Path("scaled/README.md").read_text()


@pytest.mark.slow
def test_the_tutorial_runs(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path("site").absolute())  # where the wheel is installed
    hf_pcgmlm.inspect_tokenizer(sorted(DOCS.glob("*.md")), file_format="text", output_dir="tokenizer")
    save_embedder(Path("embedder"), AutoTokenizer.from_pretrained("tokenizer"))
    printed = follow(DOCS / "tutorial.md", cli, {MINILM: "embedder"})
    assert_shows_what_is_printed(DOCS / "tutorial.md", printed)
    assert "TF-IDF" in printed["distill"] and len(printed["predict"].splitlines()) == 600
    assert sys.modules.pop("router").load().predict("Parse the XML.")["label"] in Path("few.jsonl").read_text()


@pytest.mark.extended
@pytest.mark.parametrize("manual", MANUALS)
def test_a_released_tutorial_runs(cli, manual):
    printed = follow(manual / "tutorial.md", cli, {MINILM: "ckpt"})
    assert_shows_what_is_printed(manual / "tutorial.md", printed)
    key, folder = ("entities", "tagger") if manual == MANUALS[0] else ("label", "small")
    assert key in json.loads(printed["predict"]) and "f1" in printed["eval"]
    assert Path(f"{folder}/model.safetensors").exists() and Path(f"{folder}-int8/model.onnx").exists()


@pytest.mark.slow
@pytest.mark.distributed
def test_the_command_for_several_cpu_processes_starts_them(tmp_path, corpus):
    blocks = (block for language, block in code_blocks(DOCS / "cpu.md") if language == "sh")
    ((_, _, *words),) = (words for block in blocks for words in commands(block) if words[0] == "accelerate")
    loopback = launcher()[-4:]
    run_python("-m", "accelerate.commands.launch", *loopback, *words, "--max_steps", 2, cwd=tmp_path)
    assert "2 x cpu" in (tmp_path / "ckpt" / "README.md").read_text()


def test_the_example_script_has_the_readmes_one_line():
    (line,) = set(re.findall(r"^trainer = .*", (ROOT / "README.md").read_text(encoding="utf-8"), re.M))
    assert line in (ROOT / "examples" / "one_line.py").read_text()


def test_the_page_of_flags_is_current():
    expected = runpy.run_path(str(DOCS / "write_flags.py"))["page"]()
    assert (DOCS / "flags.md").read_text(encoding="utf-8") == expected, "run python docs/write_flags.py"


def test_the_reference_has_every_public_name_with_its_arguments_and_an_example():
    names = re.findall(r"^::: hf_pcgmlm\.(\w+)", (DOCS / "api.md").read_text(), re.M)
    assert sorted([*names, "MASKED_LM_METRIC"]) == sorted(hf_pcgmlm.__all__)
    for name in names:
        public = getattr(hf_pcgmlm, name)
        returns = inspect.isfunction(public) and inspect.signature(public).return_annotation not in (None, "None")
        sections = ["Examples:"] + ["Args:"] * (name != "UsageError") + ["Returns:"] * returns
        assert [section for section in sections if section not in public.__doc__] == [], name


def test_troubleshooting_quotes_messages_that_exist():
    sources = [*(ROOT / "hf_pcgmlm").rglob("*.py"), *(ROOT / "pcgmlm_runtime").rglob("*.py")]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_bytes())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"^\| `(.+?)`", (DOCS / "troubleshooting.md").read_text(), re.M)
    assert quoted and [message for message in quoted if message not in strings] == []
