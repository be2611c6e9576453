"""A tiny ModernBERT from each of its initializations, after 1,000 steps at batch size 16."""

import tempfile
from argparse import Namespace

from hf_pcgmlm import pretrain
from hf_pcgmlm.config.presets import BUDGET_PRESETS

from .common import QUIET, Table, preset_flags, wikipedia


def run(options: Namespace) -> Table:
    settings = {**wikipedia(options.data), **QUIET, **preset_flags(BUDGET_PRESETS[0])}
    settings |= {"max_steps": 1000}
    yield ["`--init`", "nats below unigram, on three seeds"]
    with tempfile.TemporaryDirectory() as folder:
        for init in ("vectors", "neighbours"):
            runs = (pretrain(**settings, init=init, seed=seed, output_dir=folder) for seed in (1, 2, 3))
            yield [init, ", ".join(f"{run['eval_unigram_loss'] - run['eval_blank_loss']:.2f}" for run in runs)]
