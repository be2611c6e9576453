import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import MODERN, labelled_texts, small_model
from huggingface_hub import ModelCard

from hf_pcgmlm import PCGBertForSequenceClassification

LEARN = ["--learning_rate", 0.005, "--max_steps", 80, "--validation_split_percentage", 5]


@pytest.fixture
def base(tmp_path, tok):
    small_model(initializer_range=0.06).save_pretrained(tmp_path / "base")
    tok.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


NAMES = ["NA", "neg", "pos"]
FILES = {
    "a.csv": "Sentence;Label\n" + "".join(f"{text};{NAMES[k]}\n" for k, text in labelled_texts()),
    "a.jsonl": "".join(json.dumps({"text": text, "label": NAMES[k]}) + "\n" for k, text in labelled_texts()),
    "a.txt": "".join(f"{NAMES[k]} {text}\n" for k, text in labelled_texts()),
}


@pytest.mark.parametrize("name", FILES)
def test_a_sequence_classifier_learns_and_keeps_its_label_names(cli, base, name):
    Path(name).write_text(FILES[name])
    result = cli.json("finetune", base, "--train_file", name, *LEARN)
    assert result["labels"] == NAMES and result["eval_accuracy"] == 1 and result["documents"] == 300
    assert result["label_counts"] == dict.fromkeys(NAMES, 100) and result["learning_warnings"] == []
    assert transformers.pipeline("text-classification", "finetuned")("w7 w10 w11 w12 w13 w14")[0]["label"] == "pos"
    assert ModelCard.load("finetuned/README.md").data.pipeline_tag == "text-classification"


@pytest.mark.parametrize(
    ("labels", "problem", "metric"),
    [([0.5, 1.5, 2.0], "regression", "pearson"), ([["a"], ["a", "b"], []], "multi_label_classification", "micro_f1")],
)
def test_regression_and_several_labels_are_told_from_the_data(cli, base, labels, problem, metric):
    Path("a.jsonl").write_text(
        "".join(json.dumps({"text": text, "label": labels[k]}) + "\n" for k, text in labelled_texts())
    )
    result = cli.json("finetune", base, "--train_file", "a.jsonl", *LEARN)
    assert result["problem_type"] == problem and result[f"eval_{metric}"] > 0.95


@pytest.mark.parametrize("form", ["conllu", "conll", "jsonl"])
def test_a_tagger_learns_and_long_sentences_continue_in_another_sequence(cli, base, form):
    blocks = []
    for _, text in labelled_texts():
        words = [word + "x95" * (word == "w10") for word in text.split()]
        pairs = [(word, "ODD" if word[-1] in "13579" else "EVEN") for word in words]
        universal = [
            "# text = x",
            "1-2\tjoined" + "\t_" * 8,
            *(f"{i}\t{w}\t_\t{t}" + "\t_" * 6 for i, (w, t) in enumerate(pairs, 1)),
        ]
        blocks.append(
            {
                "conllu": "\n".join(universal) + "\n",
                "conll": "".join(f"{word} x {tag}\n" for word, tag in pairs),
                "jsonl": json.dumps({"tokens": words, "ner_tags": [tag for _, tag in pairs]}),
            }[form]
        )
    Path(f"a.{form}").write_text("\n".join(blocks))
    result = cli.json("finetune", base, "--train_file", f"a.{form}", "--max_seq_length", 6, *LEARN)
    rows = result["train_rows"] + result["validation_rows"]
    assert result["labels"] == ["EVEN", "ODD"] and result["eval_accuracy"] > 0.97
    assert result["tokens"] - 2 * rows == sum(len(text.split()) + text.count("w10") for _, text in labelled_texts())


@pytest.mark.parametrize(("stored", "kept"), [(["LABEL_0"], True), (NAMES[::-1], True), (["a", "b", "c"], False)])
def test_a_trained_head_is_kept_only_where_it_fits_the_labels(cli, tok, stored, kept):
    before = small_model(PCGBertForSequenceClassification, id2label=dict(enumerate(stored)))
    before.save_pretrained("trained")
    tok.save_pretrained("trained")
    labels = NAMES if len(stored) > 1 else [0.5, 1.5, 2.5]
    for name, rows in [("a.csv", labelled_texts()[:200]), ("b.csv", labelled_texts()[200:])]:
        Path(name).write_text("text,label\n" + "".join(f"{text},{labels[k]}\n" for k, text in rows))
    files = ["--train_file", "a.csv", "--validation_file", "b.csv"]
    cli.text("finetune", "trained", *files, "--max_steps", 1, "--learning_rate", 0)
    after = PCGBertForSequenceClassification.from_pretrained("finetuned")
    similarity = torch.cosine_similarity(after.classifier.weight.flatten(), before.classifier.weight.flatten(), 0)
    assert (similarity > 0.9999) == kept  # a regression's head is scaled to the labels
    assert ModelCard.load("finetuned/README.md").data.eval_results[0].dataset_name == "b.csv"
    assert "unknown share    0.00%" in cli.err


def test_a_long_text_is_cut_only_when_asked(cli, base):
    Path("a.csv").write_text(FILES["a.csv"] + "w9 " * 70 + ";pos\nw8;\n")
    assert cli.json("finetune", base, "--train_file", "a.csv", "--dry_run")["skipped"] == {"without a label": 1}
    result = cli.json("finetune", base, "--train_file", "a.csv", "--truncate", "--max_steps", 1)
    assert result["skipped"] == {"ends of long texts": 1, "without a label": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,stars\nw5,1\n", "--label_column"),
        ("a.csv", "text,label\nw5,a\nw6,a\n", "only the labels"),
        ("a.csv", "text,label\nw5,0.5\nw6,1.5\nw7,n/a\n", "line 4"),
        ("a.jsonl", '{"tokens": ["w5", "w6"], "tags": ["A"]}', "line 1: 2 words"),
        ("a.conll", "w5 A\nw6\n", "line 2"),
    ],
)
def test_bad_labels_are_named(cli, base, name, content, cause):
    Path(name).write_text(content)
    assert cause in cli.error("finetune", base, "--train_file", name)


@pytest.mark.slow
def test_a_dry_run_says_what_was_understood_and_the_card_quotes_no_example(cli, base):
    Path("a.csv").write_text("Review,Tags\nw5 \x1b[2Jsecret,a|b\nw6,a\nw7,b\nw8,b\n")
    out = cli.text("finetune", base, "--train_file", "a.csv", "--dry_run")
    shown = ["multi_label_classification", "'Review' as the text, 'Tags' as the label", "b: 3, a: 2"]
    shown.append("'w5 \\x1b[2Jsecret' -> ['a', 'b'] (a.csv, line 2)")
    assert all(fact in out for fact in shown) and not Path("finetuned").exists()
    cli.text("finetune", base, "--train_file", "a.csv", "--max_steps", 1)
    assert all(fact in cli.err for fact in shown) and "secret" not in Path("finetuned/README.md").read_text()


@pytest.mark.parametrize("held_out", [0, 10])
def test_a_model_that_learnt_nothing_says_so(cli, base, held_out):
    Path("a.csv").write_text(FILES["a.csv"])
    flags = ["--train_file", "a.csv", "--validation_split_percentage", held_out, "--linear_probe", "false"]
    assert "another --learning_rate" in cli.text("finetune", base, *flags, "--max_steps", 1, "--learning_rate", 0)
    assert "try another --learning_rate" in Path("finetuned/README.md").read_text().replace("&#95;", "_")
    assert "another --learning_rate" in cli.text("eval", "finetuned", "a.csv")


@pytest.mark.parametrize(
    ("labels", "names", "skipped"),
    [
        (["+", "0", "-"], ["0", "+", "-"], 0),
        (["a", "b", "-"], ["-", "a", "b"], 0),
        (["0.5", "1.5", "-"], ["value"], 3),
        (["entailment", "neutral", "contradiction", "-"], ["contradiction", "entailment", "neutral"], 3),
    ],
)
def test_a_dash_is_a_class_unless_it_cannot_be_one(cli, base, labels, names, skipped):
    Path("a.csv").write_text("text,label\n" + "".join(f"w{5 + i},{label}\n" for i, label in enumerate(labels * 3)))
    result = cli.json("finetune", base, "--train_file", "a.csv", "--dry_run")
    assert result["labels"] == names and result["documents"] == 3 * len(labels) - skipped
    assert result["skipped"] == ({"without a label": skipped} if skipped else {})


@pytest.mark.parametrize("architecture", ["bert", "modernbert", "distilbert"])
def test_dropout_trains_as_a_config_with_that_dropout_does(cli, tok, architecture):
    fields = {
        "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "modernbert": ("embedding_dropout", "mlp_dropout", "attention_dropout"),
        "distilbert": ("dropout", "attention_dropout"),
    }[architecture]
    shape = {**MODERN, "hidden_dim": 24} if architecture == "distilbert" else MODERN
    for folder, dropout in (("without", 0.0), ("with", 0.3)):
        transformers.set_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **shape, **dict.fromkeys(fields, dropout))
        transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
        tok.save_pretrained(folder)
    Path("a.csv").write_text(FILES["a.csv"])

    def loss(model, *flags):
        run = ["--train_file", "a.csv", "--max_steps", 2, "--overwrite_output_dir"]
        return cli.json("finetune", model, *run, *flags)["train_loss"]

    assert loss("without", "--dropout", 0) != loss("without") == loss("with", "--dropout", 0.1)
    assert loss("without") != loss("with") == loss("without", "--dropout", 0.3)
    assert "--dropout 0.3" in Path("finetuned/README.md").read_text()


def test_a_dropout_that_cannot_take_effect_is_refused(cli, base, tok):
    Path("a.csv").write_text(FILES["a.csv"])
    assert "below 1" in cli.error("finetune", base, "--train_file", "a.csv", "--dropout", 1)
    config = transformers.GPT2Config(vocab_size=len(tok), n_embd=8, n_layer=1, n_head=1, pad_token_id=0)
    transformers.GPT2Model(config).save_pretrained("other")
    tok.save_pretrained("other")
    assert "dropout cannot be set" in cli.error("finetune", "other", "--train_file", "a.csv", "--dropout", 0.1)


def test_test_examples_are_counted_only_where_there_are_some(cli, base):
    Path("a.csv").write_text(FILES["a.csv"])
    flags = ["--train_file", "a.csv", "--dry_run"]
    assert "test examples" not in cli.text("finetune", base, *flags)
    Path("b.csv").write_text("text,label\nw5,pos\n")
    assert "test examples" in cli.text("finetune", base, *flags, "--test_file", "b.csv")
    assert "also in the test data" in cli.error("finetune", base, *flags, "--test_file", "a.csv")
    cli.text("finetune", base, "--train_file", "a.csv", "--test_file", "b.csv", "--max_steps", 1, "--output_dir", "out")
    assert "| test set | b.csv |" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("model_type", "precision"), [("roberta", "bfloat16 on float32 weights"), ("deberta", "float32")]
)
def test_a_cpu_with_bfloat16_uses_it_for_every_family_that_runs_in_it(cli, tok, monkeypatch, model_type, precision):
    config = transformers.AutoConfig.for_model(model_type, **MODERN | {"hidden_size": 128, "num_hidden_layers": 1})
    transformers.AutoModel.from_config(config).save_pretrained("source")
    tok.save_pretrained("source")
    Path("a.jsonl").write_text(FILES["a.jsonl"])
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    assert cli.json("finetune", "source", "--train_file", "a.jsonl", "--max_steps", 1)["plan"]["precision"] == precision
