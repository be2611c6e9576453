"""all-MiniLM-L6-v2 fine-tuned with our classifiers and with transformers', on the same settings."""

import tempfile
from argparse import Namespace
from contextlib import nullcontext
from unittest import mock

from hf_pcgmlm import finetune
from hf_pcgmlm.model.io import loading

from .common import MINILM, Table

TASKS = {
    "SST-2 sentiment": ("sst2-train.txt", "sst2-dev.txt", {"num_train_epochs": 1, "learning_rate": 1e-4}),
    "EWT part of speech": (
        "en_ewt-ud-dev.conllu",
        "en_ewt-ud-test.conllu",
        {"num_train_epochs": 2, "learning_rate": 3e-4},
    ),
}


def run(options: Namespace) -> Table:
    yield ["task", "transformers' accuracy", "our accuracy", "transformers, s", "ours, s", "speed"]
    for task, (train, validation, settings) in TASKS.items():
        results = []
        files = {"train_file": options.data / train, "validation_file": options.data / validation}
        for classes in (mock.patch.object(loading, "fastest_class", lambda model_class, _: model_class), nullcontext()):
            with classes, tempfile.TemporaryDirectory() as folder:
                results.append(finetune(MINILM, **files, **settings, save_strategy="no", output_dir=folder))
        seconds = [result["train_runtime"] for result in results]
        yield [
            task,
            *(f"{r['eval_accuracy']:.1%}" for r in results),
            *(f"{s:.0f}" for s in seconds),
            f"{seconds[0] / seconds[1]:.1f}x",
        ]
