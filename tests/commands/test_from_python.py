"""Data, models and results as Python objects. The oracle is the same command on files."""

import inspect
import json
import logging
import os
import pickle
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from helpers import ROOT, approximately, assert_close, labelled_texts, scramble, small_model
from safetensors.torch import load_file

import hf_pcgmlm as pcg

TINY = {"config_overrides": "hidden_size=16,num_attention_heads=2,intermediate_size=16"}
QUICK = {"max_steps": 3, "max_seq_length": 16, "save_strategy": "no", "eval_strategy": "no", **TINY}
LABELLED = [{"text": text, "label": label} for label, text in labelled_texts()[:90]]


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def containers(records):
    dataset = datasets.Dataset.from_list(records)
    frame = pd.DataFrame(records, index=range(len(records), 0, -1))
    return [records, iter(records), frame, dataset, dataset.to_iterable_dataset(2), datasets.DatasetDict(train=dataset)]


@pytest.fixture
def texts(cli, corpus):
    return corpus.read_text().splitlines()


@pytest.mark.slow
def test_text_in_any_container_pretrains_the_model_that_its_file_does(corpus, texts):
    expected = pcg.pretrain(train_file=corpus, output_dir="file", **QUICK)
    for number, data in enumerate([texts, pd.Series(texts), *containers([{"text": text} for text in texts])]):
        found = pcg.pretrain(train_dataset=data, output_dir=f"run-{number}", **QUICK)
        assert_close(weights(f"run-{number}"), weights("file"), 0)
        assert found["eval_loss"] == expected["eval_loss"]
    assert "--train_file '<train_dataset>'" in Path("run-0/README.md").read_text()


@pytest.mark.slow
def test_examples_in_any_container_fine_tune_the_model_that_their_file_does(cli, model_dir):
    pd.DataFrame(LABELLED).to_csv("a.csv", index=False)
    pcg.finetune(model_dir, train_file="a.csv", output_dir="file", max_steps=2)
    for number, data in enumerate(containers(LABELLED)):
        pcg.finetune(model_dir, train_dataset=data, output_dir=f"run-{number}", max_steps=2)
        assert_close(weights(f"run-{number}"), weights("file"), 0)


def test_splits_missing_cells_and_arrays_in_memory_are_read_as_in_a_file(texts, model_dir):
    splits = {"train": texts[:150], "validation": texts[150:]}
    both = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": part}) for name, part in splits.items()})
    ways = [{"train_dataset": both}, {"train_dataset": texts[:150], "eval_dataset": both}]
    ways.append({"train_dataset": texts[:150], "eval_dataset": texts[150:]})
    assert len({pcg.pretrain(**way, dry_run=True)["fingerprint"] for way in ways}) == 1
    for missing in (None, pd.NA, float("nan")):
        found = pcg.pretrain(train_dataset=pd.DataFrame({"text": [*texts, missing]}, dtype=object), dry_run=True)
        assert (found["documents"], sum(found["skipped"].values())) == (200, 1)
    words, tags = (
        [np.array(make(text)) for text in texts] for make in (str.split, lambda t: ["B-X", *"O" * t.count(" ")])
    )
    tagged = pcg.finetune(model_dir, train_dataset=pd.DataFrame({"tokens": words, "tags": tags}), dry_run=True)
    assert tagged["problem_type"] == "token_classification"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"train_dataset": [("a", 1)]}, "item 0 is a list"),
        ({"train_dataset": "corpus.txt"}, "not a str"),
        ({"train_dataset": []}, "is empty"),
        ({"train_dataset": ["a"], "train_file": "corpus.txt"}, "not both"),
        ({"train_dataset": pd.DataFrame([["a", "b"]], columns=["text", "text"])}, "two columns"),
        ({"train_file": ["nowhere"]}, "does not exist"),
        ({"train_datset": ["a"]}, "did you mean 'train_dataset'"),
        ({"lerning_rate": 1}, "did you mean 'learning_rate'"),
        ({"model_name_or_path": torch.nn.Linear(1, 1)}, "got a Linear"),
        ({"model_name_or_path": small_model()}, "tokenizer="),
    ],
)
def test_a_wrong_argument_is_named(texts, arguments, cause):
    with pytest.raises(pcg.UsageError, match=cause):
        pcg.pretrain(**arguments)


def test_a_resume_checks_data_in_memory_by_its_content(texts):
    options = {**QUICK, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    pcg.pretrain(train_dataset=texts, **options)
    resume = {"resume_from_checkpoint": "ckpt/checkpoint-2", "output_dir": "resumed"}
    with pytest.raises(pcg.UsageError, match="train_dataset as a Python object; pass it again"):
        pcg.pretrain(**resume)
    with pytest.raises(pcg.UsageError, match="fingerprint"):
        pcg.pretrain(train_dataset=texts[::-1], **resume)
    pcg.pretrain(train_dataset=pd.DataFrame({"text": texts}), **resume)
    assert_close(weights("resumed"), weights("ckpt"), 0)


def test_a_model_object_gives_what_its_folder_gives_and_is_not_changed(texts, corpus, model_dir, tok):
    model = scramble(small_model())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, source in {"folder": {}, "object": {"tokenizer": tok}}.items():
        given = model if source else model_dir
        pcg.pretrain(model_name_or_path=given, **source, train_dataset=texts, max_steps=2, output_dir=f"adapted-{name}")
        pcg.finetune(given, **source, train_dataset=LABELLED, max_steps=2, output_dir=f"tuned-{name}")
    for kind in ("adapted", "tuned"):
        assert_close(weights(f"{kind}-object"), weights(f"{kind}-folder"), 0)
        card = Path(f"{kind}-object/README.md").read_text()
        assert "'<PCGBertForMaskedLM>'" in card and "pcgmlm-" not in card.replace("hf-pcgmlm", "")
    assert_close(model.state_dict(), before, 0)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(model_dir)
    assert pcg.evaluate_mlm(loaded, texts, baseline=loaded) == pcg.evaluate_mlm(model_dir, corpus, baseline=model_dir)
    assert pcg.inspect_tokenizer(texts, tokenizer_name=tok) == pcg.inspect_tokenizer(corpus, tokenizer_name=model_dir)


def test_a_result_is_a_dict_with_a_model_and_goes_wherever_a_model_does(texts):
    class CountSteps(transformers.TrainerCallback):
        steps = 0

        def on_step_end(self, *args, **kwargs):
            self.steps += 1

    counter, lengths = CountSteps(), lambda found: {"examples": len(found.label_ids)}
    run = pcg.pretrain(train_dataset=texts, callbacks=[counter], compute_metrics=lengths, output_dir="<b>", **QUICK)
    assert counter.steps == 3 and run["eval_examples"] == run["validation_rows"]
    assert json.loads(json.dumps(run)) == run == pickle.loads(pickle.dumps(run))
    assert [entry["step"] for entry in run.history if "loss" in entry] == [1, 2, 3]
    saved = transformers.AutoModelForMaskedLM.from_pretrained("<b>")
    (found,), (loaded,) = (pcg.fill_mask(model, run.tokenizer, "w5 [MASK]") for model in (run.model, saved))
    assert found == [pytest.approx(each, abs=1e-8) for each in loaded]  # weights mapped from a file round differently
    assert pcg.preview_masks(run, "w5 w6")["rows"] == pcg.preview_masks("<b>", "w5 w6")["rows"]
    page = run._repr_html_()
    assert "<img" in page and "&lt;b&gt;" in page and "<b>" not in page

    def accuracy(found):
        return {"own": float((found.predictions.argmax(-1) == found.label_ids).mean())}

    tuned = pcg.finetune(run, train_dataset=pd.DataFrame(LABELLED), compute_metrics=accuracy, max_steps=2)
    assert tuned["eval_own"] == tuned["eval_accuracy"]
    Path("new.txt").write_text("w5 w11\nw6\n")
    expected = pcg.predict("finetuned", [Path("new.txt")])
    assert pcg.predict(tuned, ["w5 w11", "w6"]) == expected
    assert pcg.predict(tuned.model, pd.Series(["w5 w11", "w6"])) == approximately(expected, 1e-6)
    assert pcg.export(tuned, "exported") == "ModernBertForSequenceClassification"
    pcg.finetune(run, train_dataset=LABELLED, max_steps=1, seed=1, overwrite_output_dir=True)
    assert pcg.predict(tuned, ["w5 w11", "w6"]) == approximately(expected, 1e-6) != pcg.predict("finetuned", "new.txt")
    shutil.rmtree("finetuned")
    assert pcg.evaluate_classifier(tuned, LABELLED)["documents"] == 90
    with pytest.raises(pcg.UsageError, match="either files, each as a Path, or texts"):
        pcg.predict(tuned, [Path("new.txt"), "typo"])


def test_a_model_of_transformers_is_handed_back_with_its_own_forward_after_mixed_precision(texts, tok):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(vocab_size=len(tok), pad_token_id=tok.pad_token_id, **sizes)
    transformers.RobertaForMaskedLM(config).save_pretrained("roberta")
    tok.save_pretrained("roberta")
    flags = {name: value for name, value in QUICK.items() if name not in TINY}
    model = pcg.pretrain(train_dataset=texts, model_name_or_path="roberta", bf16=True, **flags).model
    ids = torch.tensor([[5, 6, 7]])
    (logits,) = model(ids, return_dict=False)
    assert_close(logits, transformers.RobertaForMaskedLM.from_pretrained("ckpt")(ids).logits, 1e-6)
    pcg.speed_up(model)  # which refuses a model whose forward was replaced


def test_a_stated_direction_of_the_users_own_metric_stands(texts):
    scores = iter([1, 3, 2, 0])
    best = {"metric_for_best_model": "neg_perplexity", "greater_is_better": True, "load_best_model_at_end": True}
    options = {**TINY, **best, "max_steps": 3, "eval_steps": 1, "max_seq_length": 16}
    pcg.pretrain(train_dataset=texts, compute_metrics=lambda _: {"neg_perplexity": next(scores)}, **options)
    assert_close(weights("ckpt"), weights("ckpt/checkpoint-2"), 0)


def test_a_call_leaves_the_process_as_it_found_it_also_off_the_main_thread(texts, monkeypatch):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        logs = list(logging.root.handlers), logging.root.level, transformers.logging.get_verbosity()
        torch_state = (
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.get_rng_state().tolist(),
        )
        return handlers, logs, torch_state, dict(os.environ), Path.cwd(), random.getstate()

    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    pretrain, before = pcg.pretrain, state()
    options = {"train_dataset": texts, "log_level": "info", "full_determinism": True, "preprocessing_num_workers": 1}
    pretrain(**options, **QUICK)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pretrain, **options, **QUICK, output_dir="threaded").result()
    assert state() == before
    assert_close(weights("threaded"), weights("ckpt"), 0)
    with pytest.raises(pcg.UsageError, match="already holds a model"):
        pretrain(**options, **QUICK, seed=1)
    assert_close(weights("threaded"), weights("ckpt"), 0)


@pytest.mark.parametrize("function", [pcg.pretrain, pcg.finetune, pcg.prepare])
def test_the_main_parameters_are_typed_and_documented(function):
    parameters = inspect.signature(function).parameters
    assert {"train_dataset", "output_dir"} <= parameters.keys()
    assert all(
        each.annotation is not each.empty and f"{name}:" in function.__doc__ for name, each in parameters.items()
    )


@pytest.mark.slow
@pytest.mark.extended
def test_the_example_notebook_runs_in_a_real_kernel(tmp_path):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(ROOT / "examples" / "from_text_to_predictions.ipynb", 4)
    cell = next(cell for cell in notebook.cells if 'budget="2m"' in cell.source)
    cell.source = cell.source.replace('budget="2m"', 'budget="2m", max_steps=20')
    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("done, about" in output.get("text", "") for output in cell.outputs)
    assert "Loss against training steps" in cell.outputs[-1]["data"]["text/html"]
    assert str(notebook.cells[-1].outputs).count("label") >= 2
