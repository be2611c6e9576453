"""A stream's beginning stands for all of its sources, and the whole stream holds each document once."""

import gzip
import json
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import datasets
import pandas as pd
import pytest

import hf_pcgmlm
from hf_pcgmlm.data.corpus import passages as interleaving
from hf_pcgmlm.data.corpus import prepare
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers import sections
from hf_pcgmlm.readers.documents import ReadCounts
from hf_pcgmlm.readers.sources import file_parts
from hf_pcgmlm.utils.paths import InMemory

RNG = random.Random(0)
LINES = [f"{i} Zoë " + "word " * RNG.choice([1, 3, 9, 30, 200][: 4 + (i % 50 == 0)]) + "end" for i in range(1500)]
CELLS = [text.replace(" Zoë ", RNG.choice([" ", ' "a,\nb"\n', "\n\n", ' 5" ', ",\n7,x\n"])) for text in LINES]
TABLE = pd.DataFrame({"id": range(len(CELLS)), "text": CELLS})
FILES = {  # the content, the documents in it, and the options that read it
    "lf.txt": ("\n".join(LINES).encode(), LINES, {}),
    "crlf.txt": ("\r\n".join([*LINES, ""]).encode("utf-8-sig"), LINES, {}),
    "cr.txt": ("\r".join(LINES).encode("cp1252"), LINES, {"encoding": "cp1252"}),
    "a.jsonl": ("".join(json.dumps({"body": x}) + "\n" for x in CELLS).encode(), CELLS, {}),
    "a.json": (json.dumps(CELLS).encode(), CELLS, {}),
    "a.csv": (("A title\n\n" + TABLE.to_csv(index=False)).encode("utf-8-sig"), CELLS, {}),
    "b.csv": (TABLE[["text"]].to_csv(index=False, lineterminator="\r\n").encode(), CELLS, {}),
    "a.tsv": ("".join(f'{x}\t"\n' for x in ["text", *LINES]).encode(), LINES, {"quoting": "none", "header_line": 1}),
    "a.parquet": (TABLE.to_parquet(row_group_size=100), CELLS, {}),
    "paragraphs.txt": (
        "\n \n\n".join(x.replace(" ", "\n", 1) for x in LINES).encode(),
        [x.replace(" ", "\n", 1) for x in LINES],
        {"file_format": "paragraphs"},
    ),
    "a.fasta": (
        "".join(f">{i}\n{i}\nMKV\n" for i in range(9000)).encode(),
        [f"{i}MKV" for i in range(9000)],
        {"file_format": "fasta"},
    ),
    "wiki_00": ("".join(f'<doc id="1" title="a">\n{x}\n</doc>\n' for x in LINES).encode(), LINES, {}),
}
IN_MEMORY = {
    "list": CELLS,
    "frame": TABLE,
    "dataset": datasets.Dataset.from_pandas(TABLE),
    "shards": datasets.Dataset.from_pandas(TABLE).to_iterable_dataset(12),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for module in (sections, interleaving):
        monkeypatch.setattr(module, "BLOCK_BYTES", 499)


def stream(paths, counts=None, **options):
    parts = file_parts(paths, ReadOptions(**options))
    return interleaving.interleaved_passages(parts, None, 1 << 14, counts or ReadCounts())


@pytest.mark.parametrize("name", [*FILES, *IN_MEMORY])
def test_each_document_comes_once_and_the_first_come_from_all_over_the_source(name):
    if name in FILES:
        content, expected, options = FILES[name]
        Path(name).write_bytes(content)
        found = list(stream(name, **options))
    else:
        found, expected = list(stream(InMemory("<text>", IN_MEMORY[name]))), CELLS
    assert sorted(found) == sorted(expected)
    places = {text: place for place, text in enumerate(expected)}
    quarters = Counter(4 * places[text] // len(expected) for text in found[: len(found) // 5])
    assert min(quarters[quarter] for quarter in range(4)) > len(found) / 40


@pytest.mark.parametrize(
    ("name", "encode"), [("a.txt", lambda x: x.encode("utf-16")), ("a.raw", lambda x: gzip.compress(x.encode()))]
)
def test_a_file_that_cannot_seek_is_read_in_order(name, encode):
    Path(name).write_bytes(encode("\n".join(LINES)))
    assert list(stream(name)) == LINES


def test_files_are_drawn_in_proportion_to_their_sizes_and_the_share_is_known():
    for name, size in {"a": 4000, "b": 2000, "c": 1000, "d": 1000}.items():
        Path(f"{name}.txt").write_text("".join(f"{name} {i:09} and more words\n" for i in range(size)))
    counts = ReadCounts()
    drawn = Counter(text[0] for text in islice(stream("*.txt", counts), 800))
    assert drawn == pytest.approx({"a": 400, "b": 200, "c": 100, "d": 100}, abs=25)
    assert counts.share_read == pytest.approx(0.1, abs=0.01)


def test_more_compressed_files_than_may_be_open_are_all_read():
    for number in range(150):
        Path(f"{number:03}.txt.gz").write_bytes(gzip.compress("\n".join(LINES[10 * number :][:10]).encode()))
    found = list(stream("*.gz"))
    assert sorted(found) == sorted(LINES) and len({int(text.split()[0]) // 300 for text in found[:150]}) == 5


def test_a_fault_in_a_late_block_names_its_line():
    Path("a.jsonl").write_text('{"text": "w5 w6"}\n' * 3000 + '{"text": \n' + '{"text": "w5"}\n' * 3000)
    with pytest.raises(hf_pcgmlm.UsageError, match="a.jsonl, line 3001"):
        list(stream("a.jsonl"))


def test_a_streamed_runs_tokenizer_knows_the_last_file_and_its_card_gives_the_share(cli, monkeypatch):
    monkeypatch.setattr(prepare, "SAMPLE_CHARS", 20_000)
    for name, letters in {"a": "abcdefgh", "b": "ijklmnop", "c": "qrstuvwx", "d": "αβγδεζηθ"}.items():
        words = ["".join(RNG.choices(letters, k=5)) for _ in range(30)]
        Path(f"{name}.txt").write_text("".join(" ".join(RNG.choices(words, k=10)) + "\n" for _ in range(2000)))
    flags = ["--streaming", "--max_steps", 10, "--max_seq_length", 32, "--per_device_train_batch_size", 16]
    result = cli.json("train", "--train_file", "*.txt", *flags)
    last = hf_pcgmlm.inspect_tokenizer("d.txt", tokenizer_name="ckpt")
    assert last["lost_share"] == 0 and last["tokens_a_word"] == 1
    assert result["streamed"]["share"] == pytest.approx(10 * 16 * 30 / (0.95 * 80_000), rel=0.15)
    assert "| trained on | about 6" in Path("ckpt/README.md").read_text()
