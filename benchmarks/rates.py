"""`finetune` at its default learning rate, at half and twice that, and further out for as long as that is better."""

import tempfile
from argparse import Namespace

from hf_pcgmlm import pretrain

from .common import BERT_WITH_ADAMW, MINILM, QUIET, TASKS, Table, compared, wikipedia


def sweep(options: Namespace, model: str, task: str, seeds: int) -> list[str]:
    def accuracy(rate: float | None) -> tuple[float, float]:
        train, validation = (options.data / name for name in TASKS[task][:2])
        (result,) = compared([model], train, validation, seeds=seeds, learning_rate=rate)
        return result["learning_rate"], 100 * result["mean"]

    default, reached = accuracy(None)
    found = {default: reached}
    for factor in (0.5, 2):
        rate = default
        while rate == default or found[rate] == max(found.values()):
            rate *= factor
            found[rate] = accuracy(rate)[1]
    tried = ", ".join(f"{found[rate]:.1f} at {rate:g}" for rate in sorted(found) if rate != default)
    return [f"{reached:.1f} at {default:g}", tried, f"{max(found.values()) - reached:.1f}"]


def run(options: Namespace) -> Table:
    yield ["model", "task", "with the default", "with others", "behind the best"]
    with tempfile.TemporaryDirectory() as folder:
        pretrain(train_file=wikipedia(options.data)["train_file"], output_dir=folder, **QUIET, **BERT_WITH_ADAMW)
        for name, model, seeds in (("the default run's", folder, 3), (MINILM, MINILM, 1)):
            for task in TASKS:
                yield [name, task, *sweep(options, model, task, seeds)]
