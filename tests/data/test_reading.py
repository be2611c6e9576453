"""Files as people save them give the clean file's documents, or a message with the place and the flag."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from helpers import run_python
from hypothesis import given
from hypothesis import strategies as st
from xopen import zstd

from hf_pcgmlm.errors import UsageError
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers.documents import ReadCounts, read_documents
from hf_pcgmlm.readers.lines import MAX_DOCUMENT_CHARS
from hf_pcgmlm.readers.sources import file_parts

LINES = ["The café opens at nine, sharp.", 'She said "no"; he left.', "NA", "null", "None", "007", "“Last” one here"]
TEXTS = [*LINES, "two\nlines in a cell"]
FRAME = pd.DataFrame({"id": range(len(TEXTS)), "text": TEXTS})


def read(path, **options):
    counts = ReadCounts()
    documents = list(read_documents(file_parts(path, ReadOptions(**options)), options.get("text_column"), counts))
    return documents, dict(+counts.skipped)


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def table(header=("id", "text"), above=(), texts=TEXTS, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows(
        [*above, header, *([i, t][-len(header) :] for i, t in enumerate(texts))]
    )
    return out.getvalue()


def long_window(content):
    """As `zstd --long=31` writes from a pipe, where it cannot know that the content is short."""
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


CLEAN = {
    "a.txt": "\n".join(LINES) + "\n",
    "a.csv": table(),
    "a.tsv": table(delimiter="\t"),
    "a.jsonl": "".join(json.dumps({"id": 1, "text": t}, ensure_ascii=False) + "\n" for t in TEXTS),
    "a.json": json.dumps([{"text": t} for t in TEXTS], indent=2, ensure_ascii=False),
}
WAYS = {
    "clean": ("", str.encode),
    "BOM": ("", lambda s: s.encode("utf-8-sig")),
    "UTF-16": ("", lambda s: s.encode("utf-16")),
    "UTF-16 without a mark": ("", lambda s: s.encode("utf-16-be")),
    "UTF-32": ("", lambda s: s.encode("utf-32")),
    "CRLF": ("", lambda s: s.replace("\n", "\r\n").encode()),
    "CR": ("", lambda s: s.replace("\n", "\r").encode()),
    "empty lines": ("", lambda s: f"\n{s}\n \n".encode()),
    "no last line end": ("", lambda s: s.rstrip().encode()),
    "gzip": (".gz", lambda s: gzip.compress(s.encode("utf-16"))),
    "bzip2": (".bz2", lambda s: bz2.compress(s.encode())),
    "xz": (".xz", lambda s: lzma.compress(s.encode())),
    "zstd": (".zst", lambda s: pa.compress(s.encode(), "zstd", asbytes=True)),
    "zstd with a long window": (".zst", lambda s: long_window(s.encode())),
    "zstd with a skippable frame": (".zst", lambda s: b"P*M\x18\2\0\0\0no" + zstd.compress(s.encode())),
    "gzip without its ending": ("", lambda s: gzip.compress(s.encode())),
    "lz4": (".lz4", lambda s: pa.compress(s.encode(), "lz4", asbytes=True)),
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(("ending", "encode"), WAYS.values(), ids=WAYS)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name, ending, encode):
    assert read(saved(tmp_path, name + ending, encode(CLEAN[name])))[0] == (LINES if name == "a.txt" else TEXTS)


@pytest.mark.parametrize("name", CLEAN)
def test_windows_1252_is_refused_with_the_line_and_read_with_the_flag(tmp_path, name):
    path = saved(tmp_path, name, CLEAN[name].encode("cp1252"))
    line = CLEAN[name].split("é")[0].count("\n") + 1
    with pytest.raises(UsageError, match=f"{name}, line {line}: .*0xE9.*--encoding"):
        read(path)
    assert read(path, encoding="cp1252")[0][:7] == LINES


TABLES = {
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "bars": table(delimiter="|"),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "header in capitals with spaces": table((" ID ", " Text ")),
    "another name": table(("nr", "Customer words")),
    "title": table(above=[["Export of reviews, 2024"], []]),
    "title padded by a spreadsheet": table(("nr", "words"), above=[["Export", ""], ["", ""]], delimiter=";"),
    "separator hint": "sep=;\n" + table(delimiter=";"),
    "one column": table(["text"]),
    "one column with bare commas": table(["text"], delimiter=";"),
    "one column under a title": table(["Text"], above=[["My export"]]),
    "index column": FRAME.to_csv(),
    "empty rows": table().replace("\n2,", "\n,\n\n2,"),
}


@pytest.mark.parametrize("content", TABLES.values(), ids=TABLES)
def test_tables_as_spreadsheets_save_them(tmp_path, content):
    assert read(saved(tmp_path, "a.csv", content))[0] == TEXTS


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_json_as_pandas_saves_it(tmp_path, orient):
    assert read(saved(tmp_path, "a.json", FRAME.to_json(orient=orient)))[0] == TEXTS


def test_other_containers(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_pandas(FRAME)
    dataset.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "splits")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inner.csv", table())
    saved(tmp_path, "lines.json", CLEAN["a.jsonl"])
    saved(tmp_path, "array.jsonl", CLEAN["a.json"])
    saved(tmp_path, "strings.json", json.dumps(TEXTS))
    saved(tmp_path, "lists.json", json.dumps({"text": TEXTS}))
    for path in tmp_path.iterdir():
        assert read(path)[0] == TEXTS, path


def test_folders_globs_and_lists_read_each_file_once_in_order(tmp_path):
    (tmp_path / "sub").mkdir()
    files = [
        saved(tmp_path, name, content)
        for name, content in [("a.txt", "one"), ("b.csv", "text\ntwo"), ("sub/c.txt", "three")]
    ]
    saved(tmp_path, ".DS_Store", b"\0\1")
    for paths in (tmp_path, tmp_path / "**" / "*.*", files, [*files, tmp_path]):
        assert read(paths)[0] == ["one", "two", "three"]


def test_what_is_skipped_is_counted_by_cause(tmp_path):
    assert read(saved(tmp_path, "a.csv", table(texts=["NA", "", "x"], above=[["Title"]]))) == (
        ["NA", "x"],
        {"empty": 1, "above the header": 1},
    )
    assert read(saved(tmp_path, "a.jsonl", '{"text": null}\n{"text": "a"}\n{"text": " "}\n')) == (
        ["a"],
        {"null": 1, "empty": 1},
    )


def test_a_text_that_looks_like_a_header_does_not_turn_the_rows_above_it_into_a_title(tmp_path):
    assert read(saved(tmp_path, "a.csv", "text\none\nid;text\n1;two\n")) == (["one", "id;text", "1;two"], {})


def test_unicode_line_separators_do_not_end_a_document(tmp_path):
    text = "a\u2028b\u2029c\x85d\x0ce"
    for name, content in {
        "a.txt": text,
        "a.csv": f"text\n{text}",
        "a.jsonl": json.dumps({"text": text}, ensure_ascii=False),
    }.items():
        assert read(saved(tmp_path, name, content))[0] == [text]


@given(
    st.lists(st.text('ab ,;"\n\té', min_size=1).map(lambda text: f"x{text}y"), min_size=1, max_size=6),
    st.sampled_from(",;"),
)
def test_any_quoted_cells_come_back_as_written(tmp_path_factory, texts, delimiter):
    assert read(saved(tmp_path_factory.getbasetemp(), "any.csv", table(texts=texts, delimiter=delimiter)))[0] == texts


REFUSALS = [
    ("a.jsonl", '{"text": "a"}\n{"text": null}\n{"text": "cut\n{"text": "b"}\n', "a.jsonl, line 3", None),
    ("a.json", '[{"text": "a"},\n{"text": "cut', "a.json, line 2", None),
    ("a.json", '[{"text": "a"},\n{"text": "b"}', "a.json, line 2", None),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1.*Unicode", None),
    ("a.jsonl", '{"text": {"en": "a"}}', "line 1.*dict", None),
    ("a.jsonl", "[" * 100_000, "nested too deep", None),
    ("a.json", '{"a":' * 100_000, "nested too deep", None),
    ("a.txt", "\n \n", "a.txt is empty", None),
    ("a.csv", "id,text\n", "a.csv is empty", None),
    ("a.txt", bytes(range(256)) * 9, "binary", None),
    ("a.txt.gz", gzip.compress(b"some text\n" * 999)[:-20], "cut off", None),
    ("a.txt.gz", "not packed", "wrong compression", None),
    ("a.parquet", "PAR1", "Parquet", None),
    ("a.csv", "id,text\n1,one, two\n2,x\n", "line 2.*--delimiter", None),
    ("a.csv", "id,label\n1,pos\n2,neg\n", "which column", {"text_column": "label"}),
    ("a.csv", "text,Text\na,b\n", "two columns", None),
    ("a.csv", "title,abstract\nA b,C d\n", r"\['title', 'abstract'\].*--text_column", {"text_column": "Abstract"}),
    ("a.csv", "1,The first row is data.\n2,So is this.\n", "line 1.*--header_line 0", {"header_line": 0}),
    ("a.tsv", 'id\ttext\n1\tfine\n2\t"Hi" she said\n', "line 3.*--quoting none", {"quoting": "none"}),
    ("a.tsv", 'id\ttext\n1\t"open\n2\tshut"\n', "line 2.*--quoting", {"quoting": "none"}),
]


@pytest.mark.parametrize(("name", "content", "message", "settled_by"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_a_refusal_names_the_place_and_the_flag_that_settles_it(tmp_path, name, content, message, settled_by):
    path = saved(tmp_path, name, content)
    with pytest.raises(UsageError, match=message):
        read(path)
    if settled_by:
        assert len(read(path, **settled_by)[0]) == content.count("\n") - ("header_line" not in settled_by)


@pytest.mark.slow
def test_absurd_input_is_refused_under_a_4_gb_cap(tmp_path, model_dir):
    for name, start in {"line.txt.gz": b"", "cell.csv.gz": b'text\n"', "value.json.gz": b'["'}.items():
        saved(tmp_path, name, gzip.compress(start) + gzip.compress(b"a" * MAX_DOCUMENT_CHARS) * 80)  # 5 GB unpacked
    config = json.loads((model_dir / "config.json").read_text())
    (model_dir / "config.json").write_text(json.dumps({**config, "vocab_size": 10**8}))
    script = """
import glob, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
from hf_pcgmlm.cli.main import main
sys.stderr = sys.stdout
for name in glob.glob("*.gz"):
    assert main(["train", "--dry_run", "--train_file", name]) == 2
assert main(["fill", "model", "[MASK]"]) == 2"""
    out = run_python("-c", script, cwd=tmp_path)
    assert out.count("67,108,864 characters, the limit") == 2 and "too large for memory" in out
    assert "config.json asks for 3,300," in out


def test_a_gzip_file_that_holds_a_zips_end_marker_is_no_zip(tmp_path):
    content = gzip.compress(b"one\n")
    marked = content[:3] + b"\x04" + content[4:10] + b"\x16\0" + b"PK\x05\x06" + bytes(18) + content[10:]
    assert gzip.decompress(marked) == b"one\n" and zipfile.is_zipfile(io.BytesIO(marked))
    assert read(saved(tmp_path, "a.txt.gz", marked))[0] == ["one"]
