"""`finetune` with no flags, beside half and twice its learning rate and twice its epochs, on a development set."""

import tempfile
import time
from argparse import Namespace
from itertools import product
from statistics import mean
from typing import Any

from hf_pcgmlm import finetune

from .common import LABELLED, Table


def scored(options: Namespace, model: str, task: str, **flags: Any) -> tuple[float, float]:
    """The mean score and CPU seconds over the seeds. The development set chooses nothing."""
    train, test = (options.data / name for name in LABELLED[task])
    scores, start = [], time.process_time()
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as folder:
            result = finetune(model, train_file=train, test_file=test, seed=seed, output_dir=folder, **flags)
        scores.append(result.get("test_entity_f1", result["test_macro_f1"]))
    return 100 * mean(scores), (time.process_time() - start) / options.seeds


def run(options: Namespace) -> Table:
    yield ["model", "task", "labels", "default", "CPU s", "half the rate", "twice the rate", "twice the epochs"]
    for model, task, labels in product(options.models, options.tasks, options.labels):
        few = {"max_train_samples": int(labels), "validation_split_percentage": 0} if labels != "all" else {}
        plan = finetune(model, train_file=options.data / LABELLED[task][0], dry_run=True, **few)["options"]
        rate, epochs = (plan[name]["value"] for name in ("learning_rate", "num_train_epochs"))
        score, seconds = scored(options, model, task, **few)
        grid = {"learning_rate": rate / 2}, {"learning_rate": 2 * rate}, {"num_train_epochs": 2 * epochs}
        others = [f"{scored(options, model, task, **few, **flags)[0]:.1f}" for flags in grid]
        yield [model, task, labels, f"{score:.1f}", f"{seconds:.0f}", *others]
