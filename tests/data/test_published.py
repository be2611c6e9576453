"""Corpora and labelled files in the forms in which they are published."""

import json
import unicodedata
from pathlib import Path

import datasets
import pytest

from hf_pcgmlm.errors import UsageError
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers.documents import ReadCounts, read_documents
from hf_pcgmlm.readers.labelled.examples import read_examples
from hf_pcgmlm.readers.labelled.layout import Hints
from hf_pcgmlm.readers.sources import file_parts

A, B = "MKTAYIAKQRQISFVKSHFSRQ", "GAVLIPFMWSTCYNQDEKRH"
SQUAD = {"version": "1", "data": [{"title": "A long title of some words", "paragraphs": []}] * 2}
SQUAD["data"][0]["paragraphs"] += [{"context": "Some prose. " * 20, "qas": [{"question": "Why so?"}] * 2}]
WIKI = '<doc id="1" url="u" title="One">\nOne\n\nIts text.\n</doc>\n<doc id="2" url="u" title="Two">\nTwo\n</doc>\n'
CORPORA = [
    ("a.fasta", f";old\n>sp|P1 one\n{A}\n{B}\n\n>two\n{B}\n", {}, [A + B, B]),
    ("a.txt", f">one\n{A}\n{B}\n>two\n{B}", {}, [A + B, B]),
    ("a.txt", "> quoted\nwords\n", {}, ["> quoted", "words"]),
    ("wiki_00", WIKI, {}, ["One\n\nIts text.", "Two"]),
    ("wiki_01", '{"id": "1", "url": "?curid=1", "text": "sch\\u00f6n"}\n', {}, ["schön"]),
    *(
        (name, "\n".join(lines), {}, lines)
        for name, lines in [
            ("mail.txt", ["> Are you coming?", "Absolutelypositivelyyes"]),
            ("mail.txt", [">Are you coming?", "NOOOOOOOOOOOOOOOOOOOOOOOO", ">Why?", "------------------------"]),
            ("corpus.fa", ["سلام دنیا", "> نقل قول"]),
            ("corpus.fas", ["> نقل قول", "سلام دنیا"]),
            ("a.txt", ['<doc id="1">One text.</doc>', '<doc id="2" url="u">Another.</doc>']),
            ("notes", ['{"quoted" in braces} and more', "prose"]),
            ("notes", ['{"a": 1}', "is a JSON object"]),
        ]
    ),
    ("wiki_02", json.dumps({"text": "long " * 20_000 + "."}), {}, ["long " * 20_000 + "."]),
    ("a.jsonl", json.dumps({"content": "A post.", "replies": [{"by": "Far more words. " * 9}]}), {}, ["A post."]),
    ("notes", "{braces} in prose\n", {}, ["{braces} in prose"]),
    ("a.txt", "One.\nTwo.\n\n \nThree.\n", {"file_format": "paragraphs"}, ["One.\nTwo.", "Three."]),
    ("a.json", json.dumps(SQUAD), {"text_column": "paragraphs.qas.question"}, ["Why so?"] * 4),
    ("a.json", json.dumps(SQUAD), {"text_column": "data.paragraphs.context"}, [("Some prose. " * 20).strip()] * 2),
    (
        "a.jsonl",
        '{"t": {"en": "one"}}\n{"t": {}}\n{"t": {"en": ["two", "three"]}}',
        {"text_column": "t.en"},
        ["one", "two", "three"],
    ),
    ("a.jsonl", '{"a.b": "own", "a": {"b": "nested"}}', {"text_column": "a.b"}, ["own"]),
]


def documents(folder, name, content, **options):
    (folder / name).write_text(content, encoding="utf-8")
    return list(
        read_documents(file_parts(folder / name, ReadOptions(**options)), options.get("text_column"), ReadCounts())
    )


@pytest.mark.parametrize(("name", "content", "options", "expected"), CORPORA, ids=range(len(CORPORA)))
def test_a_corpus_gives_its_documents_and_none_of_its_markup(tmp_path, name, content, options, expected):
    assert documents(tmp_path, name, content, **options) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(SQUAD), "'paragraphs.context'.*--text_column"),
        ("wiki_00", '{"text": "whole"}\n{"id": "1", "text": "cut', "line 2: not valid JSON"),
        ("a.fa", f"{A}\n>one\n{B}", "line 1: text before"),
        ("wiki_00", WIKI[:-8], "line 6.*cut off"),
    ],
)
def test_a_corpus_that_is_unclear_or_damaged_is_refused(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        documents(tmp_path, name, content)


def examples(path, content=None, label=None, **options):
    if content is not None:
        path.write_text(content, encoding="utf-8")
    columns = options.get("text_column"), None, [label] if label else []
    parts = file_parts(path, ReadOptions(**options), labelled=True)
    found = read_examples(parts, columns, counts := ReadCounts(), Hints())
    return [(example.text, example.label) for example in found], dict(+counts.skipped)


SENTENCES = [(["EU", "#", "rejects", "10\u00a0000"], ["B", "O", "O", "O"]), (["#", "1", "calls"], ["O", "O", "B"])]


def conll(line, before="", start=""):
    blocks = (
        "".join(line.format(i, *pair) + "\n" for i, pair in enumerate(zip(*s, strict=True), 1)) for s in SENTENCES
    )
    return start + "\n".join(before + block for block in blocks)


UNIVERSAL = "{0}\t{1}\t_\t{2}" + "\t_" * 6
TAGGED = {
    "train.txt": conll("{1} NN I-NP {2}", start="-DOCSTART- -X- -X- O\n\n"),
    "train": conll("{1}  {2}"),
    "wide.conll": conll("{1}\u3000{2}").replace("\n\n", "\n\u3000\n").replace("000\u3000", "000 "),
    "headed.conll": conll("{1} {2}", start="Word Tag\n"),
    "headed.txt": conll("{1}\t{2}", start="token\tlabel\n"),
    "remarks.conll": conll("{1} {2}", "# newdoc\n"),
    "ncbi.tsv": conll("{1}\t{2}"),
    "numbered.conll": conll("{0}\t{1}\t{2}", "# sent_id = 1\n"),
    "numbered.txt": conll("{0} {1} {2}"),
    "a.conllu": conll(UNIVERSAL, "# text = a\tb\n#" + "\tc" * 9 + "\n" + UNIVERSAL.format("0.1", "e", "X") + "\n"),
    "multiword.conllu": conll(UNIVERSAL, UNIVERSAL.format("1-2", "du", "_") + "\n"),
    "plus.conllup": conll("{0}\t{2}\t{1}\t*", "# text = x\n", "# global.columns = ID UPOS FORM PARSEME:MWE\n"),
}


@pytest.mark.parametrize("name", TAGGED)
def test_each_form_of_conll_gives_the_same_sentences(tmp_path, name):
    assert examples(tmp_path / name, TAGGED[name]) == (SENTENCES, {})


def test_a_label_and_a_text_on_each_line_is_not_taken_for_conll(tmp_path):
    found, _ = examples(tmp_path / "a.txt", "pos a fine film\nneg dull\n\npos good fun\nneg not any good at all\n")
    assert [label for _, label in found] == ["pos", "neg", "pos", "neg"]


def test_a_table_of_single_words_with_an_empty_row_is_conll_only_if_the_user_says_so(tmp_path):
    rows = "\tlabel\nfine\tpos\ndull\tneg\n\nfun\tpos\nbad\tneg\n"
    expected = [("fine", "pos"), ("dull", "neg"), ("fun", "pos"), ("bad", "neg")]
    assert examples(tmp_path / "a.tsv", f"text{rows}")[0] == expected
    with pytest.raises(UsageError, match="as tsv or as conll; choose one with --file_format"):
        examples(tmp_path / "a.tsv", f"word{rows}")
    assert examples(tmp_path / "a.tsv", file_format="tsv")[0] == expected
    assert len(examples(tmp_path / "a.tsv", file_format="conll")[0]) == 2


@pytest.mark.parametrize("content", ["My title\n\n" + conll("{1}\t{2}"), conll('"{1}"\t"{2}"')])
def test_conll_under_a_title_or_in_quotes_is_refused_rather_than_misread(tmp_path, content):
    with pytest.raises(UsageError, match="--"):
        examples(tmp_path / "a.tsv", content)


def test_class_labels_keep_their_names_and_a_row_without_one_is_counted(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["yes", "no"]))
    datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]}, features).to_parquet(tmp_path / "a.parquet")
    expected = [("a", "no"), ("c", "yes")], {"without a label": 1}
    assert examples(tmp_path / "a.parquet") == examples(tmp_path / "a.csv", "text,label\na,no\nb,\nc,yes") == expected
    assert examples(tmp_path / "b.csv", "text,label\na,-1\nb,1")[0] == [("a", "-1"), ("b", "1")]


def test_quotes_that_open_in_one_cell_and_close_in_the_next_lose_no_row(tmp_path):
    content = 'text\tmore\tlabel\none\ttwo\ta\n"three\tfour"\tb\n'
    with pytest.raises(UsageError, match="line 3.*--quoting none"):
        examples(tmp_path / "a.tsv", content)
    assert examples(tmp_path / "a.tsv", quoting="none")[0] == [("one", "a"), ('"three', "b")]


def test_one_label_in_two_normal_forms_is_one_class(tmp_path):
    content = "text,label\n" + "".join(f"a b,{unicodedata.normalize(form, 'café')}\n" for form in ("NFC", "NFD"))
    assert len({label for _, label in examples(tmp_path / "a.csv", content)[0]}) == 1


def test_finetune_refuses_ids_as_text_names_its_columns_and_counts_words_without_a_token(cli, model_dir):
    for header, first in (("id", "a{}"), ("nr", "{}")):
        Path("a.csv").write_text(f"{header},label\n" + "".join(f"{first.format(i)},{i % 2}\n" for i in range(9)))
        assert "--text_column" in cli.error("finetune", model_dir, "--train_file", "a.csv")
    Path("a.conll").write_text("w5\tA\n\u00a0\tB\nw6\tB\n\nw7\tA\n", encoding="utf-8")
    result = cli.json("finetune", model_dir, "--train_file", "a.conll", "--max_steps", 1)
    assert (
        result["skipped"] == {"words without any token": 1} and "'tokens' as the text, 'labels' as the label" in cli.err
    )
