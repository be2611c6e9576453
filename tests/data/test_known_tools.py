"""A file with a known tool's signature is read as that tool means it, or refused by name."""

import datetime
import json
import random
from pathlib import Path

import openpyxl
import pytest
from test_labelled import read

from hf_pcgmlm import UsageError

TEXTS = [f"Anna went to Oslo on day {i}" for i in range(20)]
CLASSES = ["billing", "login"] * 10
SPANS = [{"label": "PER", "start": 0, "end": 4}]


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def labels(name, content=None, **options):
    return [example.label for example in read(Path(name), content, **options)[0]]


def table(header, *columns):
    return "".join(",".join(map(str, row)) + "\n" for row in [header.split(","), *zip(*columns, strict=True)])


REFUSED = {
    "a.tsv": ("#FORMAT=WebAnno TSV 3.3\n\n#Text=Anna left\n1-1\t0-4\tAnna\tPER\n1-2\t5-9\tleft\t_\n", "WebAnno"),
    "a.arff": ("% note\n@RELATION r\n\n@ATTRIBUTE text string\n@DATA\n'a b',x\n", "ARFF"),
    "squad.json": (
        json.dumps({"data": [{"title": "A b", "paragraphs": [{"context": "a", "qas": []}]}]}),
        "question answering",
    ),
    "squad.jsonl": (
        lines({"context": x, "question": "Who?", "answers": {"answer_start": [0]}} for x in TEXTS),
        "question answering",
    ),
    "paths.csv": (table("text,label", [f"/data/upload/{i} copy.txt" for i in range(20)], CLASSES), "holds file paths"),
    "list.jsonl": (lines({"text": x, "label": [0.8, 0.2]} for x in TEXTS), "line 1: .* names no class"),
    "cell.jsonl": (
        lines({"text": x, "label": {"name": "a"}} for x in TEXTS),
        "line 1: expected a label, found {'name'",
    ),
    "second.csv": (table("text,label,reviewed", TEXTS, CLASSES, CLASSES[::-1]), "'label' or 'reviewed'"),
    "numbers.csv": (table("text,label,new_label", TEXTS, [0, 1] * 10, [1] * 20), "'label' or 'new_label'"),
    "tasks.csv": (table("text,label,sentiment", TEXTS, CLASSES, ["+", "+", "-", "-"] * 5), "'label' or 'sentiment'"),
    "flags.csv": (
        table("text,class,target,a,b", TEXTS, CLASSES, "xy" * 10, "01" * 10, "10" * 10),
        "'class' or 'target'",
    ),
    "both.jsonl": (lines({"text": x, "label": "a", "entities": SPANS} for x in TEXTS), "'label' or 'entities'"),
    "prodigy.jsonl": (
        lines(
            {"text": x, "label": k, "answer": "reject", "_task_hash": 1} for x, k in zip(TEXTS, CLASSES, strict=True)
        ),
        "Prodigy's binary answers are about both",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_general_reader_would_misread_is_refused_by_name(name):
    content, message = REFUSED[name]
    with pytest.raises(UsageError, match=message) as caught:
        labels(name, content)
    assert "--text_column" not in str(caught.value)


def test_the_same_classes_under_another_name_are_no_rival():
    assert labels("a.csv", table("text,label,category,copy", TEXTS, CLASSES, "BL" * 10, CLASSES)) == CLASSES


@pytest.mark.parametrize("form", ["flat", "nested"])
def test_argilla_gives_its_submitted_responses_and_not_its_suggestions(form):
    def record(text, answers):
        if form == "nested":
            responses = [{"value": value, "status": status} for status, value in answers.items()]
            return {
                "_server_id": "1",
                "fields": {"text": text},
                "responses": {"topic": responses},
                "suggestions": {"topic": {"value": "guess"}},
            }
        flat = {"topic.responses": list(answers.values()), "topic.responses.status": list(answers)}
        return {"_server_id": "1", "status": "completed", "text": text, "topic.suggestion": "guess", **flat}

    rows = [record(text, {"submitted": name, "discarded": "junk"}) for text, name in zip(TEXTS, CLASSES, strict=True)]
    assert labels("a.jsonl", lines([record("Nobody has seen this", {}), *rows])) == CLASSES


def test_prodigys_rejections_of_one_label_are_the_other_class_and_its_choices_are_labels():
    answers = ["accept", "reject", "reject", "ignore"] * 5
    rows = [{"text": x, "label": "SPAM", "answer": k, "_task_hash": 1} for x, k in zip(TEXTS, answers, strict=True)]
    assert labels("a.jsonl", lines(rows).replace("SPAM", "Spam ", 1) + "\n") == ["SPAM", "NOT_SPAM", "NOT_SPAM"] * 5
    common = {"answer": "accept", "_task_hash": 1, "options": [{"id": name} for name in CLASSES[:2]]}
    rows = [{"text": text, "accept": [name], **common} for text, name in zip(TEXTS, CLASSES, strict=True)]
    assert labels("b.jsonl", lines(rows)) == CLASSES


def test_a_span_may_be_a_pair_of_offsets_and_a_comment_may_hold_a_tab():
    rows = [{"text": "昨年山田は来た", "entities": [{"name": "山田", "span": [2, 4], "type": "人名"}]}]
    assert labels("a.json", json.dumps(rows)) == [["O", "O", "B-人名", "I-人名", "O", "O", "O"]]
    assert labels("a.conll", "## 0\tAda left\nAda\tB-PER\nleft\tO\n\n" * 3) == [["B-PER", "O"]] * 3


def test_a_workbook_gives_what_its_csv_gives():
    book = openpyxl.Workbook()
    rows = [
        ["Tickets"],
        [],
        ["text", "label"],
        ['a "b",\nc d', 1],
        ["NA", 2.0],
        [7, True],
        ["e f", None],
        ["g h", 0.1 + 0.2],
    ]
    for row in [*rows, [datetime.date(2024, 2, 1), "x"]]:
        book.active.append(row)
    book.active.merge_cells("B6:B7")
    book.create_sheet("empty")
    book.save("a.xlsx")
    found = [(each.text, each.label) for each in read(Path("a.xlsx"))[0]]
    assert found == [
        ('a "b",\nc d', "1"),
        ("NA", "2"),
        ("7", "TRUE"),
        ("e f", "TRUE"),
        ("g h", "0.3"),
        ("2024-02-01", "x"),
    ]
    book["empty"].append(["text", "label"])
    book["empty"].append(["other text", "y"])
    book.save("a.xlsx")
    with pytest.raises(UsageError, match=r"several sheets; choose one of \['Sheet', 'empty'\] with --sheet"):
        labels("a.xlsx")
    assert labels("a.xlsx", sheet="empty") == ["y"]
    with pytest.raises(UsageError, match="b.ods cannot be read as a spreadsheet"):
        labels("b.ods", "text,label\n")


PRICES = [round(random.Random(i).uniform(5, 900), 2) for i in range(20)]
ROWS = list(zip(TEXTS, PRICES, strict=True))


def total(rows, name="合計"):
    return name, f"{sum(price for _, price in rows):.2f}"


@pytest.mark.parametrize(
    "rows",
    [
        [*ROWS, total(ROWS)],
        [total(ROWS), *ROWS],
        [*ROWS, total(ROWS), total(ROWS * 2)],
        [*ROWS, total(ROWS, "The sum of all these rows"), ("Mittel", f"{sum(PRICES) / 20:.2f}")],
        [*ROWS[:8], total(ROWS[:8]), *ROWS[8:], total(ROWS[8:]), total(ROWS)],
    ],
)
def test_rows_that_sum_up_others_are_left_out_in_any_language(rows):
    assert labels("a.csv", table("text,label", *zip(*rows, strict=True))) == list(map(str, PRICES))


def test_ratings_and_class_ids_are_not_taken_for_sums():
    for seed in range(200):
        rng = random.Random(seed)
        values = [str(rng.randrange(rng.choice([2, 6, 77]))) for _ in range(30)]
        assert labels("a.csv", table("text,label", [f"word {i}" for i in range(30)], values)) == values
