"""From a checkpoint to a model in use."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_close, assert_same_gradients, labelled_texts, make_batch, modern_twins, small_model, twins
from huggingface_hub import ModelCard
from sentence_transformers import CrossEncoder, SentenceTransformer

import hf_pcgmlm as pcg

TEXTS = ["w5 w10 w11", "", "w7 w12"]


@pytest.fixture(
    params=["bert", "modernbert", pytest.param("distilbert/distilbert-base-uncased", marks=pytest.mark.hub)]
)
def encoder(request, model_dir, tok, tmp_path):
    if request.param == "modernbert":
        modern_twins()[0].float().save_pretrained(tmp_path / "modern")
        tok.save_pretrained(tmp_path / "modern")
    return {"bert": model_dir, "modernbert": tmp_path / "modern"}.get(request.param, request.param)


def predicted(cli, *arguments):
    return list(map(json.loads, cli.text("predict", *arguments).splitlines()))


@pytest.mark.slow
def test_the_learning_rate_that_is_printed_is_the_one_in_use(cli, tok):
    small_model(hidden_size=768, num_hidden_layers=2).save_pretrained("start")
    tok.save_pretrained("start")
    Path("a.csv").write_text("text,label\nw5,a\nw6,b\n")
    for file, flags, rate in (("a.csv", [], 1.6e-4), ("a.csv", ["--learning_rate=0.5"], 0.5)):
        cli.text("finetune", "start", "--train_file", file, "--max_steps", 1, "--overwrite_output_dir", *flags)
        assert f" {rate:g}\n" in cli.err
        assert torch.load("finetuned/checkpoint-1/scheduler.pt")["base_lrs"][0] == rate


@pytest.mark.slow
def test_every_encoder_fine_tunes_evaluates_and_predicts_with_the_same_commands(cli, encoder):
    for name, rows in {"a.csv": labelled_texts()[:24], "b.csv": labelled_texts()[24:40]}.items():
        Path(name).write_text("text,label\n" + "".join(f"{text},c{k}\n" for k, text in rows))
    flags = ["--validation_file", "b.csv", "--test_file", "b.csv", "--max_steps", 1, "--save_strategy", "no"]
    trained, scored = (
        cli.json("finetune", encoder, "--train_file", "a.csv", *flags),
        cli.json("eval", "finetuned", "b.csv"),
    )
    assert trained["eval_macro_f1"] == trained["test_macro_f1"] == scored["eval_macro_f1"]
    assert trained["by_label"] == scored["by_label"] and "| precision |" in Path("finetuned/README.md").read_text()
    Path("new.txt").write_text("\n".join(TEXTS))
    first, last = transformers.pipeline("text-classification", "finetuned")(TEXTS[::2])
    answers = zip(TEXTS, [first, {"label": None, "score": None}, last], strict=True)
    expected = [pytest.approx({"text": text, **each}, abs=1e-5) for text, each in answers]
    assert predicted(cli, "finetuned", "new.txt") == expected
    assert "not a classifier" in cli.error("predict", encoder, "new.txt")


@pytest.mark.slow
def test_a_tagger_reports_entities_first_and_finds_them_all_in_a_text_longer_than_its_sequences(cli, corpus):
    tags = {"w7": "B-x", "w8": "I-x", "w9": "B-y"}
    lines = corpus.read_text().splitlines()
    Path("a.conll").write_text("\n".join("".join(f"{w} {tags.get(w, 'O')}\n" for w in line.split()) for line in lines))
    cli.text("train", "--train_file", corpus, "--max_steps", 1, "--max_seq_length", 16, "--model_type", "bert")
    out = cli.text("finetune", "ckpt", "--train_file", "a.conll", "--max_steps", 60, "--do_eval")
    assert out.split()[:3] == ["entity", "precision", "1.00"]
    assert cli.json("eval", "finetuned", "a.conll")["eval_entity_f1"] == 1
    Path("long.txt").write_text("  " + "w5 w7  w8 w6 w9 " * 200 + "\n\n")
    long, empty = predicted(cli, "finetuned", "long.txt")
    places = [
        (label, start + 16 * i, end + 16 * i) for i in range(200) for label, start, end in (("x", 5, 11), ("y", 15, 17))
    ]
    assert [(e["label"], e["start"], e["end"]) for e in long["entities"]] == places and empty["entities"] == []


@pytest.mark.hub
def test_a_public_taggers_entities_are_the_pipelines(cli):
    name, text = "dslim/bert-base-NER", "Wolfgang Schäuble flew from New York to Oberammergau for Lufthansa. "
    expected = transformers.pipeline("ner", name, aggregation_strategy="first")(text)
    Path("a.txt").write_text(f"{text}\n{text * 30}", encoding="utf-8")
    short, long = (answer["entities"] for answer in pcg.predict(name, "a.txt"))
    assert [(e["label"], e["start"], e["end"], e["score"]) for e in short] == [
        (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in expected
    ]
    places = {(e["start"] + i * len(text), e["end"] + i * len(text)) for e in short for i in range(30)}
    assert len(places) == 120 and places <= {(e["start"], e["end"]) for e in long}


@pytest.mark.parametrize("name", ["QuestionAnswering", "MultipleChoice"])
def test_the_remaining_heads_equal_transformers_and_open_our_checkpoints(model_dir, name):
    (ours, upstream), batch = twins(f"BertFor{name}"), make_batch()
    del batch["labels"]
    if name == "MultipleChoice":
        batch = {**{key: value.view(2, 2, -1) for key, value in batch.items()}, "labels": torch.tensor([1, 0])}
    else:
        batch |= {"start_positions": torch.tensor([1, 0, 2, 99]), "end_positions": torch.tensor([3, 0, 2, 99])}
    found, expected = ours(**batch), upstream(**batch)
    assert_close(found.to_tuple(), expected.to_tuple())
    (found.loss + expected.loss).backward()
    assert_same_gradients(ours, upstream)
    assert type(getattr(transformers, f"AutoModelFor{name}").from_pretrained(model_dir)) is type(ours)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_sentence_transformers_opens_what_we_train_and_ranks_with_what_we_fine_tune(cli, quick, kind):
    cli.text(*quick, "--model_type", kind)
    tok, model = transformers.AutoTokenizer.from_pretrained("ckpt"), transformers.AutoModel.from_pretrained("ckpt")
    expected = model(**tok(["w5 w6"], return_tensors="pt")).last_hidden_state.mean(1)
    assert_close(SentenceTransformer("ckpt").encode(["w5 w6"], convert_to_tensor=True), expected.detach(), 1e-5)
    Path("a.csv").write_text("q,a,label\n" + "".join(f"w9,{text},{int(k == 1)}\n" for k, text in labelled_texts()))
    pairs = ["--train_file", "a.csv", "--text_column", "q", "--text_pair_column", "a", "--max_steps", 40]
    cli.text("finetune", "ckpt", *pairs, "--problem_type", "regression")
    assert CrossEncoder("finetuned").rank("w9", [f"w{i} w11 w12 w13 w14 w15" for i in (5, 6, 7)])[0]["corpus_id"] == 1
    assert CrossEncoder("ckpt", num_labels=1).predict([("w5", "w6")]).shape == (1,)


def test_pairs_with_one_example_for_each_label_are_sent_to_the_example(cli, model_dir):
    Path("a.csv").write_text("query,answer\n" + "".join(f"w5 w{i},w6 w{i}\n" for i in range(5, 60)))
    assert "examples/embedder.py" in cli.error(
        "finetune", model_dir, "--train_file", "a.csv", "--label_column", "answer"
    )


def test_minimal_pairs_are_scored_by_group_and_a_tie_is_no_win(cli, model_dir):
    scores = cli.json("score", model_dir, "w5 w6", "w6 w5")["scores"]
    worse, better = (item["text"] for item in sorted(scores, key=lambda item: item["score"]))
    pairs = [(better, worse, "a"), (worse, better, "a"), (better, better.upper(), "b"), (better, worse, "c")]
    rows = (dict(zip(("sentence_good", "sentence_bad", "linguistics_term"), pair, strict=True)) for pair in pairs)
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = cli.json("score", model_dir, "pairs.jsonl", "--pairs")
    assert found["accuracy"] == 0.5 and [group["accuracy"] for group in found["groups"].values()] == [0.5, 0, 1]
    assert " 50.0% of      4  all" in cli.text("score", model_dir, "pairs.jsonl", "--pairs")


def test_a_card_keeps_the_public_base_through_a_chain_and_holds_no_absolute_path(cli, corpus, model_dir, tmp_path):
    (model_dir / "README.md").write_text("---\nbase_model: someone/public\n---\n")
    (tmp_path / "a.txt").write_text("".join(f"{k} {text}\n" for k, text in labelled_texts()))
    flags = ["--max_steps", 2, "--license", "mit", "--language", "en", "de"]
    cli.text(
        "train", "--model_name_or_path", model_dir, "--train_file", corpus, "--output_dir", tmp_path / "one", *flags
    )
    cli.text("finetune", tmp_path / "one", "--train_file", tmp_path / "a.txt", *flags)
    cli.text("export", "finetuned", "stock")
    for folder in ("one", "finetuned", "stock"):
        card = ModelCard.load(f"{folder}/README.md")
        assert (card.data.base_model, card.data.license, card.data.language) == ("someone/public", "mit", ["en", "de"])
        assert all(
            fact in card.text for fact in ("ignores letter case", "sequence length", "training time", "tokens seen")
        )
        assert str(tmp_path.parent) not in card.content
    assert "| tokens seen | 512 |" in card.text and " before, " in Path("one/README.md").read_text()
    assert "as a `BertForSequenceClassification`" in card.text and "pcg-bert" not in card.text


def test_the_header_of_minimal_pairs_may_be_in_any_letter_case(cli, model_dir):
    Path("pairs.csv").write_text("Sentence_Good,SENTENCE_BAD,Group\nw5 w6,w6 w5,order\n")
    assert cli.json("score", model_dir, "pairs.csv", "--pairs")["groups"]["order"]["pairs"] == 1
