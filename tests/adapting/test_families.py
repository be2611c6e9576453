"""Every command on every encoder family, against plain transformers."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from families import FAMILIES, NAMES, PLACES, SENTENCES, proteins, save_family
from helpers import assert_close
from safetensors.torch import load_file
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from hf_pcgmlm import PCGMLMCollator, speed_up

pytestmark = pytest.mark.filterwarnings("ignore:.*tokens are special")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def source(family, tmp_path_factory):
    return save_family(family, tmp_path_factory.mktemp(family))


@pytest.fixture
def documents(family, cli):
    lines = proteins(12) if family == "esm" else SENTENCES
    Path("text.txt").write_text("\n".join(lines))
    return lines


def plain(folder, model_class=AutoModelForMaskedLM):
    """The model and the tokenizer as transformers loads them, with no weight left out."""
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert type(model).__module__.startswith("transformers.") and not report["missing_keys"]
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(folder)


def adapt(source, *flags):
    data = ["--train_file", "text.txt", "--validation_split_percentage", 0, "--line_by_line"]
    return ["train", "--model_name_or_path", source, *data, "--max_steps", 1, "--save_as", "stock", *flags]


def masked_batch(tokenizer, documents, epoch, **options):
    """The batch that the commands make of these documents: the default seed, and a document's number as its key."""
    collator = PCGMLMCollator(tokenizer, seed=42, **options)
    collator.set_epoch(epoch)
    return collator([{"input_ids": ids, "mask_key": i} for i, ids in enumerate(tokenizer(documents)["input_ids"])])


@pytest.mark.slow
def test_train_takes_the_step_that_transformers_takes(cli, source, documents):
    sgd = ["--optim", "sgd", "--learning_rate", 0.5, "--warmup_steps", 0, "--max_grad_norm", 0, "--weight_decay", 0]
    result = cli.json(*adapt(source, *sgd, "--per_device_train_batch_size", len(documents)))
    model, tokenizer = plain(source)
    loss = model.requires_grad_()(**masked_batch(tokenizer, documents, 0, mlm_probability=0.3)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert result["train_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_close(plain("ckpt")[0].state_dict(), model.state_dict(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--add_tokens", "--tokenizer_name"])
def test_a_new_token_starts_from_its_pieces_and_old_logits_stay(cli, family, source, documents, way):
    word, text = ("MKV", "AMKVG") if family == "esm" else ("thrombo", "we met thrombo two")
    old_model, old = plain(source)
    Path("words.txt").write_text(word)
    longer = AutoTokenizer.from_pretrained(source)
    longer.add_tokens([word])
    longer.save_pretrained("longer")
    cli.text(*adapt(source, way, "words.txt" if way == "--add_tokens" else "longer", "--learning_rate", 0))
    model, tokenizer = plain("ckpt")
    pieces, ids = old(f" {word}", add_special_tokens=False)["input_ids"], tokenizer(text)["input_ids"]
    assert len(tokenizer) == len(old) + 1 and ids.count(len(old)) == 1
    if way == "--add_tokens":
        assert [i for new in ids for i in (pieces if new == len(old) else [new])] == old(text)["input_ids"]
    embeddings = model.get_input_embeddings().weight
    assert_close(embeddings[-1], embeddings[pieces].mean(0), 1e-7)
    batch = old(documents, padding=True, return_tensors="pt")
    expected = old_model(**batch).logits
    assert_close(model(**batch).logits, torch.cat([expected, expected[..., pieces].mean(-1, keepdim=True)], -1), 1e-5)


def test_eval_gives_the_loss_of_transformers(cli, source, documents):
    model, tokenizer = plain(source)
    expected = model(**masked_batch(tokenizer, documents, 2**64 - 1)).loss.item()
    assert cli.json("eval", source, "text.txt", "--line_by_line")["eval_loss"] == pytest.approx(expected, abs=1e-5)


def test_fill_gives_the_probabilities_of_transformers(cli, family, source):
    model, tokenizer = plain(source)
    text = "MKV[MASK]AG" if family == "esm" else "Anna moved [MASK] Oslo!"
    batch = tokenizer(text.replace("[MASK]", tokenizer.mask_token), return_tensors="pt")
    best = model(**batch).logits[batch["input_ids"] == tokenizer.mask_token_id][0].softmax(-1).topk(5)
    (found,) = cli.json("fill", source, text)["masks"]
    assert [candidate["id"] for candidate in found] == best.indices.tolist()
    assert [candidate["probability"] for candidate in found] == pytest.approx(best.values.tolist(), abs=1e-6)


def test_score_equals_masking_each_token_in_turn(cli, source, documents):
    model, tokenizer = plain(source)
    expected = []
    for ids in map(torch.tensor, tokenizer(documents[:2])["input_ids"]):
        places = torch.arange(1, len(ids) - 1)
        copies = ids.masked_fill(places[:, None] == torch.arange(len(ids)), tokenizer.mask_token_id)
        log_probabilities = model(copies, attention_mask=torch.ones_like(copies)).logits.log_softmax(-1)
        expected.append(log_probabilities[places - 1, places, ids[places]].sum().item())
    found = cli.json("score", source, *documents[:2])["scores"]
    assert [each["score"] for each in found] == pytest.approx(expected, abs=1e-4)


def test_export_opens_in_transformers_with_the_same_weights_and_ids(cli, source, documents):
    model, tokenizer = plain(source)
    assert cli.json("export", source, "copy")["architecture"] == type(model).__name__
    assert_close(load_file("copy/model.safetensors"), load_file(source / "model.safetensors"), 0)
    assert plain("copy")[1](documents) == tokenizer(documents)


def predictions(cli, file):
    return [json.loads(line) for line in cli.text("predict", "finetuned", file).splitlines()]


@pytest.mark.slow
def test_a_classifier_trains_and_predicts_what_transformers_predicts(cli, source, documents):
    labels = ["ab"[i % 2] for i in range(len(documents))]
    lines = (json.dumps({"text": text, "label": label}) for text, label in zip(documents, labels, strict=True))
    Path("labels.jsonl").write_text("\n".join(lines))
    cli.text("finetune", source, "--train_file", "labels.jsonl", "--max_steps", 3, "--save_as", "stock")
    model, tokenizer = plain("finetuned", AutoModelForSequenceClassification)
    assert not model.get_input_embeddings().weight.equal(plain(source)[0].get_input_embeddings().weight)
    scores, best = model(**tokenizer(documents, padding=True, return_tensors="pt")).logits.softmax(-1).max(-1)
    found, expected = predictions(cli, "text.txt"), [model.config.id2label[i] for i in best.tolist()]
    assert [answer["label"] for answer in found] == expected
    assert [answer["score"] for answer in found] == pytest.approx(scores.tolist(), abs=1e-5)
    accuracy = sum(map(str.__eq__, expected, labels)) / len(labels)
    assert cli.json("eval", "finetuned", "labels.jsonl")["eval_accuracy"] == pytest.approx(accuracy)


def tagged(family):
    """Ordinary text, with its words and their tags."""
    kinds = dict.fromkeys(NAMES, "B-PER") | dict.fromkeys(PLACES, "B-LOC") | {"W": "B-SITE"}
    texts = [f"{protein}W{protein[::-1]}" for protein in proteins(12)] if family == "esm" else SENTENCES
    for text in texts:
        words = list(text) if family == "esm" else re.findall(r"\w+|\S", text)
        yield text, words, [kinds.get(word, "O") for word in words]


@pytest.mark.slow
def test_a_tagger_finds_in_ordinary_text_the_entities_that_eval_counts(cli, family, source):
    sentences = list(tagged(family))
    Path("tags.jsonl").write_text("\n".join(json.dumps({"tokens": w, "ner_tags": t}) for _, w, t in sentences))
    Path("text.txt").write_text("\n".join(text for text, _, _ in sentences))
    flags = ["--train_file", "tags.jsonl", "--validation_split_percentage", 0, "--save_as", "stock"]
    cli.text("finetune", source, *flags, "--max_steps", 40, "--learning_rate", 0.01)
    expected = [[(t[2:], w) for w, t in zip(words, tags, strict=True) if t != "O"] for _, words, tags in sentences]

    model, tokenizer = plain("finetuned", AutoModelForTokenClassification)
    for _, words, tags in sentences[:3]:  # a word follows a space, and its first piece carries its tag
        pieces = [tokenizer(f" {word}", add_special_tokens=False)["input_ids"] for word in words]
        first, *_, last = tokenizer("")["input_ids"]
        best = model(torch.tensor([[first, *sum(pieces, []), last]])).logits[0].argmax(-1).tolist()
        assert [model.config.id2label[best[1 + sum(map(len, pieces[:i]))]] for i in range(len(words))] == tags

    counted = cli.json("eval", "finetuned", "tags.jsonl")
    assert counted["eval_entity_f1"] == 1
    assert sum(row["support"] for row in counted["by_label"].values()) == sum(map(len, expected))
    found = [answer["entities"] for answer in predictions(cli, "text.txt")]
    assert [[(each["label"], each["text"]) for each in entities] for entities in found] == expected
    for (text, _, _), entities in zip(sentences, found, strict=True):
        assert all(text[each["start"] : each["end"]] == each["text"] for each in entities)


def test_a_tagger_finds_entities_in_text_without_spaces(cli):
    texts = [pattern.format(city) for pattern in ("我住在{}", "{}很大", "我在{}住") for city in ("北京", "上海")]
    tags = {"北": "B-LOC", "上": "B-LOC", "京": "I-LOC", "海": "I-LOC"}
    lines = (json.dumps({"tokens": list(text), "ner_tags": [tags.get(c, "O") for c in text]}) for text in texts)
    Path("tags.jsonl").write_text("\n".join(lines))
    Path("text.txt").write_text("\n".join(texts), encoding="utf-8")
    flags = ["--train_file", "tags.jsonl", "--validation_split_percentage", 0, "--learning_rate", 0.01]
    cli.text("finetune", save_family("xlm-roberta", "source"), *flags, "--max_steps", 40)
    found = [[each["text"] for each in answer["entities"]] for answer in predictions(cli, "text.txt")]
    assert found == [["北京"], ["上海"]] * 3


def test_the_first_five_families_have_the_fast_path_as_the_manual_says(family, source):
    with nullcontext() if list(FAMILIES).index(family) < 5 else pytest.raises(TypeError, match="speed_up"):
        model = speed_up(plain(source)[0]).train()
        assert model(input_ids=torch.tensor([[2, 7, 3]]), labels=torch.tensor([[-100, 7, -100]])).logits is None
