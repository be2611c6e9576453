"""What `--budget` gives on the Wikipedia sample, beside Google's BERT of the same width."""

import tempfile
from argparse import Namespace
from pathlib import Path

from hf_pcgmlm import score_pairs

from .common import GOOGLE, TASKS, Table, budgeted_run, fine_tuned, spread

SCORED_FROM = 10  # minutes


def downstream(data: Path, model: str) -> list[str]:
    blimp = score_pairs(model, data / "blimp-sample.jsonl", within_word=True, batch_size=256)["accuracy"]
    return [f"{100 * blimp:.1f}", *(spread(fine_tuned(data, model, task)) for task in TASKS)]


def run(options: Namespace) -> Table:
    yield ["model", "took", "parameters", "tokens", "nats below unigram", "bits per character", "BLiMP", *TASKS]
    for minutes in options.minutes:
        with tempfile.TemporaryDirectory() as folder:
            result, seconds = budgeted_run(options.data, minutes, folder)
            yield [
                f"`--budget {minutes:g}m`",
                f"{seconds:,.0f} s",
                *(f"{result['plan'][name] / 1e6:.1f}M" for name in ("parameters", "tokens_to_read")),
                f"{result['eval_unigram_loss'] - result['eval_blank_loss']:.2f}",
                f"{result['eval_bits_per_character']:.3f}",
                *(downstream(options.data, result["output_dir"]) if minutes >= SCORED_FROM else [""] * 3),
            ]
    yield [GOOGLE, *[""] * 5, *downstream(options.data, GOOGLE)]
