"""Labelled data as annotation tools and spreadsheets export it."""

import csv
import io
import json

import pytest
from annotations import SCHEMES, entity_files, write_brat
from helpers import shared_data
from seqeval.metrics.sequence_labeling import get_entities

from hf_pcgmlm.errors import UsageError
from hf_pcgmlm.options.base import ReadOptions
from hf_pcgmlm.readers.documents import ReadCounts
from hf_pcgmlm.readers.labelled.examples import Example, read_examples
from hf_pcgmlm.readers.labelled.labels import normalize_labels
from hf_pcgmlm.readers.labelled.layout import Hints
from hf_pcgmlm.readers.labelled.tags import learn_splitter
from hf_pcgmlm.readers.sources import file_parts
from hf_pcgmlm.tasks import find_task
from pcgmlm_runtime.tags import entities
from pcgmlm_runtime.words import WordSplitter

SENTENCES = [
    (["Nothing", "here", ";", '"', "NA", "'", "."], []),
    (["Zoë", "joined", "Blue", "River", "Bank", ",", "Oslo"], [("PER", 0, 1), ("ORG", 2, 5), ("LOC", 6, 7)]),
    (["Anna", "Felix", "Berg", "left", "in", "2020"], [("PER", 0, 1), ("PER", 1, 3)]),
]
FILES = entity_files(SENTENCES)
NO_HINTS = Hints()
TABLES = [name for name in FILES if name.endswith("sv") and "empty-rows" not in name]


def read(path, content=None, label=None, hints=NO_HINTS, **options):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    parts, counts = file_parts(path, ReadOptions(**options), labelled=True), ReadCounts()
    examples = read_examples(parts, (options.get("text_column"), None, [label] if label else []), counts, hints)
    normalize_labels([examples], hints, None, counts)
    return examples, counts


def sentences(path, content, **options):
    return [(example.text, list(entities(example.label))) for example in read(path, content, **options)[0]]


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_sentences_in_any_encoding_and_with_any_line_ends(tmp_path, name):
    clean = FILES[name]
    saved = [clean, clean.encode("utf-8-sig"), clean.encode("utf-16"), f"\n{clean}\n\n"]
    for content in (*saved, clean.replace("\n", "\r\n"), clean.replace("\n", "\r")):
        assert sentences(tmp_path / name, content) == SENTENCES
    assert sentences(tmp_path / name, clean.encode("cp1252"), encoding="cp1252") == SENTENCES


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_each_table_survives_a_spreadsheet(tmp_path, name, delimiter):
    header, *rows = csv.reader(io.StringIO(FILES[name]), delimiter="\t" if name.endswith("tsv") else ",")
    empty, title = [""] * len(header), ["Annotations, second round"]
    for table in (
        [[cell.upper() for cell in header], *rows],
        [title, [], header, *rows],
        [title + empty[1:], empty, header, *rows],
        [header, empty, *rows[:2], [], empty, *rows[2:], empty],
    ):
        csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(table)
        assert sentences(tmp_path / name, out.getvalue()) == SENTENCES


@pytest.mark.slow
def test_ncbi_disease_gives_the_same_examples_in_each_format_and_scheme(tmp_path):
    blocks = shared_data("ncbi-disease-dev.tsv").read_text().strip().split("\n\n")
    columns = [list(zip(*(line.split("\t") for line in block.splitlines()), strict=True)) for block in blocks]
    expected = [(list(words), [(k, a, b + 1) for k, a, b in get_entities(list(tags))]) for words, tags in columns]
    files = entity_files(expected)
    assert len(expected) == 923 and {f"{scheme}.conll" for scheme in SCHEMES} < files.keys()
    for name, content in files.items():
        assert sentences(tmp_path / name, content) == expected, name
    write_brat(tmp_path / "brat", expected)
    assert sentences(tmp_path / "brat", None) == expected


@pytest.mark.parametrize("name", ["doccano.jsonl", "prodigy.jsonl", "label-studio.json", "label-studio.csv"])
def test_the_first_entity_may_come_late(tmp_path, name):
    late = SENTENCES[:1] * 120 + SENTENCES
    assert sentences(tmp_path / name, entity_files(late)[name]) == late


def test_a_file_without_any_entity_suits_a_tagger(tmp_path):
    content = entity_files(SENTENCES[:1])["doccano.jsonl"]
    assert sentences(tmp_path / "a.jsonl", content, hints=Hints("token_classification")) == SENTENCES[:1]


def spans(tmp_path, text, *found):
    (example,), counts = read(tmp_path / "a.jsonl", json.dumps({"text": text, "label": found}))
    return [(kind, " ".join(example.text[first:last])) for kind, first, last in entities(example.label)], counts


def test_spans_that_overlap_or_cut_a_word_are_counted(tmp_path):
    given = [8, 12, "LOC"], [0, 12, "ORG"], [12, 18, "X"], [19, 22, "PER"], [12, 13, "Y"]
    found, counts = spans(tmp_path, "Bank of Oslo pays Annabel", *given)
    assert found == [("ORG", "Bank of Oslo"), ("X", "pays"), ("PER", "Annabel")]
    assert +counts.skipped == {"overlapping spans": 1, "spans without a word": 1}
    overlap, widened = counts.warnings()
    assert overlap.startswith("1 spans overlap") and "inside a word" in widened and widened.endswith("line 1)")


@pytest.mark.parametrize(
    ("text", "start", "is_noted"),
    [
        ("🎉🎉 hi Oslo now", 6, False),
        ("🎉🎉 hi Oslo now", 8, True),
        ("a\r\nb\r\nOslo now", 4, True),
        ("  Oslo", 2, False),
        ("  in Oslo now", 3, True),
        ("Zoe\u0308 Zoe\u0308 Oslo now", 8, True),
    ],
)
def test_offsets_are_read_as_python_or_as_a_browser_counts_them(tmp_path, text, start, is_noted):
    found, counts = spans(tmp_path, text, [start, start + 4, "LOC"])
    assert found == [("LOC", "Oslo")] and len(counts.warnings()) == is_noted


@pytest.mark.parametrize("offsets", [(3.0, 7.0), ("3", "7")])
def test_offsets_may_be_written_as_text_or_with_a_point(tmp_path, offsets):
    span = dict(zip(("start", "end", "label"), (*offsets, "LOC"), strict=True))
    assert spans(tmp_path, "in Oslo", span)[0] == [("LOC", "Oslo")]


def test_offsets_in_a_table_count_a_cells_leading_spaces_and_line_ends(tmp_path):
    content = 'id,text,label\r\n1,  in Oslo,"[[5, 9, ""L""]]"\r\n2,"a\r\nOslo b","[[3, 7, ""L""]]"\r\n'
    examples, counts = read(tmp_path / "a.csv", content)
    assert [example.label for example in examples] == [["O", "B-L"], ["O", "B-L", "O"]] and not counts.notes


def test_what_an_annotator_rejected_or_never_labelled_is_counted(tmp_path):
    span = {"start": 0, "end": 4, "label": "PER"}
    rows = [{"text": "Anna", "spans": [span], "answer": answer} for answer in ("reject", "accept", "ignore")]
    examples, counts = read(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert len(examples) == 1 and +counts.skipped == {"rejected or ignored by the annotator": 2}
    (task,) = json.loads(entity_files(SENTENCES[1:2])["label-studio.json"])
    lists = [[], [{"result": [], "was_cancelled": True}], [{"result": []}, *task["annotations"]]]
    examples, counts = read(tmp_path / "a.json", json.dumps([{**task, "annotations": each} for each in lists]))
    assert [(example.text, list(entities(example.label))) for example in examples] == SENTENCES[1:2]
    assert +counts.skipped == {"without a label": 2, "further annotations of a text": 1}


def test_a_task_that_was_skipped_in_label_studio_is_no_text_without_entities(tmp_path):
    rows = 'annotation_id,label,text,was_cancelled\n1,"[[0, 4, ""PER""]]",Anna,False\n2,,Felix,True\n,,Nora,\n'
    examples, counts = read(tmp_path / "a.csv", rows)
    assert len(examples) == 1 and +counts.skipped == {"without a label": 2}


def test_label_studios_choices_are_classes(tmp_path):
    results = ([{"from_name": "mood", "type": "choices", "value": {"choices": [name]}}] for name in "ab")
    tasks = [{"data": {"text": "some words"}, "annotations": [{"result": result}]} for result in results]
    assert [example.label for example in read(tmp_path / "a.json", json.dumps(tasks), "mood")[0]] == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "Anna", "label": [[0, 9, "PER"]]}', "line 1: the span from 0 to 9"),
        ("a.jsonl", '{"text": "a b", "ents": [{"start": 0, "end": 1, "label": "X", "text": "b"}]}', "covers 'a'"),
        ("a.jsonl", '{"text": "a", "label": [[0, 1, "X"]]}\n{"text": "a", "label": ["X"]}', "line 2: expected a span"),
        ("a.csv", "sentence_id,word,tag\n1,Anna,B-PER\n1,left,O\n1,us,\n", "line 4: the word 'us' has no tag"),
        ("a.csv", "tokens,tags\n" + "['a' 'b'],['O' 'B-X']\n" * 2 + "['a' b,['O' 'O']\n", "line 4: the list of words"),
        ("a.csv", "word,tag\n" + "Anna,B-PER\nleft,O\n" * 99, "sentence_id"),
        ("a.csv", "tokens,tags\n['a' ... 'b'],['O' ... 'O']\n", "line 2: NumPy"),
    ],
)
def test_entities_that_cannot_be_right_are_refused_with_their_line(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / name, content)


@pytest.mark.parametrize(
    ("content", "text", "label"),
    [
        ("doc_id,text,label\n1,fine,pos\n1,dull,neg\n", "fine", "pos"),
        ("sentence,word,label\nA fine film,fine,pos\nA fine film,film,neg\n", "A fine film", "pos"),
        ("text,tokens,labels\nA film,\"['A', 'film']\",['x']\n", "A film", ["x"]),
        ("text,labels\nA film,[0 1 1]\n", "A film", ["0", "1", "1"]),
        ("text,label\n123,[a]\n", "123", "[a]"),
    ],
)
def test_tables_of_texts_are_not_taken_for_tagged_words(tmp_path, content, text, label):
    example = read(tmp_path / "a.csv", content)[0][0]
    assert (example.text, example.label) == (text, label)


def test_fasttext_labels_may_be_several_and_stand_anywhere(tmp_path):
    content = "__label__a __label__b one two\n__label__a three\n\nfour __label__c\nno label\n"
    with pytest.raises(UsageError, match="line 5: .*--file_format"):
        read(tmp_path / "a.train", content)
    examples, counts = read(tmp_path / "a.train", content, file_format="fasttext")
    find_task(examples).prepare_examples(examples)
    assert [(e.text, e.label) for e in examples] == [("one two", ["a", "b"]), ("three", ["a"]), ("four", ["c"])]
    assert +counts.skipped == {"empty": 1, "without a label": 1}


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        (["billing", "app", "billing|app"], "multi"),
        (["a, b", "a", "b", "c; a"], "multi"),
        (["0", "1", "2", "12", "2,12", "0,1,2"], "multi"),
        (["0", "1", "2", "12", "2,12", "0,1"], None),
        (["1,7", "2,9", "3"], None),
        (["billing|app", "billing|staff"], None),
        (["0,5", "1", "1,5", "4,5", "5"], "regression"),
        (["3,8", "2,05", "5"], "regression"),
        (["3,8", "2,2", "-1,4"], "regression"),
        (["Arts, Culture", "Sport"], "single"),
        (["Yes", "Yes, often", "No"], "single"),
        (["Science, Physics", "Science, History", "Arts, History"], "single"),
    ],
    ids=str,
)
def test_joined_labels_are_told_from_numbers_and_names_or_the_flag_is_asked_for(cells, task):
    examples = [Example(f"line {number}", "a text", None, cell) for number, cell in enumerate(cells, 1)]
    if task:
        assert find_task(examples).name.startswith(task)
    else:
        with pytest.raises(UsageError, match=r"line \d: .*--problem_type multi_label_classification or"):
            find_task(examples)


@pytest.mark.parametrize(
    ("training", "text", "words"),
    [
        ("Oslo , well - known", "Oslo! x-ray 3.14 e\u0301te\u0301", "Oslo ! x - ray 3 . 14 e\u0301te\u0301"),
        ("well-known Anna 's 1,000 , yes", "x-ray, Bo's 2,500 - no,yes", "x-ray , Bo 's 2,500 - no , yes"),
        ("我 在 北 京 住 ok", "安娜在北京。", "安 娜 在 北 京 。"),
        ("我 在 北京 北京大学 住", "在北京住北京大学。", "在 北 京 住 北 京 大 学 。"),
        ("M K V", "MKWV", "M K W V"),
    ],
)
def test_a_text_is_split_as_the_training_data_was(training, text, words):
    splitter = WordSplitter(**json.loads(json.dumps(learn_splitter([training.split()]).settings())))
    assert [text[start:end] for start, end in splitter.split(text)] == words.split()
