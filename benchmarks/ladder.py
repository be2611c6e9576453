"""Neighbouring rungs of `--budget`'s ladder at equal time, which tells where one overtakes the other."""

import tempfile
from argparse import Namespace

from hf_pcgmlm.config.budget_presets import LADDER

from .common import Table, budgeted_run, rung_flags


def run(options: Namespace) -> Table:
    yield ["minutes", "size", "layers", "vocabulary", "tokens", "bits a character"]
    for minutes in options.minutes:
        for rung in LADDER[: options.rungs]:
            with tempfile.TemporaryDirectory() as folder:
                result, _ = budgeted_run(options.data, minutes, folder, **rung_flags(rung))
            shape = rung.size, str(rung.num_layers), f"{rung.vocab_size:,}"
            tokens = result["plan"]["tokens_to_read"]
            yield [f"{minutes:g}", *shape, f"{tokens / 1e6:.1f}M", f"{result['eval_bits_per_character']:.3f}"]
