"""Texts that are longer than a model reads at once."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from helpers import SMALL, assert_close, assert_same_gradients, make_batch, make_tokenizer, modern_twins, scramble
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from seqeval.metrics import f1_score
from test_finetune_defaults import Interrupt
from torch.utils._python_dispatch import TorchDispatchMode

import hf_pcgmlm as pcg
from hf_pcgmlm.data.chunks import chunks_of, in_chunks
from hf_pcgmlm.finetuning.data import key_passages
from hf_pcgmlm.tasks import task_named


@given(st.integers(0, 4), st.integers(1, 400), st.integers(0, 4), st.integers(1, 150))
def test_windows_fit_keep_their_frame_and_give_back_each_token_once(before, size, after, room):
    ids, length = list(range(before + size + after)), before + room + after
    windows = chunks_of(in_chunks({"input_ids": ids}, before, before + size, length))
    assert [i for window, kept in windows for i in window["input_ids"][kept]] == ids
    for window in (window["input_ids"] for window, _ in windows):
        assert len(window) == min(length, len(ids)) and window[:before] == ids[:before]
        assert window[len(window) - after :] == ids[len(ids) - after :]


@pytest.mark.parametrize("padding", ["none", "right", "left", "holes"])
def test_attention_in_blocks_gives_transformers_loss_and_gradients(padding, upstream_in_float64):
    ours, upstream = modern_twins(layer_types=["sliding_attention"] * 3)
    batch = make_batch((101, 37, 3, 64), padding)
    del batch["token_type_ids"]
    losses = [model.train()(**batch).loss for model in (ours, upstream)]
    for loss in losses:
        loss.backward()
    assert_close(*losses, 1e-6)
    assert_same_gradients(ours, upstream, 1e-6)


def test_no_tensor_of_windowed_attention_grows_with_the_square_of_the_length():
    model, largest = modern_twins(layer_types=["sliding_attention"] * 3)[0], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    batch = make_batch((2000, 1500))
    with Watch():
        model.train()(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss.backward()
    assert max(largest) < 2000**2 / 5


def stored(folder):
    return transformers.AutoConfig.from_pretrained(folder)


def test_a_new_model_declares_the_lengths_that_it_is_right_at(cli, quick):
    cli.text(*quick, "--output_dir", "modern")
    assert (stored("modern").max_position_embeddings, stored("modern").local_attention) == (8192, 16)
    model = transformers.ModernBertModel.from_pretrained("modern")
    ids = torch.randint(5, 50, (1, 3000))
    assert_close(model(ids).last_hidden_state[:, 2900:2950], model(ids[:, 2870:2980]).last_hidden_state[:, 30:80], 0.02)
    for kind in ("bert", "roberta"):
        cli.text(*quick, "--model_type", kind, "--output_dir", kind)
        assert transformers.AutoTokenizer.from_pretrained(kind).model_max_length == 16
    assert stored("bert").max_position_embeddings == 16
    assert "--context_length" in cli.error(*quick, "--model_name_or_path", "bert", "--max_seq_length", 32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["modernbert", "bert"])
def test_a_context_length_is_learnt_in_the_last_part_of_a_run_which_resumes_in_either_part(cli, corpus, kind):
    options = {"train_file": corpus, "max_steps": 20, "max_seq_length": 16, "context_length": 64, "model_type": kind}
    options |= {"per_device_train_batch_size": 8, "save_steps": 2}
    plan = pcg.pretrain(**options, output_dir="whole")["plan"]
    assert (plan["steps"], plan["rows_a_step"], stored("whole").max_position_embeddings) == (4, 2, 64)
    assert kind == "bert" or stored("whole").layer_types == ["sliding_attention", "full_attention"]
    assert json.loads(Path("whole/short-context/trainer_state.json").read_text())["global_step"] == 16
    with pytest.raises(InterruptedError):
        pcg.pretrain(**options, callbacks=[Interrupt(5)])
    with pytest.raises(InterruptedError):
        pcg.pretrain(resume_from_checkpoint=True, callbacks=[Interrupt(3)])
    assert Path("ckpt/checkpoint-2").exists()
    pcg.pretrain(resume_from_checkpoint=True)
    assert_close(load_file("ckpt/model.safetensors"), load_file("whole/model.safetensors"), 0)


@pytest.mark.slow
def test_a_finished_model_and_a_budget_take_a_context_length(cli, corpus, model_dir):
    common = ["train", "--train_file", corpus, "--context_length", 256]
    found = cli.json(*common, "--model_name_or_path", model_dir, "--max_steps", 2, "--output_dir", "longer")
    assert found["plan"]["rows_a_step"] == 16 and stored("longer").max_position_embeddings == 256
    assert transformers.AutoTokenizer.from_pretrained("longer").model_max_length == 256
    cli.text(*common, "--budget", "10s")
    assert stored("ckpt").max_position_embeddings == 256 and "full_attention" in stored("ckpt").layer_types
    assert "above max_seq_length" in cli.error(*common, "--max_seq_length", 256, "--output_dir", "other")


def save(model):
    model.save_pretrained("base")
    make_tokenizer().save_pretrained("base")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_one_phrase_anywhere_in_a_document_of_many_windows_decides_its_label(cli, kind):
    def documents(count, rng):
        for number in range(count):
            words = [f"w{rng.randrange(20, 60)}" for _ in range(300)]
            words[rng.randrange(300)] = f"w{5 + number % 2} " * 10
            yield {"text": " ".join(words), "label": "ab"[number % 2]}

    transformers.set_seed(0)
    settings = {**SMALL, "num_hidden_layers": 1, "pad_token_id": 0, "initializer_range": 0.06}
    save(transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings)))
    train, test = list(documents(80, random.Random(0))), list(documents(40, random.Random(1)))
    flags = {"max_steps": 120, "per_device_train_batch_size": 4, "learning_rate": 0.003}
    assert pcg.finetune("base", train_dataset=train, test_dataset=test, **flags)["test_accuracy"] == 1
    assert [each["label"] for each in pcg.predict("finetuned", [x["text"] for x in test])] == [x["label"] for x in test]
    assert pcg.evaluate_classifier("finetuned", test, truncate=True)["eval_accuracy"] < 0.8


def test_each_window_of_a_pair_holds_the_shorter_text_and_a_regression_takes_their_mean(cli):
    save(model := scramble(transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL, num_labels=1))))
    words = [f"w{i}" for i in range(5, 85)]
    batch = make_tokenizer()(["w7 w8"] * 2, [" ".join(words[:59]), " ".join(words[21:])], return_tensors="pt")
    (answer,) = pcg.predict("base", {"text": "w7 w8", "text_pair": " ".join(words)})
    assert answer["score"] == pytest.approx(model.eval()(**batch).logits.mean().item(), abs=1e-5)
    with pytest.raises(pcg.UsageError, match="both texts are too long"):
        pcg.predict("base", {"text": " ".join(words), "text_pair": " ".join(words)})


@pytest.mark.parametrize("length", [None, 20])
def test_eval_scores_exactly_what_predict_writes(cli, length):
    names, rng = ["O", "B-x", "I-x"], random.Random(0)
    config = transformers.BertConfig(**SMALL, id2label=dict(enumerate(names)))
    save(scramble(transformers.BertForTokenClassification(config)))
    words = [[f"w{rng.randrange(10, 89)}{'x95' * (rng.random() < 0.2)}" for _ in range(size)] for size in (500, 9, 70)]
    gold = [rng.choices(names, k=len(each)) for each in words]
    predicted = [["O"] * len(each) for each in words]
    for tags, answer in zip(predicted, pcg.predict("base", map(" ".join, words), max_seq_length=length), strict=True):
        for entity in answer["entities"]:
            first, size = answer["text"][: entity["start"]].count(" "), len(entity["text"].split())
            tags[first : first + size] = ["B-x", *["I-x"] * (size - 1)]
    rows = [{"tokens": each, "tags": tags} for each, tags in zip(words, gold, strict=True)]
    found = pcg.evaluate_classifier("base", rows, max_seq_length=length)["eval_entity_f1"]
    assert found > 0 and found == pytest.approx(f1_score(gold, predicted))


def test_fill_and_score_read_each_token_of_a_long_text_in_the_window_where_it_lies_deepest():
    model, tokenizer = scramble(transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))).eval(), make_tokenizer()
    words, total = [f"w{i}" for i in range(5, 85)], 0
    for at in range(80):
        window = slice(0, 62) if at < 40 else slice(18, 80)
        masked = " ".join([*words[:at], "[MASK]", *words[at + 1 :]][window])
        scores = model(**tokenizer(masked, return_tensors="pt")).logits[0, 1 + at - window.start].log_softmax(-1)
        total += scores[5 + at].item()
    assert pcg.pseudo_log_likelihood(model, tokenizer, [" ".join(words)]) == pytest.approx([total], abs=1e-3)
    assert pcg.fill_mask(model, tokenizer, " ".join([*words[:-1], "[MASK]"]))[0][0]["id"] == scores.argmax()


@pytest.mark.parametrize("name", ["single_label_classification", "regression", "multi_label_classification"])
def test_a_key_passage_holds_the_token_that_tells_the_label_and_random_labels_give_none(name):
    def documents(tells):
        for number in range(60):
            ids, label = [2, *(rng.randrange(20, 9000) for _ in range(700)), 3], number % 2
            ids[rng.randrange(1, 701)] = 5 + label if tells else 20
            yield {"input_ids": ids, "labels": {"r": 1e3 * label, "s": label, "m": [label]}[name[0]]}

    rng, task = random.Random(0), task_named(name)
    soft = [each | {"soft_targets": [0.3, 0.7]} for each in documents(True)]
    passages = key_passages(soft, task, 2, [8, 128])
    assert [5 + number // 2 % 2 in each["input_ids"] for number, each in enumerate(passages)] == [True] * 120
    assert [len(each["input_ids"]) for each in passages] == [8, 128] * 60
    assert all(each["soft_targets"] == [0.3, 0.7] for each in passages)
    assert not key_passages(list(documents(False)), task, 2, [8, 128])
