"""Writers of entity annotations, as each tool exports them. A sentence is its words and its (type, first, last + 1)."""

import json

import numpy as np
import pandas as pd

SCHEMES = ("BIO", "IOB1", "BIOES", "BILOU", "BMES")


def scheme_tags(chunks, length, scheme="BIO"):
    tags = ["O"] * length
    for kind, start, end in chunks:
        for at in range(start, end):
            if scheme == "IOB1":
                mark = "B" if at == start and (kind, start) in [(k, e) for k, _, e in chunks] else "I"
            elif scheme == "BIO":
                mark = "B" if at == start else "I"
            elif end - start == 1:
                mark = "U" if scheme == "BILOU" else "S"
            elif at == end - 1:
                mark = "L" if scheme == "BILOU" else "E"
            else:
                mark = "B" if at == start else "M" if scheme == "BMES" else "I"
            tags[at] = f"{mark}-{kind}"
    return tags


def _with_spans(sentences):
    for words, chunks in sentences:
        starts = [len(" ".join([*words[:i], ""])) for i in range(len(words) + 1)]
        yield " ".join(words), [(starts[first], starts[last] - 1, kind) for kind, first, last in chunks]


def _lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _objects(spans, start="start", end="end"):
    return [{start: a, end: b, "label": kind} for a, b, kind in spans]


def _studio(text, spans):
    return [{"start": a, "end": b, "text": text[a:b], "labels": [kind]} for a, b, kind in spans]


def _studio_task(text, spans):
    result = [{"value": v, "from_name": "ner", "to_name": "text", "type": "labels"} for v in _studio(text, spans)]
    return {"id": 1, "data": {"text": text}, "annotations": [{"result": result, "was_cancelled": False}]}


def _table(rows, **options):
    return pd.DataFrame(rows).to_csv(lineterminator="\n", **{"index": False, **options})


def _conll(sentences, comment="", separator="\t"):
    blocks = ("".join(f"{word}{separator}{tag}\n" for word, tag in zip(*each, strict=True)) for each in sentences)
    return "\n".join(comment + block for block in blocks)


def _pubtator(number, text, spans):
    """The first word is the title, and a relation follows the entities."""
    title, _, abstract = text.partition(" ")
    rows = "".join(f"{number}\t{a}\t{b}\t{text[a:b]}\t{kind}\tD001\n" for a, b, kind in spans)
    return f"{number}|t|{title}\n{number}|a|{abstract}\n{rows}{number}\tCID\tD001\tD002\n"


def write_brat(folder, sentences):
    folder.mkdir()
    (folder / "annotation.conf").write_text("[entities]\n")
    for number, (text, spans) in enumerate(_with_spans(sentences)):
        rows = "".join(f"T{i}\t{kind} {a} {b}\t{text[a:b]}\n" for i, (a, b, kind) in enumerate(spans, 1))
        (folder / f"{number:04}.txt").write_text(f"{text}\n")
        (folder / f"{number:04}.ann").write_text(rows + "#1\tAnnotatorNotes T1\ta note\n" * bool(spans))


def class_files(examples):
    """The same (text, label) pairs in each format, by file name."""
    rows = [{"text": text, "label": label} for text, label in examples]
    choices = ([{"from_name": "label", "type": "choices", "value": {"choices": [label]}}] for _, label in examples)
    tasks = [{"data": {"text": r["text"]}, "annotations": [{"result": c}]} for r, c in zip(rows, choices, strict=True)]
    return {
        "commas.csv": _table(rows),
        "semicolons.csv": _table(rows, sep=";", index=True),
        "tabs.tsv": _table(rows, sep="\t"),
        "excel.txt": _table(rows, sep="\t", columns=["label", "text"]),
        "lines.jsonl": _lines(rows),
        "array.json": json.dumps(rows, indent=1),
        "label-studio.json": json.dumps(tasks, indent=1),
        "space.txt": "".join(f"{label} {text}\n" for text, label in examples),
        "tab.txt": "".join(f"{label}\t{text}\n" for text, label in examples),
        "fasttext.train": "".join(f"__label__{label} {text}\n" for text, label in examples),
    }


def entity_files(sentences):
    """The same sentences in each format, by file name."""
    texts = list(_with_spans(sentences))
    lists = [{"tokens": words, "ner_tags": scheme_tags(chunks, len(words))} for words, chunks in sentences]
    words = [(n, i, *pair) for n, row in enumerate(lists, 1) for i, pair in enumerate(zip(*row.values(), strict=True))]
    tokens = [{"id": 0, "start": 0, "end": 1}]
    files = {
        "doccano.jsonl": _lines({"id": 1, "text": text, "label": spans, "Comments": []} for text, spans in texts),
        "doccano-relations.jsonl": _lines(
            {"text": text, "entities": _objects(spans, "start_offset", "end_offset"), "relations": []}
            for text, spans in texts
        ),
        "prodigy.jsonl": _lines(
            {"text": text, "_task_hash": 1, "tokens": tokens, "answer": "accept"}
            | ({"spans": _objects(spans)} if spans else {})
            for text, spans in texts
        ),
        "spacy-docs.jsonl": _lines({"text": text, "ents": _objects(spans), "tokens": tokens} for text, spans in texts),
        "spacy-pairs.jsonl": _lines([text, {"entities": spans}] for text, spans in texts),
        "spacy-pairs.json": json.dumps([[text, {"entities": spans}] for text, spans in texts]),
        "label-studio.json": json.dumps([_studio_task(*each) for each in texts], indent=1),
        "label-studio-min.json": json.dumps(
            [{"text": text, "annotation_id": 1} | ({"label": _studio(text, s)} if s else {}) for text, s in texts]
        ),
        "label-studio.csv": _table(
            {"annotation_id": 1, "annotator": 1, "label": json.dumps(_studio(text, s)) if s else "", "text": text}
            for text, s in texts
        ),
        "spans-by-pandas.csv": _table({"text": text, "entities": spans} for text, spans in texts),
        "lists.jsonl": _lines(lists),
        "lists.csv": _table(lists, index=True),
        "arrays.csv": _table({name: np.array(items) for name, items in row.items()} for row in lists),
        "spaced.tsv": _table(
            ({"text": " ".join(r["tokens"]), "tags": " ".join(r["ner_tags"])} for r in lists), sep="\t"
        ),
        "words.csv": _table({"sentence_id": n, "words": word, "labels": tag} for n, _, word, tag in words),
        "words-and-empty-rows.tsv": "token\tlabel\n" + "\n".join(_table(row, sep="\t", header=False) for row in lists),
        "words-first-id-only.csv": _table(
            {"Sentence #": "" if i else f"Sentence: {n}", "Word": word, "POS": "X", "Tag": tag}
            for n, i, word, tag in words
        ),
    }
    files["spans.pubtator"] = "\n".join(_pubtator(number, *each) for number, each in enumerate(texts))
    suffixed = ([f"{tag[2:]}-{tag[0]}" if tag != "O" else tag for tag in row["ner_tags"]] for row in lists)
    files["suffix.conll"] = _conll(zip((row["tokens"] for row in lists), suffixed, strict=True), "## a comment\n", " ")
    for scheme in SCHEMES:
        files[f"{scheme}.conll"] = _conll((w, scheme_tags(chunks, len(w), scheme)) for w, chunks in sentences)
    return files
