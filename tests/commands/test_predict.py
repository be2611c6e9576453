"""One answer for each record, and a tagger's words as they were in training."""

import csv
import datetime
import json
import re
import subprocess
import threading
import unicodedata
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from annotations import entity_files
from families import save_family
from helpers import labelled_texts, make_tokenizer, scramble, small_model, started
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_pcgmlm as pcg
from hf_pcgmlm.cli.main import main
from hf_pcgmlm.commands import predict as predict_records
from hf_pcgmlm.readers import lines

TAGS = ["O", "B-x", "I-x", "B-y"]


def saved(folder, kind, names):
    scramble(small_model(kind, id2label=dict(enumerate(names)))).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("classifier"), pcg.PCGBertForSequenceClassification, ["a", "b"])


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    """Nearly every word starts an entity."""
    return saved(tmp_path_factory.mktemp("tagger"), pcg.PCGBertForTokenClassification, TAGS[1:])


@pytest.fixture
def seen(monkeypatch):
    """The input ids of each batch that reaches a tagger or a classifier."""
    batches, open_predictor = [], predict_records.open_predictor

    def watched(source, **options):
        predictor = open_predictor(source, **options)
        backend = predictor.model.backend
        predictor.model = replace(
            predictor.model, backend=lambda batch: batches.append(batch.padded(0)["input_ids"]) or backend(batch)
        )
        return predictor

    monkeypatch.setattr(predict_records, "open_predictor", watched)
    return batches


def write_texts(path, texts, with_ids):
    table = pd.DataFrame({"id": range(len(texts))} if with_ids else {}).assign(text=texts)
    if path.suffix == ".txt":
        path.write_bytes("".join(f"{text}\n" for text in texts).encode())
    elif path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([table.columns, *table.itertuples(index=False)])


PIECES = ["w5", "w6 w7", "text", "id", "e\u0301", "\u0301", "é", "北京", "🎉", "NA", "1", "[SEP]", ">", "#", "{", "\\"]
PIECES += [" ", "  ", "\u00a0", ",", ";", "|", "\t", '"', "'", "\n", "\r\n", "\r", "\u2028"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", [".txt", ".csv", ".tsv", ".jsonl", ".parquet"])
@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), min_size=1, max_size=8), st.booleans())
def test_any_texts_get_one_answer_each_and_offsets_that_give_back_the_entity(tagger, ending, texts, with_ids):
    texts = [text.replace("\r", " ").replace("\n", " ") for text in texts] if ending == ".txt" else texts
    write_texts(path := tagger.parent / f"any{ending}", texts, with_ids)
    answers = pcg.predict(tagger, path)
    assert [answer["text"] for answer in answers] == texts
    for text, answer in zip(texts, answers, strict=True):
        assert answer["entities"] or "w5" not in text
        for entity in answer["entities"]:
            assert text[entity["start"] : entity["end"]] == entity["text"] == entity["text"].strip()
            assert not any(map(unicodedata.combining, text[entity["end"] : entity["end"] + 1]))


def test_short_lines_are_conll_only_for_a_tagger_that_knows_their_tags(cli, classifier, tagger):
    Path("a.txt").write_text("great movie\nbad acting\n\nloved it\nnever again\n")
    assert len(pcg.predict(classifier, "a.txt")) == len(pcg.predict(tagger, "a.txt")) == 5
    Path("b.txt").write_text("w5 B-x\nw6.w7 I-x\n\nw7 B-y\nw8 B-x\n")
    assert [answer["text"] for answer in pcg.predict(tagger, "b.txt")] == ["w5 w6.w7", "w7 w8"]


def test_a_record_keeps_its_fields_and_an_empty_line_of_a_table_is_no_record(cli, classifier):
    Path("a.csv").write_text("id,text,label\n7,w5,old\n\nid,text,label\n,,\n")
    first, header, empty = cli.json("predict", classifier, "a.csv")["predictions"]
    assert list(first.items())[:3] == [("id", "7"), ("text", "w5"), ("input_label", "old")] and first["label"] in "ab"
    assert header["text"] == "text" and empty["label"] is None
    pd.DataFrame({"day": [datetime.date(2020, 1, 2)], "text": ["w5"], "raw": [b"x"]}).to_parquet("a.parquet")
    assert json.loads(cli.text("predict", classifier, "a.parquet")).items() >= {"day": "2020-01-02", "raw": "x"}.items()
    Path("none.txt").touch()
    assert cli.json("predict", classifier, "none.txt") == {"predictions": []}


@pytest.mark.parametrize("header", ["id", "ticket_id", "reference"])
def test_a_column_of_ids_is_never_classified(cli, classifier, header):
    Path("a.csv").write_text(f"{header},stars\n" + "".join(f"ticket-2024-000{i},{i}\n" for i in range(5)))
    assert "--text_column" in cli.error("predict", classifier, "a.csv")


def test_predict_and_eval_take_the_columns_that_the_model_was_trained_on(cli, model_dir, seen):
    rows = "".join(f"w{20 + k} w30,w{5 + k} w9,w40 w41,c{k}\n" for k, _ in labelled_texts()[:6])
    Path("a.csv").write_text("text,question,reply,kind\n" + rows)
    columns = ["--text_column", "question", "--text_pair_column", "reply", "--label_column", "kind"]
    cli.text("finetune", model_dir, "--train_file", "a.csv", *columns, "--max_steps", 1)
    assert len(pcg.predict("finetuned", "a.csv")) == cli.json("eval", "finetuned", "a.csv")["documents"] == 6
    assert seen[0][0].tolist() == [2, 5, 9, 3, 40, 41, 3]
    Path("b.txt").write_text("w5\n")
    assert "--text_pair_column" in cli.error("predict", "finetuned", "b.txt")


def test_a_tagger_takes_batches_of_the_given_size_and_answers_before_it_has_read_everything(cli, tagger, seen):
    Path("a.txt").write_text("w5 w6\nw7\n" * 3000)
    first = next(predict_records.stream_predictions(tagger, "a.txt", batch_size=500))
    assert first["text"] == "w5 w6" and max(len(batch) for batch in seen) == 500 and len(seen) < 6


def test_a_long_line_can_be_truncated_and_one_over_the_size_limit_is_refused(cli, classifier, monkeypatch):
    Path("a.txt").write_text("w5\n" + "w6 " * 100_000 + "\nw6 " + "w6 " * 99)
    _, long, short = pcg.predict(classifier, "a.txt", truncate=True)
    assert long["score"] == pytest.approx(short["score"])
    monkeypatch.setattr(lines, "MAX_DOCUMENT_CHARS", 1000)
    assert "a.txt, line 2: a document of over 1,000 characters" in cli.error("predict", classifier, "a.txt")


@pytest.mark.parametrize(
    ("family", "words", "text"),
    [
        ("xlm-roberta", ["Anna", "moved", "to", "Oslo", "!"], "Anna moved to Oslo!"),
        ("xlm-roberta", ["我", "在", "北", "京"], "我在北京"),
        ("roberta", ["Anna", "moved"], "Anna moved"),
        ("modernbert", ["Anna", "moved", "."], "Anna  moved."),
        ("esm", ["M", "K", "V"], "MKV"),
    ],
)
def test_a_tagger_sees_the_tokens_that_it_would_see_in_training(cli, seen, family, words, text):
    ours = {"id2label": {0: "A", 1: "Z"}, "pcgmlm_window": 64}
    model = save_family(family, "model", transformers.AutoModelForTokenClassification, **ours)
    Path("a.txt").write_text(text, encoding="utf-8")
    (answer,) = pcg.predict(model, "a.txt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    expected = [i for word in words for i in tokenizer(f" {word}", add_special_tokens=False)["input_ids"]]
    assert seen[0][0, 1:-1].tolist() == expected and [each["text"] for each in answer["entities"]] == words


SENTENCES = [
    (["w5", "w7", "w8", "w8", "w6", "w9"], [("x", 1, 4), ("y", 5, 6)]),
    (["w9", "w6", "w7", "w8"], [("y", 0, 1), ("x", 2, 4)]),
    (["w6", "w5"], []),
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["doccano.jsonl", "BMES.conll"])
def test_a_tagger_scores_alike_on_each_format_and_trains_again_on_its_own_output(cli, model_dir, name):
    for file, content in entity_files(SENTENCES).items():
        Path(file).write_text(content)
    flags = ["--validation_split_percentage", 0, "--max_steps", 30, "--learning_rate", 0.01, "--save_strategy", "no"]
    trained = cli.json("finetune", model_dir, "--train_file", name, *flags)
    assert trained["label_counts"] == {"x": 2, "y": 2}
    for file in entity_files(SENTENCES):
        found = pcg.evaluate_classifier("finetuned", file)
        assert found["eval_entity_f1"] == 1 and [row["support"] for row in found["by_label"].values()] == [2, 2], file
    Path("new.txt").write_text("\n".join(" ".join(words) for words, _ in SENTENCES))
    Path("answers.jsonl").write_text(cli.text("predict", "finetuned", "new.txt"))
    again, given = (
        cli.json("finetune", model_dir, "--train_file", file, "--dry_run", "--output_dir", "other")
        for file in ("answers.jsonl", "BIO.conll")
    )
    assert again["fingerprint"] == given["fingerprint"]
    Path("both.jsonl").write_text(cli.text("predict", "finetuned", "doccano.jsonl"))
    assert "--label_column" in cli.error("eval", "finetuned", "both.jsonl")


@pytest.mark.parametrize("problem", ["single_label_classification", "multi_label_classification", "regression"])
def test_a_classifier_agrees_with_its_own_output(cli, tok, problem):
    names = ["value"] if problem == "regression" else ["a", "b", "c"]
    torch.manual_seed(0)
    model = small_model(pcg.PCGBertForSequenceClassification, id2label=dict(enumerate(names)), problem_type=problem)
    scramble(model).classifier.bias.data[0] += 1
    model.save_pretrained("model")
    tok.save_pretrained("model")
    Path("a.txt").write_text("\n".join(text for _, text in labelled_texts()[:9]))
    Path("answers.jsonl").write_text(cli.text("predict", "model", "a.txt"))
    report = pcg.evaluate_classifier("model", "answers.jsonl")
    assert report["documents"] == 9
    assert report["eval_pearson" if problem == "regression" else "eval_accuracy"] == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_standard_input_is_answered_line_by_line(classifier):
    expected = pcg.predict(classifier, ["w5 w6", "w7"])
    with started("-m", "hf_pcgmlm", "predict", classifier, "-", stdin=subprocess.PIPE) as process:
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        for wanted in expected:  # the next line is written only once this one is answered
            print(wanted["text"], file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline()) == pytest.approx(wanted)
        process.stdin.close()
        assert process.wait() == 0 and process.stdout.read() == ""
        watchdog.cancel()


@pytest.mark.parametrize(
    ("piped", "fields"),
    [
        (b"\xef\xbb\xbfw5\r\n\r\nw6", [{"text": "w5"}, {"text": ""}, {"text": "w6"}]),
        (b'{"id": 1, "text": "w5"}\n\n{"id": 2, "text": "w6"}\n', [{"id": 1, "text": "w5"}, {"id": 2, "text": "w6"}]),
        (b"", []),
    ],
)
def test_standard_input_takes_text_or_json_lines(cli, classifier, monkeypatch, piped, fields):
    Path("piped").write_bytes(piped)
    with open("piped") as file:
        monkeypatch.setattr("sys.stdin", file)
        found = [json.loads(line) for line in cli.text("predict", classifier, "-").splitlines()]
    assert [{key: each[key] for key in each.keys() - {"label", "score"}} for each in found] == fields


def test_the_help_of_predict_has_no_class_names_and_no_flags_for_labels(capsys):
    with suppress(SystemExit):
        main(["predict", "--help"])
    text = capsys.readouterr().out
    assert "--text_column" in text and not re.search(r"\wOptions|--\w*label", text)
