"""A tiny ModernBERT from each of its starts, after 1,000 steps of 16 rows with `--budget`'s recipe."""

import tempfile
from argparse import Namespace

from hf_pcgmlm import pretrain
from hf_pcgmlm.jobs.ladder import LADDER, RECIPE

from .common import QUIET, Table, wikipedia


def run(options: Namespace) -> Table:
    rung = LADDER[0]
    settings = {**wikipedia(options.data), **QUIET, **RECIPE, "max_steps": 1000, "eval_mlm_probability": 0.15}
    settings |= {"num_layers": rung.num_layers, "vocab_size": rung.vocab_size, "dropout": 0.0}
    settings |= {"per_device_train_batch_size": rung.rows, "learning_rate": rung.learning_rate}
    yield ["`--init`", "nats below unigram, on three seeds"]
    with tempfile.TemporaryDirectory() as folder:
        for init in ("vectors", "neighbours"):
            runs = (pretrain(**settings, init=init, seed=seed, output_dir=folder) for seed in (1, 2, 3))
            yield [init, ", ".join(f"{run['eval_unigram_loss'] - run['eval_blank_loss']:.2f}" for run in runs)]
