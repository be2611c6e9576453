"""What `--budget` gives on the Wikipedia sample, beside Google's BERT of the same width and an untrained control."""

import tempfile
from argparse import Namespace
from pathlib import Path

from hf_pcgmlm import score_pairs

from .common import GOOGLE, TASKS, Table, budgeted_run, fine_tuned, spread

SCORED_FROM = 10  # minutes


def downstream(data: Path, model: str, control: bool = False) -> list[list[str]]:
    """The model's cells for BLiMP and each task, and then the control's."""
    blimp = score_pairs(model, data / "blimp-sample.jsonl", within_word=True, batch_size=256)["accuracy"]
    by_task = [map(spread, fine_tuned(data, [model], task, control=control)) for task in TASKS]
    return [list(cells) for cells in zip([f"{100 * blimp:.1f}", ""], *by_task, strict=False)]


def run(options: Namespace) -> Table:
    yield ["model", "took", "parameters", "tokens", "nats below unigram", "bits per character", "BLiMP", *TASKS]
    for minutes in options.minutes:
        with tempfile.TemporaryDirectory() as folder:
            result, seconds = budgeted_run(options.data, minutes, folder)
            scores, *controls = (
                downstream(options.data, result["output_dir"], control=minutes == max(options.minutes))
                if minutes >= SCORED_FROM
                else [[""] * (1 + len(TASKS))]
            )
        yield [
            f"`--budget {minutes:g}m`",
            f"{seconds:,.0f} s",
            *(f"{result['plan'][name] / 1e6:.1f}M" for name in ("parameters", "tokens_to_read")),
            f"{result['eval_unigram_loss'] - result['eval_blank_loss']:.2f}",
            f"{result['eval_bits_per_character']:.3f}",
            *scores,
        ]
        yield from (["the same, untrained", *[""] * 5, *cells] for cells in controls)
    yield [GOOGLE, *[""] * 5, *downstream(options.data, GOOGLE)[0]]
