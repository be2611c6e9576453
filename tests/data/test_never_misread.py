"""A labelled file is read rightly or refused, and never as something else."""

import json
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest
import transformers
from annotations import class_files, entity_files
from helpers import SMALL, make_tokenizer, scramble, shared_data
from test_labelled import read

import hf_pcgmlm as pcg
from hf_pcgmlm.errors import UsageError
from pcgmlm_runtime.tags import entities

RNG = random.Random(0)
VERBS, PLACES = ["left", "visited", "wrote about"], ["Oslo", "New York", "Lima"]


def sentence(number):
    before, place = f"Anna Berg {RNG.choice(VERBS)}".split(), RNG.choice(PLACES).split()
    return [*before, *place, "on", "day", str(number)], [("PER", 0, 2), ("LOC", len(before), len(before + place))]


SENTENCES = [sentence(number) for number in range(30)]
OPINIONS = ["fine", "dull, long", "all right"]
CLASSES = [(f"the film {i} was {RNG.choice(OPINIONS)}", RNG.choice(["pos", "neg"])) for i in range(40)]
FILES = {f"tags-{name}": (content, SENTENCES) for name, content in entity_files(SENTENCES).items()}
FILES |= {name: (content, CLASSES) for name, content in class_files(CLASSES).items()}
ENDINGS = ("", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".conll", ".pubtator", ".ann", ".fa", ".parquet")


def examples(path, content=None, **options):
    found = read(path, content, **options)[0]
    for example in found if isinstance(found[0].text, list) else ():
        if len(example.text) != len(example.label):  # which the task refuses
            raise UsageError(example.where)
    if isinstance(found[0].text, list):
        return [(each.text, list(entities(each.label))) for each in found]
    return [(each.text, each.label and each.labels[0].removeprefix("__label__")) for each in found]


@pytest.mark.parametrize("name", FILES)
def test_a_file_under_any_other_ending_gives_the_same_examples_or_a_refusal(tmp_path, name):
    content, expected = FILES[name]
    assert examples(tmp_path / name, content) == expected
    for ending in ENDINGS:
        with suppress(UsageError):
            assert examples(tmp_path / f"other{ending}", content) == expected, ending


def damaged(line, rng):
    """Return a line that has lost its form. One that keeps its form and says something else cannot be noticed."""
    return rng.choice([re.match(r"\W*[^\W_]*", line)[0][:-1] + "?", '"' + line.replace('"', "") + '" }{', "?!"])


@pytest.mark.parametrize("name", FILES)
def test_a_file_with_one_damaged_line_gives_the_same_examples_or_a_refusal(tmp_path, name):
    (content, expected), rng = FILES[name], random.Random(name)
    lines = content.splitlines()
    filled = [at for at, line in enumerate(lines) if line.strip()]
    for at in [filled[0], filled[-1], *rng.sample(filled, min(10, len(filled)))]:
        broken = "\n".join([*lines[:at], line := damaged(lines[at], rng), *lines[at + 1 :]])
        for path in (tmp_path / name, tmp_path / f"other{rng.choice(ENDINGS[:7])}"):
            with suppress(UsageError):
                assert examples(path, broken) == expected, (path.name, at, line)


@pytest.mark.slow
def test_sst2_gives_the_same_examples_in_each_format(tmp_path):
    expected = [(line[2:], line[0]) for line in shared_data("sst2-dev.txt").read_text().splitlines()]
    for name, content in class_files(expected).items():
        assert examples(tmp_path / name, content) == expected, name


def conll(row):
    tagged = [("Anna", "B", "PER"), ("Berg", "I", "PER"), *((word, "", "") for word in ("left", "for", "a"))]
    tagged.append(("Oslo", "B", "LOC"))
    return "\n".join(["".join(row(*each) + "\n" for each in tagged)] * 40)


BIO = conll(lambda word, mark, kind: f"{word}\t{mark and f'{mark}-{kind}' or 'O'}")
ANNA = [(["Anna", "Berg", "left", "for", "a", "Oslo"], [("PER", 0, 2), ("LOC", 5, 6)])] * 40
READ = {
    "bare.conll": conll(lambda word, mark, kind: f"{word} {kind or 'O'}"),
    "long.tsv": BIO,
    "conll.csv": BIO,
    "phrases.txt": BIO.replace("\tO", "\tV\tO\tO").replace("\tB-", "\tN\tB-NP\tB-").replace("\tI-", "\tN\tI-NP\tI-"),
    "case.conll": BIO.replace("B-LOC", "b-loc", 3),
    "remarks.conll": BIO.replace("left", "## checked twice\nleft"),
}


@pytest.mark.parametrize("name", READ)
def test_each_way_of_writing_tags_gives_the_entities(tmp_path, name):
    assert examples(tmp_path / name, READ[name]) == ANNA


@pytest.mark.parametrize("line", [" \tO", "  O"])
def test_a_space_may_be_a_word(tmp_path, line):
    content = BIO.replace("a\tO", line).replace("\t", line[1])
    assert examples(tmp_path / "a.conll", content) == [([w * (w != "a") for w in ANNA[0][0]], ANNA[0][1])] * 40


@pytest.mark.parametrize("separator", [",", "\t"])
def test_any_tags_may_be_a_cell_with_spaces(tmp_path, separator):
    found = read(tmp_path / "a.csv", f"words{separator}pos\nwe left it{separator}PRON VERB PRON\n")[0]
    assert (found[0].text, found[0].label) == (["we", "left", "it"], ["PRON", "VERB", "PRON"])


def test_quotation_marks_are_words_in_a_file_without_a_header(tmp_path):
    assert examples(tmp_path / "a.txt", BIO.replace("left", '""""'))[0][0][2] == '""""'


def test_a_long_document_keeps_each_line_that_equals_its_first(tmp_path):
    with pytest.raises(UsageError, match="--file_format"):
        read(tmp_path / "a.tsv", BIO.replace("\n\n", "\n"))
    assert len(examples(tmp_path / "a.tsv", file_format="conll")[0][1]) == 80


def test_brats_fragments_are_entities_and_its_offsets_count_line_ends(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"North\r\nand South America")
    content = "T1\tLOC 0 5;17 24\tNorth America\nR1\tOrigin Arg1:T1 Arg2:T1\n*\tEquiv T1 T1\n"
    assert examples(tmp_path / "a.ann", content) == examples(tmp_path)
    assert examples(tmp_path) == [(["North", "and", "South", "America"], [("LOC", 0, 1), ("LOC", 3, 4)])]
    with pytest.raises(UsageError, match="a.ann, line 4"):
        read(tmp_path / "a.ann", content + "T2 LOC 0 5 North\n")


TWO_TEXTS = "text,reply,label\n" + "".join(f"is film {i} good,the film {i} was fine,a\n" for i in range(12))
TOKEN_OFFSETS = json.dumps({"text": "Yesterday evening Anna left", "entities": [[2, 3, "PER"]]})
REFUSED = [
    ("a.conll", BIO[:-20] + BIO[-20:].replace("a\tO", "a\t0"), "line 278: the tag '0'", None),
    ("a.conll", BIO.replace("I-PER", "E-PER", 1), "line 2: the tag 'E-PER'", None),
    ("a.conll", BIO.replace("\tO", "\t0"), "line 3: the tag '0'", None),
    ("a.csv", BIO.replace("\n", "\tO\n").replace("\n\tO", "\n"), "columns 2 and 3.*--label_column", {"label": "2"}),
    ("a.jsonl", TOKEN_OFFSETS, "line 1: most spans miss", None),
    (
        "a.csv",
        TWO_TEXTS,
        "--text_pair_column reply",
        {"text_column": "text"},
    ),
    ("a.csv", "text,label\none two,AA\nthree four,Aa\n", "line 3: 'Aa' may be 'AA'; pass --merge_labels", None),
    ("a.csv", "text,label\none two,a\nthree four\n", "line 3: the row has no cell for 'label'", None),
    ("a.csv", "text,a,b\n" + "x y,1,0\n" * 200 + "z y,2,0\n", "line 202: expected 0, 1 or a probability", None),
    ("a.csv", "text,a,b,c\nx y,1,0,0\ny z,n/a,1,0\nz x,0,0,1\n", "line 3: expected 0, 1 or a probability", None),
    ("a.txt", "Some prose here.\nOther lines too.\n", "line 1.*--file_format", {"file_format": "text"}),
    ("a.csv", "a fine film,pos\nso dull,neg\ngood fun,pos\n", "--header_line 0", None),
    ("a.csv", f"text,label\n{'long ' * 1_000_000},a\n", "line 2: a cell of over 4,194,304 characters", None),
]


@pytest.mark.parametrize(("name", "content", "cause", "settled_by"), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_refusal_names_the_line_or_the_flag_that_settles_it(tmp_path, name, content, cause, settled_by):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / name, content)
    assert not settled_by or read(tmp_path / name, **settled_by)[0]


def dry_run(cli, model, content, *flags, name="a.csv"):
    Path(name).write_text(content)
    return cli.json("finetune", model, "--train_file", name, "--dry_run", *flags)


def test_spellings_of_one_label_are_merged_and_counted(cli, model_dir):
    labels = ["very good", "Very  Good", "very good", "1", "1.0", "", "AA", "Aa"]
    content = "text,label\n" + "".join(f"w{i},{label}\n" for i, label in enumerate(labels))
    found = dry_run(cli, model_dir, content, "--merge_labels")
    assert found["label_counts"] == {"very good": 3, "1": 2, "AA": 2} and found["skipped"] == {"without a label": 1}
    assert "1 labels '1.0' are read as '1' (first at a.csv, line 6)" in found["warnings"]
    assert len(dry_run(cli, model_dir, content, "--merge_labels", "false")["labels"]) == 6


@pytest.mark.parametrize("flags", [[], ["--label_column", "rude", "--label_column", "spam"]])
def test_columns_of_flags_are_several_labels(cli, model_dir, flags):
    found = dry_run(cli, model_dir, "id,text,rude,spam\n0,w5,0,1\n1,w6,1,1\n1,w7,0,0\n0,w8,,\n", *flags)
    assert (found["problem_type"], found["file_format"]) == ("multi_label_classification", "csv")
    assert found["label_counts"] == {"spam": 2, "rude": 1} and found["skipped"] == {"without a label": 1}


def test_lists_of_at_most_one_label_need_the_task_named(cli, model_dir):
    content = "".join(json.dumps({"text": f"w{i}", "label": x}) + "\n" for i, x in enumerate([[], ["a"], ["b"]]))
    found = dry_run(cli, model_dir, content, "--problem_type", "single_label_classification", name="a.jsonl")
    assert found["label_counts"] == {"a": 1, "b": 1} and found["skipped"] == {"without a label": 1}
    assert "--problem_type single_label" in cli.error("finetune", model_dir, "--train_file", "a.jsonl")


@pytest.fixture
def public(cli):
    config = transformers.BertConfig(**SMALL, id2label={0: "NEGATIVE", 1: "POSITIVE"})
    scramble(transformers.BertForSequenceClassification(config)).save_pretrained("public")
    make_tokenizer().save_pretrained("public")
    return transformers.pipeline("text-classification", "public")


def test_eval_matches_a_public_models_labels_in_any_case_or_by_id(public):
    texts = [f"w{i} w{i + 1}" for i in range(5, 45)]
    answers = [each["label"] for each in public(texts)]
    for spelling in (str.lower, lambda label: int(label == "POSITIVE")):
        rows = [{"text": text, "label": spelling(label)} for text, label in zip(texts, answers, strict=True)]
        assert pcg.evaluate_classifier("public", rows)["eval_accuracy"] == 1
    with pytest.raises(UsageError, match=r"\['NEGATIVE', 'POSITIVE'\]"):
        pcg.evaluate_classifier("public", [{"text": "w5", "label": "good"}])


def test_predict_takes_one_record_a_pair_and_a_text_file_with_tabs(cli, public):
    record = {"text": "w5 w6", "text_pair": "w7"}
    Path("a.txt").write_text("text\ttext_pair\nw5 w6\tw7\n", encoding="utf-16")
    assert pcg.predict("public", record) == pcg.predict("public", "a.txt") == [pytest.approx(record | public(record))]
    found = dry_run(cli, "public", "text,text_pair,label\nw5,w6,a\nw5,w7,b\n")
    assert found["columns"] == {"text": "text", "pair": "text_pair", "label": "label"}


@pytest.mark.parametrize("content", ["a fine film\na dull film\nthe third one\n", "id,label\n1,negative\n2,positive\n"])
def test_predict_refuses_a_table_without_a_header_or_without_text(cli, public, content):
    Path("a.csv").write_text(content)
    assert re.search("--header_line 0|--text_column", cli.error("predict", "public", "a.csv"))
