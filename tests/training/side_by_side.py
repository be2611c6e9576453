"""One script under `Trainer` and under `PCGMLMTrainer`. The examples are masked beforehand, so both see the same."""

import os
import random
import re
import tempfile
from pathlib import Path

import pytest
import torch
import transformers
from helpers import MASK, SMALL, VOCAB, assert_close, make_rows, make_tokenizer, modern_config, scramble
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainerCallback, TrainingArguments

from hf_pcgmlm import PCGMLMTrainer

EVENTS = [name for name in dir(TrainerCallback) if name.startswith("on_")]
ARGUMENTS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 4, "logging_steps": 1, "save_strategy": "no"}
ARGUMENTS |= {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "use_cpu": True, "disable_tqdm": True}
MEASURED = re.compile("runtime|per_second|_time|_mem_")


def masked_example(ids, rng):
    """Two labels in each example, so that a mean over batches is also the mean over tokens."""
    positions = rng.sample(range(1, len(ids) - 1), 2)
    labels = [i if at in positions else -100 for at, i in enumerate(ids)]
    return {"input_ids": [i if label == -100 else MASK for i, label in zip(ids, labels, strict=True)], "labels": labels}


MASKED = [masked_example(ids, random.Random(i)) for i, ids in enumerate(make_rows(12, longest=10, vocab=9))]


def pad(examples):
    def padded(name, value):
        return pad_sequence([torch.tensor(each[name]) for each in examples], batch_first=True, padding_value=value)

    batch = {name: padded(name, -100 if "labels" in name else 0) for name in examples[0]}
    return {**batch, "attention_mask": (batch["input_ids"] != 0).long()}


def modernbert(kind=transformers.ModernBertForMaskedLM):
    model = scramble(kind(modern_config(num_hidden_layers=1)))
    for gain in (p for name, p in model.named_parameters() if name.endswith("norm.weight")):
        gain.data += 1
    return model


def bert(kind=transformers.BertForMaskedLM):
    return scramble(kind(transformers.BertConfig(**{**SMALL, "num_hidden_layers": 1})))


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []
        for event in EVENTS:
            setattr(self, event, lambda args, state, control, event=event, **more: self.record(event, state, more))

    def record(self, event, state, more):
        self.events.append((event, state.global_step, sorted(more)))


def build(kind, folder, model=modernbert, methods=None, options=None, **arguments):
    """`methods` maps a base class to the methods of its subclass, and `options` makes the constructor's arguments."""
    args = TrainingArguments(folder, **{**ARGUMENTS, **arguments})
    args.train_sampling_strategy = arguments.get("train_sampling_strategy", "sequential")
    in_order = {}
    if kind is Trainer and not hasattr(TrainingArguments, "train_sampling_strategy"):  # transformers 5.1
        in_order["_get_train_sampler"] = lambda self, dataset: range(len(dataset))
    given = {"model": model(), "args": args, "data_collator": pad, "train_dataset": MASKED, "eval_dataset": MASKED}
    given |= options(given["model"]) if options else {}
    return type("Subclass", (kind,), in_order | (methods(kind) if methods else {}))(**given)


def run_script(kind, script=None, **settings):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", dict(os.environ))  # some arguments set variables
        trainer, recorder = build(kind, folder, **settings), Recorder()
        trainer.add_callback(recorder)
        returned = script(trainer) if script else trainer.train().training_loss
        metrics = trainer.evaluate()
        files = {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.name != "pcgmlm_run.json"}
    return trainer, returned, [*trainer.state.log_history, metrics], recorder.events, files


def assert_same_as_trainer(tolerance=2e-5, unlike=(), **settings):
    """Compare the weights, all that `Trainer` logs, the callback events and the files. Returns the `PCGMLMTrainer`."""
    upstream, returned, logs, events, files = run_script(Trainer, **settings)
    trainer, our_returned, our_logs, our_events, our_files = run_script(PCGMLMTrainer, **settings)
    assert_close(trainer.model.state_dict(), upstream.model.state_dict(), tolerance)
    assert our_returned == pytest.approx(returned, rel=10 * tolerance)
    for found, expected in zip(our_logs, logs, strict=True):
        assert found.keys() >= expected.keys()
        expected = {name: value for name, value in expected.items() if not MEASURED.search(name) and name not in unlike}
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=10 * tolerance)
    assert (our_events, our_files) == (events, files)
    assert trainer.state.best_global_step == upstream.state.best_global_step
    return trainer


def accuracy_from_logits(prediction, argmax=lambda logits: logits.argmax(-1)):
    logits, labels = prediction.predictions, prediction.label_ids
    return {"score": (argmax(logits) == labels)[labels != -100].mean()}


def smoothed_loss(outputs, labels, num_items_in_batch=None):
    flat = outputs.logits.view(-1, VOCAB), labels.flatten()
    return torch.nn.functional.cross_entropy(*flat, label_smoothing=0.3, reduction="sum") / num_items_in_batch


def with_tokenizer(_):
    return {"processing_class": make_tokenizer()}
