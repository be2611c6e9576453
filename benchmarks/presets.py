"""Neighbouring presets of `--budget` at equal time, which tells where one overtakes the other."""

import tempfile
from argparse import Namespace

from hf_pcgmlm.config.presets import BUDGET_PRESETS

from .common import Table, budgeted_run, preset_flags


def run(options: Namespace) -> Table:
    yield ["minutes", "size", "layers", "vocabulary", "tokens", "bits per character"]
    for minutes in options.minutes:
        for preset in BUDGET_PRESETS[: options.presets]:
            with tempfile.TemporaryDirectory() as folder:
                result, _ = budgeted_run(options.data, minutes, folder, **preset_flags(preset))
            shape = preset.size, str(preset.num_layers), f"{preset.vocab_size:,}"
            tokens = result["plan"]["tokens_to_read"]
            yield [f"{minutes:g}", *shape, f"{tokens / 1e6:.1f}M", f"{result['eval_bits_per_character']:.3f}"]
